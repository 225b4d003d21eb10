# feedline fit --config modelnet --data.train ModelNet40
seed_everything: 0
model:
  class_path: feedline.examples.pointnet.PointNet
  init_args:
    class_count: 40
data:
  class_path: feedline.datamodules.PointCloudDataModule
  init_args:
    points: 1024
    up: z  # y for ShapeNet, and for ModelNet's HDF5 copy
    jitter: 0.01
    rescale: [0.8, 1.25]
    val_fraction: 0.1
    stratify: label
    steps_per_epoch: 250
trainer:
  max_steps: 1000
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: modelnet
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 250}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 1000}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 250}
