# feedline fit --config chairs --data.train chair.npy.gz
# The file holds occupancy grids of ModelNet's chairs, with z up.
seed_everything: 0
model:
  class_path: feedline.examples.automaton.Automaton
data:
  class_path: feedline.datamodules.VoxelDataModule
  init_args:
    voxel_size: 0.125  # 16 cells a side
    sphere_radius: 0.625
    up: z
    unique: true
    on_error: skip
    val_fraction: 0.04
    test_fraction: 0.1
    batch_size: 16
    steps_per_epoch: 300
trainer:
  max_steps: 900
  gradient_clip_val: 0.5
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: chairs
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ReplayBuffer
      init_args: {capacity: 256, mean_size: 800, max_size: 3000, max_phase: 10, settle_steps: 4}
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 300}
    - class_path: feedline.callbacks.TestEvery
      init_args: {steps: 450}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 900, samples: 4}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 450, kind: growth, samples: 4}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 300}
    - class_path: feedline.callbacks.RandomState
