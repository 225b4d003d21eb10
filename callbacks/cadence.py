"""The one notion of "step" and "due"."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from feedline.errors import ConfigError
from feedline.lightning_internals import callbacks
from feedline.util.arguments import whole_number
from feedline.util.versions import check_version

_KEY, _VERSION = "feedline_cadence", 1


class Cadence(Callback):
    """Calls `fire` after step n when n is a multiple of `steps` and at least `start`.

    A step is a training batch in which at least one optimizer updated. So accumulated batches make one
    step, and so do two optimizers, where `trainer.global_step` counts two.

    Args:
        steps: The period. 1 fires after every step, as does `fast_dev_run`.
        start: The earliest step.
    """

    def __init__(self, steps: int, start: int = 0) -> None:
        self.steps = whole_number(f"{type(self).__name__}'s steps", steps, minimum=1)
        self.start = whole_number(f"{type(self).__name__}'s start", start, minimum=0)
        self.step = 0
        """Steps finished in the whole run, across resumes."""
        self._counted_global_step = 0

    def fire(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        """Runs on every rank. `batch` is the step's last training batch."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._counted_global_step != trainer.global_step:  # a new run, or a checkpoint without our count
            self.step = trainer.global_step // max(len(trainer.optimizers), 1)
            self._counted_global_step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._counted_global_step:
            return
        self.step, self._counted_global_step = self.step + 1, trainer.global_step
        if (self.step % self.steps == 0 and self.step >= self.start) or trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.fire(trainer, pl_module, batch)

    # One entry serves all cadences, so a resumed run may add some or change their periods.
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {"version": _VERSION, "step": self.step, "global_step": self._counted_global_step}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(_KEY)
        if state:
            check_version("The checkpoint's step count", state, _VERSION)
            self.step, self._counted_global_step = state["step"], state["global_step"]

    def refuse_twins(self, trainer: Trainer, base: type[Callback]) -> None:
        if sum(isinstance(other, base) and other.state_key == self.state_key for other in callbacks(trainer)) > 1:
            raise ConfigError(f"The Trainer has more than one {self.state_key}. Keep one.")
