# feedline fit --config speech_recognition --data.train LibriSpeech/train-clean-100 --data.val LibriSpeech/dev-clean
seed_everything: 0
model:
  class_path: feedline.examples.recogniser.Recogniser
data:
  class_path: feedline.datamodules.SequenceDataModule
  init_args:
    sample_rate: 16000
    mono: true
    speeds: [0.9, 1.0, 1.1]
    max_batch_seconds: 50
    eval_batch_size: 1  # this model hears the padding
    tokenizer:
      class_path: feedline.examples.recogniser.Letters
trainer:
  max_steps: 2000
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: speech_recognition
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
