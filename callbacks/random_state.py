from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from feedline.callbacks.per_rank import load_per_rank, save_per_rank
from feedline.util import generators

_KEY, _VERSION = "feedline_random_state", 1


class RandomState(Callback):
    """Keeps each rank's global generators in checkpoints, so that a model with dropout resumes exactly.

    It also undoes validation's draws, because Lightning skips a validation that was due at a checkpoint.
    """

    def __init__(self) -> None:
        self._loaded: dict[str, Any] | None = None
        self._after_step: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = self._after_step = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loaded is not None:  # only now, as setting the loaders up draws numbers too
            generators.restore(self._loaded, pl_module.device)
        self._loaded, self._after_step = None, self._loaded

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # `on_validation_start` is too late: a DataLoader has drawn its seed by then.
        self._after_step = generators.capture(pl_module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._after_step is not None:
            generators.restore(self._after_step, pl_module.device)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = (
            self._loaded
            or (trainer.validating and self._after_step)
            or generators.capture(trainer.strategy.root_device)
        )
        checkpoint[_KEY] = save_per_rank(trainer, state, _VERSION)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint and trainer.training:
            self._loaded = load_per_rank(trainer, checkpoint[_KEY], _VERSION, "random state")
