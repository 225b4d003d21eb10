# feedline fit --config digit_energy, after `feedline demo` has written the digits.
seed_everything: 0
model:
  class_path: feedline.examples.energy.EnergyModel
data:
  class_path: feedline.datamodules.LMDBDataModule
  init_args:
    train: runs/digits/train_lmdb
    val: runs/digits/test_lmdb
    mean: 127.5
    std: 127.5
    batch_size: 64
    steps_per_epoch: 1000
    transform: feedline.examples.energy.add_noise
trainer:
  max_steps: 4000
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: digit_energy
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.RandomState
    - class_path: feedline.callbacks.ReplayBuffer
      init_args: {capacity: 1024, max_phase: 30, fresh: true}
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 1000}
    - class_path: feedline.callbacks.VisualizeEvery
      init_args: {steps: 2000, kind: samples, samples: 1}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 1000}
