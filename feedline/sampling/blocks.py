"""Version 0.2's order for `shuffle="blocks"`, in which the runs from its checkpoints go on."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from feedline.draws import Draws
from feedline.sampling.samplers import Sampler


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockShuffled(Sampler):
    """An epoch takes the blocks in random order, a window of them at a time, and each block's samples in random order.

    A window's blocks lie end to end and are cut into as many lanes, which take turns to fill the places. So every
    batch draws on all of them, and where the number of ranks divides that of the lanes, each rank keeps to its own.
    """

    members: np.ndarray
    """The samples, block by block."""
    bounds: np.ndarray
    """Where each block starts among them, and then their number."""
    window: int
    _plans: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, blocks: np.ndarray, window: int) -> "BlockShuffled":
        """The sampler for each sample's block."""
        bounds = np.pad(np.unique(blocks, return_counts=True)[1].cumsum(), (1, 0))
        return cls(len(blocks), members=np.argsort(blocks, kind="stable"), bounds=bounds, window=window)

    def pick(self, draws: Draws) -> np.ndarray:
        (order, starts), lanes, slots = self._plan(draws), self.window, draws.slots
        windows = np.append(starts[:-1:lanes], self.size)
        number = windows.searchsorted(slots, "right") - 1
        first, end, lane = windows[number], windows[number + 1], slots % lanes

        def in_earlier_lanes(place: np.ndarray) -> np.ndarray:
            return place // lanes * lane + np.minimum(place % lanes, lane)

        places = first + in_earlier_lanes(end) - in_earlier_lanes(first) + (slots - first) // lanes
        turns, picks = starts.searchsorted(places, "right") - 1, np.empty(len(slots), np.int64)
        for turn in np.unique(turns).tolist():
            block, own = int(order[turn]), turns == turn
            within = Draws(draws.seed, draws.pass_number, places[own] - starts[turn]).child(f"block {block}")
            picks[own] = self.members[self.bounds[block] + within.shuffled(int(starts[turn + 1] - starts[turn]))]
        return picks

    def _plan(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """The blocks in this epoch's order, and the place at which each would start."""
        key = draws.seed, draws.pass_number
        plan = self._plans.get(key)
        if plan is None:
            count = len(self.bounds) - 1
            order = Draws(*key, np.arange(count)).child("blocks").shuffled(count)
            self._plans.clear()
            plan = self._plans[key] = order, np.pad(np.diff(self.bounds)[order].cumsum(), (1, 0))
        return plan

    def describe(self) -> dict[str, str]:
        digest = hashlib.blake2b(self.members.tobytes() + self.bounds.tobytes(), digest_size=8).hexdigest()
        return {"the blocks": f"{len(self.bounds) - 1:,} in windows of {self.window} ({digest})"}
