# feedline fit --config pusht --data.train pusht_cchi_v7_replay.zarr
seed_everything: 0
model:
  class_path: feedline.examples.action_chunking.ChunkPolicy
  init_args:
    position: [0, 1]
data:
  class_path: feedline.datamodules.TrajectoryDataModule
  init_args:
    keys: [state, action]  # add img to see the table in previews
    window:
      state: [-1, 0]
      action: range(16)
    normalize:
      state: min_max
      action: min_max
    val_fraction: 0.25
    batch_size: 64
    steps_per_epoch: 500
trainer:
  max_steps: 2000
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: pusht
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 500}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 2000}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 500}
