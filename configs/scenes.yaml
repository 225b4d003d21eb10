# feedline generate scenes identification runs/identification.txt
# feedline fit --config scenes
seed_everything: 0
model:
  class_path: feedline.examples.relations.RelationNetwork
data:
  class_path: feedline.datamodules.SceneDataModule
  init_args:
    train: runs/identification.txt
    val_fraction: 0.1
    test_fraction: 0.1
    batch_size: 128
trainer:
  max_steps: 1500
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: scenes
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 500}
    - class_path: feedline.callbacks.TestEvery
      init_args: {steps: 1500}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 1500}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 500}
