"""Where one run's files belong."""

from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger


def run_folder(trainer: Trainer) -> Path:
    """The folder that holds Lightning's default `checkpoints` folder. Valid on rank 0.

    `trainer.log_dir` will not do, as all the runs of a W&B logger share it.
    """
    return (
        Path(trainer.default_root_dir)
        if trainer.logger is None
        else logger_folder(trainer.logger, trainer.default_root_dir)
    )


def logger_folder(logger: Logger, default_root: str) -> Path:
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return Path(logger.save_dir or default_root, str(logger.name), version)


def checkpoint_folder(trainer: Trainer) -> str:
    """Valid on rank 0. It may be a URL."""
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or run_folder(trainer) / "checkpoints")
