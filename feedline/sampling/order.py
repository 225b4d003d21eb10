"""Which samples make up each step, as a pure function of the seed and the position.

A position counts the samples of the whole job: `pass_number * size + slot`. Ranks deal each step's
slots out like cards. With 11 samples and two ranks at batch size 2:

    slot    0 1 2 3 | 4 5 6 7 | 8 9 10
    rank    0 1 0 1 | 0 1 0 1 | 0 1 0
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.sampling.ranks import Ranks
from feedline.util.indices import as_array


class Step(NamedTuple):
    """One rank's share of one training step."""

    pass_number: int
    slots: range
    end: int
    """The job's position after this step."""


@dataclass(frozen=True, kw_only=True)
class TrainingOrder:
    size: int
    batch_size: int
    seed: int
    shuffle: bool
    replacement: bool
    drop_last: bool
    ranks: Ranks

    def __post_init__(self) -> None:
        if self.drop_last and self.size < self._step_size:
            raise ConfigError(
                f"drop_last=True leaves no batch: there are {self.size} training samples and a step takes "
                f"{self._step_size}. Lower batch_size, or set drop_last=False."
            )

    def steps_left_in_pass(self, position: int) -> int:
        full, rest = divmod(self.size - self._settle(position) % self.size, self._step_size)
        return full + (rest > 0 and not self.drop_last)

    def steps(self, position: int) -> Iterator[Step]:
        """The endless stream of this rank's steps from `position` on."""
        rank, world_size = self.ranks
        position = self._settle(position)
        while True:
            pass_number, first = divmod(position, self.size)
            stop = min(first + self._step_size, self.size)
            position = self._settle(position + stop - first)
            # A rank left empty repeats slot 0: with fewer steps than the others it would hang them.
            yield Step(pass_number, range(first + rank, stop, world_size) or range(1), position)

    def samples(self, step: Step) -> tuple[np.ndarray, Draws]:
        """The step's samples as indices into the split, and their draws."""
        slots = as_array(step.slots)
        draws = Draws(self.seed, step.pass_number, slots)
        return self.pick(draws, self.size), draws

    def pick(self, draws: Draws, size: int) -> np.ndarray:
        if self.replacement:
            return draws.with_replacement(size)
        return draws.shuffled(size) if self.shuffle else draws.slots.copy()

    @property
    def _step_size(self) -> int:
        return self.batch_size * self.ranks.world_size

    def _settle(self, position: int) -> int:
        """Move past the end of a pass that `drop_last` discards."""
        left = self.size - position % self.size
        return position + left if self.drop_last and left < self._step_size else position


def evaluation_batches(size: int, batch_size: int, ranks: Ranks) -> Sequence[range]:
    """This rank's batches. Over all ranks they hold each sample once, with no padding."""
    return _Chunks(range(ranks.rank, size, ranks.world_size), batch_size)


@dataclass(frozen=True)
class _Chunks(Sequence[range]):
    """Not a list, as pairs can make millions of batches."""

    whole: range
    size: int

    def __len__(self) -> int:
        return -(-len(self.whole) // self.size)

    def __getitem__(self, number: Any) -> Any:
        start = range(0, len(self.whole), self.size)[number]
        return self.whole[start : start + self.size]
