"""A sampler's epochs end to end, such that no sample comes twice in a step where two of them meet."""

import heapq
from dataclasses import dataclass, field

import numpy as np

from feedline.draws import Draws
from feedline.sampling.samplers import Sampler, Shuffled


@dataclass(frozen=True, eq=False)
class Rounds:
    """An endless stream, of which any part can be had without those before it."""

    sampler: Sampler
    gap: int
    """How many consecutive picks differ, unless there are fewer samples."""
    _latest: dict[tuple[int, int], np.ndarray] = field(default_factory=dict, init=False)

    def pick(self, seed: int, turns: np.ndarray) -> np.ndarray:
        numbers, places = np.divmod(turns, self.sampler.size)
        picks = np.empty(len(turns), np.int64)
        for number in np.unique(numbers).tolist():
            own = numbers == number
            picks[own] = self._of_round(Draws(seed, number, places[own]))
        return picks

    def _of_round(self, draws: Draws) -> np.ndarray:
        sampler = self.sampler
        if isinstance(sampler, Shuffled) and sampler.size < 3 * self.gap:
            return self._drifting_order(draws.seed, draws.pass_number)[draws.slots]
        picks = sampler.pick(draws)
        gap = min(self.gap, sampler.size // 3)
        is_early = draws.slots < 2 * gap
        if draws.pass_number and is_early.any():
            picks[is_early] = self._beginning(draws.seed, draws.pass_number, gap)[draws.slots[is_early]]
        return picks

    def _beginning(self, seed: int, number: int, gap: int) -> np.ndarray:
        """The first two gaps of a round, with those last that the round before has ended on."""
        size = self.sampler.size
        ending = self.sampler.pick(Draws(seed, number - 1, np.arange(size - gap, size)))
        beginning = self.sampler.pick(Draws(seed, number, np.arange(2 * gap)))
        return beginning[np.argsort(np.isin(beginning, ending), kind="stable")]

    def _drifting_order(self, seed: int, number: int) -> np.ndarray:
        """A round of few samples, none of which may come much earlier than in the round before.

        Every few rounds the order is a plain shuffle, and the rounds between move towards the next of those.
        """
        size = self.sampler.size
        reach = size - self.gap
        if reach <= 0:
            return Draws(seed, 0, np.arange(size)).shuffled(size)
        goal_number, moves = divmod(number, -(-size // reach))
        order = Draws(seed, goal_number, np.arange(size)).shuffled(size)
        goal = Draws(seed, goal_number + 1, np.arange(size)).shuffled(size)
        for done in range(moves, 0, -1):
            known = self._latest.get((seed, number - moves + done))
            if known is not None:
                order = known
                moves -= done
                break
        for _ in range(moves):
            order = _moved_towards(goal, order, reach)
        self._latest.clear()
        self._latest[seed, number] = order
        return order


def _moved_towards(goal: np.ndarray, order: np.ndarray, reach: int) -> np.ndarray:
    """`order` sorted as far as it can be if no sample moves ahead by more than `reach` places."""
    goal_places = np.argsort(goal)[order].tolist()
    waiting = sorted(goal_places[:reach])
    moved = [heapq.heappushpop(waiting, place) for place in goal_places[reach:]]
    return goal[moved + sorted(waiting)]
