# feedline fit --config whisper --data.train cv/cy/train.tsv --data.val cv/cy/dev.tsv --model.language welsh
# For another size, give its name as --model.name and as --data.tokenizer. large-v3 takes --data.frontend.bins 128.
seed_everything: 0
model:
  class_path: feedline.examples.whisper.Whisper
  init_args:
    name: openai/whisper-tiny
    language: en
data:
  class_path: feedline.datamodules.SequenceDataModule
  init_args:
    mono: true
    max_length: 480000  # 30 seconds
    frontend: {bins: 80, style: whisper}
    augment:
      - class_path: feedline.datamodules.SpecAugment
        init_args: {warp: 0}
    tokenizer: openai/whisper-tiny
    token_pad: -100
    batch_size: 16
trainer:
  max_steps: 2000
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: whisper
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
