# feedline fit --config two_robots --data.modules.aloha.train sim_transfer_cube --data.modules.panda.train image.hdf5
seed_everything: 0
model:
  class_path: feedline.examples.co_training.SharedPolicy
data:
  class_path: feedline.datamodules.CombinedDataModule
  init_args:
    mix: {aloha: 1, panda: 1}
    batch_size: 32
    steps_per_epoch: 500
    modules:
      aloha:  # ACT's episodes: two arms, whose 14 actions are goals for the joints, and one camera
        class_path: feedline.datamodules.TrajectoryDataModule
        init_args:
          <<: &shared
            window:
              action: range(8)
            fps: 20
            normalize: {state: mean_std, action: quantiles, "*": imagenet}
            pad_to: {state: 16, action: 16}
            resize: 72
            crop: 64
            augment:
              class_path: torchvision.transforms.v2.ColorJitter
              init_args: {brightness: 0.3, contrast: 0.3}
            val_fraction: 0.1
          rename:
            observations/qpos: state
            observations/images/top: scene
          keys: [scene]
          stored_fps: 50
          relative: {action: state}
          absolute: {action: [6, 13]}  # the grippers
      panda:  # a robomimic file: one arm, whose 7 actions are already steps of the hand, and two cameras
        class_path: feedline.datamodules.TrajectoryDataModule
        init_args:
          <<: *shared
          rename:
            actions: action
            obs/robot0_eef_pos: state
            obs/agentview_image: scene
            obs/robot0_eye_in_hand_image: wrist
          keys: [scene, wrist]
          stored_fps: 20
trainer:
  max_steps: 2000
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: two_robots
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
