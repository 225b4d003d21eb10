# feedline fit --config imagenet --data.train FOLDER --data.val FOLDER
# FOLDER holds train and val as class folders, ImageNet's own tars, shards or Parquet. The model needs timm.
seed_everything: 0
model:
  class_path: feedline.examples.fine_tuning.TimmClassifier
  init_args:
    name: resnet50
    pretrained: false
    learning_rate: 0.002
data:
  class_path: feedline.datamodules.ImageDataModule
  init_args:
    random_resized_crop: true
    resize: 256
    keep_aspect: true
    crop: 224
    mirror: true
    interpolation: bicubic
    augment:
      class_path: torchvision.transforms.v2.TrivialAugmentWide
    erase: 0.1
    mean: imagenet
    std: imagenet
    channels: 3
    channels_last: true
    batch_size: 256
    drop_last: true
trainer:
  max_epochs: 90
  precision: bf16-mixed
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: imagenet
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 5000}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 5000}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 500}
    - class_path: feedline.callbacks.RandomState
