# What `feedline demo` runs, after writing scikit-learn's digits to the two databases.
seed_everything: 0
model:
  class_path: feedline.examples.classifier.Classifier
  init_args:
    channels: 1
    width: 16
data:
  class_path: feedline.datamodules.LMDBDataModule
  init_args:
    train: runs/digits/train_lmdb
    test: runs/digits/test_lmdb
    val_fraction: 0.1
    mean: compute
    std: compute
    batch_size: 64
    drop_last: true
trainer:
  devices: 1
  max_steps: 200
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: digits
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 50}
    - class_path: feedline.callbacks.TestEvery
      init_args: {steps: 50, start: 100}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 100}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 50, kind: predictions}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 50}
    - class_path: feedline.callbacks.EmptyCacheEvery
      init_args: {steps: 100}
    - class_path: feedline.callbacks.RandomState
