"""Every undocumented part of Lightning that Feedline relies on. Tests pin each one."""

from lightning.pytorch import Trainer


def batches_begun(trainer: Trainer) -> int:
    """Training batches begun in the whole run, across resumes."""
    return trainer.fit_loop.total_batch_idx + 1


def batches_begun_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.batch_idx + 1


def resumed_in_finished_epoch(trainer: Trainer) -> bool:
    """Whether Lightning is about to ask for a batch beyond the end of an epoch.

    It does so when it resumes a checkpoint from an epoch's end under `max_steps`.
    """
    epoch_is_over = batches_begun_in_epoch(trainer) >= trainer.num_training_batches
    return epoch_is_over and trainer.fit_loop.epoch_loop.restarting


def overfits_batches(trainer: Trainer) -> bool:
    return trainer.overfit_batches > 0  # type: ignore[attr-defined]
