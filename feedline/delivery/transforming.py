"""Running a user's transform so that it repeats, whatever it draws from and in whichever process it runs."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline.datasets.split import Split
from feedline.datasets.transforms import Transform
from feedline.delivery.tensors import first_difference, is_container, map_tensors
from feedline.draws import Draws
from feedline.ragged import Ragged
from feedline.util import generators
from feedline.util.effort import Spending
from feedline.util.trees import ENTER, walk
from feedline.workers.inheritance import as_in_a_worker

Job = tuple[np.ndarray, Draws | None]
"""Indices into a split, and their draws if this is a training batch."""

TRIAL_BATCHES = 8


@dataclass(eq=False)
class SeededTransform:
    """A transform that runs with the global generators seeded for its batch."""

    transform: Transform
    evaluation_seed: int
    trials_left: int = TRIAL_BATCHES
    has_warned: bool = False

    def __call__(self, batch: Any, split: Split, job: Job) -> Any:
        with Spending("transforms", split.effort):
            return self.watched(batch, split, job)

    def watched(self, batch: Any, split: Split, job: Job) -> Any:
        """The first batches are transformed twice, which shows a state or a generator of the transform's own."""
        own = self.transform.own_generators
        if own:
            changed = self.once(batch, split, job)
            if own.doubt:
                self._warn(own.doubt)
            return changed
        self.trials_left -= 1
        twin = _copy_of(batch) if self.trials_left >= 0 and not self.has_warned else []
        if not twin:
            return self.once(batch, split, job)
        changed = map_tensors(torch.clone, self.once(batch, split, job))  # the second call may reuse its memory
        difference = first_difference(_values(self.once(twin[0], split, job)), _values(changed))
        if difference:
            self._warn(f"gave two results for one batch ({difference}), so it has a state or a generator of its own")
        return changed

    def once(self, batch: Any, split: Split, job: Job) -> Any:
        indices, draws = job
        draws = draws or Draws.for_evaluation(self.evaluation_seed, split.stored_positions(indices))
        with generators.borrowed(seed=int(draws.child("global generators").seeds()[0])), as_in_a_worker():
            return self.transform(batch, draws)

    def _warn(self, problem: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"{self.transform.argument} {problem}. This run may not repeat or resume exactly. Draw from torch's "
                "global generator, or from the one that a function of (batch, generator) is given.",
                stacklevel=1,
            )


def build_now(split: Split, transform: SeededTransform | None, indices: np.ndarray, draws: Draws | None = None) -> Any:
    """One batch, in the caller."""
    batch = split.build(indices, draws)
    return transform.once(batch, split, (indices, draws)) if transform else batch


def _copy_of(batch: Any) -> list[Any]:
    """A copy of the batch in a list, which is empty if it holds something that cannot be copied."""
    try:
        return [deepcopy(batch)]
    except (TypeError, RuntimeError):
        return []


def _values(batch: Any) -> list[Any]:
    """A batch's tensors, arrays, texts and numbers. Other objects may differ in nothing but their identity."""
    found: list[Any] = []

    def visit(one: Sequence[Any], _: str) -> Any:
        value = one[0]
        if isinstance(value, torch.Tensor | str | int | float):
            found.append(repr(value) if isinstance(value, float) else value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            found.append(value.tobytes())
        elif type(value) in (Ragged, list, tuple) or is_container(value):
            return ENTER
        return value

    walk([batch], visit, "batch")
    return found
