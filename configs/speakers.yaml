# feedline fit --config speakers --data.train voxceleb/wav
# To add noise and rooms, list AddNoise and Reverb under augment, each with its source.
seed_everything: 0
model:
  class_path: feedline.examples.speakers.SpeakerEncoder
data:
  class_path: feedline.datamodules.SequenceDataModule
  init_args:
    labels: ^([^/-]+)  # a name starts with its speaker, as in VoxCeleb and LibriSpeech
    val_fraction: 0.05
    group_by: label  # so that validation has new voices
    balance: label
    samples_per_class: 2
    batch_size: 64
    eval_batch_size: 8
    sample_rate: 16000
    mono: true
    crop: 32000  # 2 seconds
    short: repeat
    frontend: {normalize: utterance}
    augment:
      - class_path: feedline.datamodules.SpecAugment
        init_args: {frequency_width: 10, time_width: 10, time_masks: 2, warp: 0}
trainer:
  max_steps: 10000
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: speakers
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 500}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 1000}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 100}
    - class_path: feedline.callbacks.RandomState
