import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from feedline.lightning_internals.fit_loop import before_validation
from feedline.resuming.keeper import Companion, Keeper
from feedline.resuming.moment import RANDOM_KEY
from feedline.util import generators


class RandomState(Companion):
    """Undoes each validation's use of the global generators, so that how often it runs does not change training.

    It also keeps each rank's generators in checkpoints, as a Trainer that is given a Feedline DataModule does anyway.
    """

    def __init__(self) -> None:
        self._before_validation: dict[str, Any] | None = None

    @contextmanager
    def during_training(self, trainer: Trainer, keeper: Keeper) -> Iterator[None]:
        def capture() -> None:
            self._before_validation = generators.capture(trainer.strategy.root_device)

        try:
            with before_validation(trainer, capture):
                yield
        finally:
            self._before_validation = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._before_validation is not None:
            generators.restore(self._before_validation, trainer.strategy.root_device)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        ranks = len(checkpoint.get(RANDOM_KEY, {}).get("ranks", []))
        if trainer.training and ranks not in (0, trainer.world_size):
            warnings.warn(
                f"The checkpoint holds the random state of {ranks} rank(s), and this run has {trainer.world_size}. "
                "It is not restored, so this run will differ from an unbroken one.",
                stacklevel=1,
            )
