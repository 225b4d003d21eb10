# feedline generate episodes runs/reach
# feedline fit --config episodes
seed_everything: 0
model:
  class_path: feedline.examples.policy.PointingPolicy
data:
  class_path: feedline.datamodules.EpisodeDataModule
  init_args:
    train: runs/reach
    instructions: runs/reach/instructions.pkl
    val_fraction: 0.1
    test_fraction: 0.1
    batch_size: 16
trainer:
  max_steps: 900
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: episodes
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 300}
    - class_path: feedline.callbacks.TestEvery
      init_args: {steps: 900}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 900}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 300}
