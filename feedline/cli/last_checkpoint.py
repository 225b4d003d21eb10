"""How `feedline fit` ends."""

import os
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from feedline.callbacks import ValidateEvery
from feedline.lightning_internals import callbacks, saved_at_this_step
from feedline.media import as_text
from feedline.util.run_folder import checkpoint_folder


class LastCheckpoint(Callback):
    """Sees to it that a checkpoint holds the last step, and prints it and the best.

    Args:
        folder: Save it here, even if the Trainer saves no checkpoints.
        stopped: The run's checkpoint from an earlier stop, which is removed once another holds the last step.
    """

    def __init__(self, folder: str | None, stopped: str | None) -> None:
        self.folder = folder
        self.stopped = stopped
        self._resumed_step: int | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._resumed_step = checkpoint["global_step"]

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
        wanted = self.folder or any(each.save_top_k or each.save_last for each in savers)
        if trainer.fast_dev_run or not wanted:  # type: ignore[attr-defined]
            return
        last = self._holding_last_step(trainer, savers)
        if last is None:
            last = trainer.strategy.broadcast(os.path.join(self.folder or checkpoint_folder(trainer), "final.ckpt"))
            trainer.save_checkpoint(last, weights_only=False)
        if trainer.is_global_zero:
            self._remove_stopped(last)
            _report(trainer, savers, last)

    def _remove_stopped(self, last: str) -> None:
        if self.stopped and os.path.isfile(last):
            with suppress(OSError):  # the run may never have stopped
                if not os.path.samefile(self.stopped, last):
                    os.remove(self.stopped)

    def _holding_last_step(self, trainer: Trainer, savers: list[ModelCheckpoint]) -> str | None:
        if trainer.global_step == self._resumed_step and trainer.ckpt_path:
            return str(trainer.ckpt_path)
        if self.folder and trainer.should_stop:  # a restart must know why, and those may be from before the decision
            return None
        saved = (saved_at_this_step(trainer, each) for each in savers if not each.save_weights_only)
        return next(filter(None, saved), None)


def _report(trainer: Trainer, savers: list[ModelCheckpoint], last: str) -> None:
    for each in callbacks(trainer):
        if isinstance(each, ValidateEvery) and each.step < max(each.steps, each.start):
            print(f"No validation ran, as training ended at step {each.step}, before ValidateEvery was due.")
    best = next((each for each in savers if each.monitor and each.best_model_score is not None), None)
    if best is not None:
        print(as_text(f"Best {best.monitor}: {best.best_model_score:.5g}"))
    chosen = last if best is None else best.best_model_path
    print(as_text(f"Checkpoint: {chosen}"))
    if os.path.realpath(chosen) != os.path.realpath(last):
        print(as_text(f"Last checkpoint: {last}"))
