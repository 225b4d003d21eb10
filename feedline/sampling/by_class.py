"""The sampler that fills each place with several samples of one class, as metric learning wants."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from feedline.draws import Draws, seed_for_rank
from feedline.sampling.rounds import Rounds
from feedline.sampling.samplers import Sampler, Shuffled


@dataclass(frozen=True, kw_only=True, eq=False)
class ByClass(Sampler):
    """The classes take turns in shuffled rounds, and each runs through its own shuffled epochs.

    A class's epoch leaves out the few samples that make no whole run, which are others each time.
    """

    run: int
    """The samples in one place."""
    members: np.ndarray
    """The samples, class by class."""
    bounds: np.ndarray
    """Where each class starts among them, and then their number."""
    step: int = 1
    """The places in a step."""

    is_spaced = True

    @classmethod
    def of(cls, classes: np.ndarray, run: int) -> "ByClass":
        """The sampler for each sample's class number."""
        bounds = np.pad(np.bincount(classes).cumsum(), (1, 0))
        return cls(len(classes) // run, run=run, members=np.argsort(classes, kind="stable"), bounds=bounds)

    @property
    def class_count(self) -> int:
        return len(self.bounds) - 1

    def spaced_for(self, step: int) -> Sampler:
        return replace(self, step=step)

    @cached_property
    def _rounds(self) -> Rounds:
        return Rounds(Shuffled(self.class_count), self.step)

    def pick(self, draws: Draws) -> np.ndarray:
        positions = draws.pass_number * self.size + draws.slots
        classes = self._rounds.pick(seed_for_rank(draws.seed, -2), positions)
        picks = []
        for number, turn in zip(classes.tolist(), (positions // self.class_count).tolist(), strict=True):
            members = self.members[self.bounds[number] : self.bounds[number + 1]]
            epoch, place = divmod(turn, len(members) // self.run)
            own = Draws(draws.seed, epoch * self.class_count + number, place * self.run + np.arange(self.run))
            picks.append(members[own.shuffled(len(members))])
        return np.concatenate(picks)

    def draws_of_picks(self, draws: Draws) -> Draws:
        return replace(draws, slots=(draws.slots[:, None] * self.run + np.arange(self.run)).ravel())

    def describe(self) -> dict[str, Any]:
        return {"samples_per_class": self.run, "the digest of the classes": self._digest}

    @cached_property
    def _digest(self) -> str:
        return hashlib.blake2b(self.members.tobytes() + self.bounds.tobytes(), digest_size=8).hexdigest()
