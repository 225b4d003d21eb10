# feedline fit --config segmentation --data.train FOLDER/images --model.classes N
# FOLDER/masks holds a PNG of class numbers for each image. For colours, add --data.palette. The model needs timm.
seed_everything: 0
model:
  class_path: feedline.examples.segmentation.Segmenter
data:
  class_path: feedline.datamodules.ImageDataModule
  init_args:
    masks: "masks/{stem}.png"
    val_fraction: 0.2
    random_resized_crop: true
    crop_area: [0.4, 1.0]
    crop: 224
    mirror: true
    augment:
      - class_path: torchvision.transforms.v2.RandomRotation
        init_args: {degrees: [-15, 15], interpolation: 2}  # bilinear
      - class_path: torchvision.transforms.v2.ColorJitter
        init_args: {brightness: 0.3, contrast: 0.3, saturation: 0.3}
    mean: imagenet
    std: imagenet
    channels: 3
    batch_size: 8
trainer:
  max_steps: 1000
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: segmentation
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
