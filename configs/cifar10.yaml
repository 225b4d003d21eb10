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
  max_epochs: 12
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: cifar10
      save_dir: runs
      offline: true
