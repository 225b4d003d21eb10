# feedline fit --config cifar10 --data.root FOLDER
# FOLDER holds cifar10_train_lmdb and cifar10_test_lmdb.
seed_everything: 0
model:
  class_path: feedline.examples.classifier.Classifier
data:
  class_path: feedline.datamodules.CIFAR10DataModule
  init_args:
    val_fraction: 0.1
    batch_size: 128
    eval_batch_size: 250
trainer:
  max_steps: 900
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: cifar10
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 100}
    - class_path: feedline.callbacks.TestEvery
      init_args: {steps: 150, start: 600}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 300}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 100, kind: predictions}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 100}
    - class_path: feedline.callbacks.EmptyCacheEvery
      init_args: {steps: 300}
    - class_path: feedline.callbacks.RandomState
