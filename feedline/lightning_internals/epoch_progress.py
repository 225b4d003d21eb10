"""Lightning's count of the batches in the current epoch."""

from lightning.pytorch import Trainer


def set_batches_done_in_epoch(trainer: Trainer, count: int) -> None:
    """For an epoch that has begun, between loading a checkpoint and the fit loop. The run's totals stay as they are."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    if batches.ready:
        shift = count - batches.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(batches, name, getattr(batches, name) + shift)
