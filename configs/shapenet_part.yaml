# feedline fit --config shapenet_part --data.train shapenetcore_partanno_segmentation_benchmark_v0_normal
seed_everything: 0
model:
  class_path: feedline.examples.pointnet.PointNetSegmenter
  init_args:
    label_count: 50
    normals: true
data:
  class_path: feedline.datamodules.PointCloudDataModule
  init_args:
    points: 1024
    normals: true
    up: y
    jitter: 0.01
    rescale: [0.8, 1.25]
    val_fraction: 0.1
    steps_per_epoch: 250
trainer:
  max_steps: 1000
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: shapenet_part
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
