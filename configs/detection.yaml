# feedline fit --config detection --data.train FOLDER
# FOLDER holds a COCO, YOLO or VOC set. For its own validation split, add --data.val FOLDER --data.val_fraction null.
# The model needs timm.
seed_everything: 0
model:
  class_path: feedline.examples.detector.Detector
data:
  class_path: feedline.datamodules.DetectionDataModule
  init_args:
    val_fraction: 0.2
    size: 256
    scale_jitter: [0.7, 1.4]
    mirror: true
    augment:
      class_path: torchvision.transforms.v2.ColorJitter
      init_args: {brightness: 0.2, contrast: 0.2}
    std: 255
    batch_size: 4
trainer:
  max_steps: 1000
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: detection
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 250}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 250}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 250, kind: predictions}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 250}
