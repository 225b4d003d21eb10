# feedline fit --config digit_cells, after `feedline demo` has written the digits.
seed_everything: 0
model:
  class_path: feedline.examples.self_classifier.SelfClassifier
data:
  class_path: feedline.datamodules.LMDBDataModule
  init_args:
    train: runs/digits/train_lmdb
    val: runs/digits/test_lmdb
    mean: compute
    std: compute
    transform: feedline.examples.self_classifier.add_state
trainer:
  max_steps: 1000
  gradient_clip_val: 1.0
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: digit_cells
      save_dir: runs
      offline: true
  callbacks:
    - class_path: feedline.callbacks.GracefulStop
    - class_path: feedline.callbacks.ReplayBuffer
      init_args: {capacity: 256, max_phase: 2}
    - class_path: feedline.callbacks.ValidateEvery
      init_args: {steps: 250}
    - class_path: feedline.callbacks.SummarizeEvery
      init_args: {steps: 250}
