"""Where one run's files belong."""

from pathlib import Path

from lightning.pytorch import Trainer


def run_folder(trainer: Trainer) -> Path:
    """The folder that holds Lightning's default `checkpoints` folder. Valid on rank 0.

    `trainer.log_dir` will not do, as all the runs of a W&B logger share it.
    """
    logger = trainer.logger
    if logger is None:
        return Path(trainer.default_root_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return Path(logger.save_dir or trainer.default_root_dir, str(logger.name), version)
