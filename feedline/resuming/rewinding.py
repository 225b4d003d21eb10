"""Undoing what a wait for a batch has begun, so that a checkpoint from inside it is one from before it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging

from feedline import lightning_internals as internals
from feedline.delivery.loaders import TrainingLoader
from feedline.lightning_internals.fit_loop import training_loaders


class BeforeBatch:
    """Where the training streams stand. This rank may get its batch while another does not."""

    def __init__(self, trainer: Trainer) -> None:
        self._data: Any = getattr(trainer, "datamodule", None)
        loaders = [each for each in training_loaders(trainer) if isinstance(each, TrainingLoader)]
        self._states = [(each, each.state_dict()) for each in loaders]
        # A replay buffer keeps what it has taken, and saves a position that agrees with that.
        is_fed = getattr(self._data, "feeder", None) is not None
        self._cursor = copy(getattr(self._data, "cursor", None)) if loaders and not is_fed else None

    @contextmanager
    def rewound(self) -> Iterator[bool]:
        """Yields whether it has succeeded. A batch that arrives meanwhile changes nothing."""
        with ExitStack() as stack:
            if self._cursor is not None:
                self._data.cursor = self._cursor
            for loader, state in self._states:
                stack.enter_context(internals.shadowed(loader, "state_dict", state.copy))
            yield True


class BeforeEvaluation:
    """A few values of each weight, as callbacks may evaluate other weights than those in training."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._values = self._first_values()

    @contextmanager
    def rewound(self) -> Iterator[bool]:
        """Yields whether the model holds the weights of training."""
        for callback in internals.callbacks(self._trainer):
            if isinstance(callback, WeightAveraging):  # it swaps them back in this hook
                callback.on_validation_epoch_end(self._trainer, self._trainer.lightning_module)
        yield all(map(torch.equal, self._values, self._first_values()))

    def _first_values(self) -> list[torch.Tensor]:
        weights = (each.data for each in self._trainer.lightning_module.parameters())
        return [each.flatten()[:8].clone() for each in weights if type(each) is torch.Tensor and not each.is_sparse]
