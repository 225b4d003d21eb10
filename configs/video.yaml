# feedline fit --config video --data.train UCF-101
seed_everything: 0
model:
  class_path: feedline.examples.video_classifier.VideoClassifier
  init_args:
    classes: 101
data:
  class_path: feedline.datamodules.VideoDataModule
  init_args:
    frames: 16
    stride: 2
    eval_clips: 3
    crop: 112
    random_resized_crop: true
    crop_area: [0.4, 1.0]
    mirror: true
    mean: imagenet
    std: imagenet
    batch_size: 8
    val_fraction: 0.1
    stratify: label
trainer:
  max_steps: 5000
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: video
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 1000}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 5000}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 1000}
