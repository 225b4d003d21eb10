# feedline fit --config digit_rehearsal, with the demo extra. Take the ReplayBuffer out to see the first task forgotten.
seed_everything: 0
model:
  class_path: feedline.examples.rehearsal.Learner
data:
  class_path: feedline.datamodules.DatasetDataModule
  init_args:
    train:
      class_path: feedline.examples.rehearsal.Digits
      init_args: {tasks: [0, 1], passes: 10}
    val:
      class_path: feedline.examples.rehearsal.Digits
      init_args: {tasks: [0, 1], held_out: true}
    shuffle: false
    num_workers: 0
trainer:
  max_epochs: 1
  devices: 1
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: digit_rehearsal
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ReplayBuffer
      init_args: {capacity: 200, key: image, fresh: true, reservoir: true}
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 50}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 50}
