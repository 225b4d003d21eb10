# feedline fit --config spoken_digits --data.root recordings
seed_everything: 0
model:
  class_path: feedline.examples.spoken_digits.SpeechClassifier
data:
  class_path: feedline.examples.spoken_digits.SpokenDigits
  init_args:
    val_fraction: 0.1
    bucket: true
trainer:
  max_steps: 800
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: spoken_digits
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 200}
    - class_path: feedline.callbacks.TestEvery
      init_args: {steps: 800}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 800}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 200}
    - class_path: feedline.callbacks.RandomState
