"""The sampler that keeps the copies of a heavy sample out of one another's steps."""

from dataclasses import dataclass, field

import numpy as np

from feedline.draws import Draws
from feedline.kernels.jit import jit
from feedline.sampling.samplers import Sampler


@dataclass(frozen=True, kw_only=True, eq=False)
class EvenlySpaced(Sampler):
    """The picks of another sampler, with those of each sample at equal distances from a random start."""

    chooser: Sampler
    gap: int
    """How many consecutive picks differ, also where two epochs meet, unless a sample is too heavy for that."""
    _epochs: dict[tuple[int, int], np.ndarray] = field(default_factory=dict, init=False)

    def pick(self, draws: Draws) -> np.ndarray:
        key = draws.seed, draws.pass_number
        epoch = self._epochs.get(key)
        if epoch is None:
            self._epochs.clear()
            epoch = self._epochs[key] = self._epoch(*key)
        return epoch[draws.slots]

    def _epoch(self, seed: int, number: int) -> np.ndarray:
        before = np.empty(0, np.int64)
        if number:
            # The end of an epoch hardly depends on how it began, so the epoch before that is not needed.
            before = _kept_apart(self._at_equal_distances(seed, number - 1), before, self.gap)[-self.gap :]
        return _kept_apart(self._at_equal_distances(seed, number), before, self.gap)

    def _at_equal_distances(self, seed: int, number: int) -> np.ndarray:
        picks = np.sort(self.chooser.pick(Draws(seed, number, np.arange(self.size))))
        copy_numbers = np.arange(self.size) - picks.searchsorted(picks)
        starts = Draws(seed, number, picks).child("spacing").uniform(1)[:, 0]
        times = (copy_numbers + starts) / np.bincount(picks)[picks]
        return picks[np.argsort(times, kind="stable")]


@jit
def _kept_apart(picks: np.ndarray, before: np.ndarray, gap: int) -> np.ndarray:
    """Changes `picks`: one that comes too soon after its copy lets the next that does not go first."""
    latest_places = np.full(len(picks), -gap - len(before))
    for place, sample in enumerate(before):
        latest_places[sample] = place - len(before)
    for place in range(len(picks)):
        chosen = place
        for later in range(place, min(place + 2 * gap, len(picks))):
            if place - latest_places[picks[later]] >= gap:
                chosen = later
                break
        sample = picks[chosen]
        for moved in range(chosen, place, -1):
            picks[moved] = picks[moved - 1]
        picks[place] = sample
        latest_places[sample] = place
    return picks
