"""Whose turn each position of a stream is, where several parties have shares of it."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.draws import Draws

MOST_WEIGHT = 2**31
"""The limit on the weight of all parties together, so that no product overflows."""


class Turns(NamedTuple):
    """The turns of one party among some positions."""

    party: int
    rows: np.ndarray
    """Which of the positions."""
    numbers: np.ndarray
    """How many turns the party has had before each."""


@dataclass(frozen=True)
class Party:
    """One party, with its weight."""

    number: int
    weight: int

    def turns(self, seed: int, positions: np.ndarray, rows: np.ndarray) -> Iterator[Turns]:
        if len(rows):
            yield Turns(self.number, rows, positions)

    def most_turns(self, stretch: int) -> dict[int, int]:
        return {self.number: stretch}


@dataclass(frozen=True)
class Fork:
    """Divides a stream in two, and needs no table.

    It cuts the stream into periods, in each of which the rarer side has one turn. So each side is always within one
    turn of its share. The turn has a random place in its period, or ranks that take every nth position could each
    get one side alone. With shares of 1 to 2:

        periods  0 0 0 1 1 1 2 2 2
        sides    c r c r c c c c r
    """

    number: int
    rare: "Party | Fork"
    common: "Party | Fork"
    weight: int

    def turns(self, seed: int, positions: np.ndarray, rows: np.ndarray) -> Iterator[Turns]:
        if not len(rows):
            return
        periods = _times_ratio(positions, self.rare.weight, self.weight)
        starts = -_times_ratio(-periods, self.weight, self.rare.weight)
        stops = -_times_ratio(-periods - 1, self.weight, self.rare.weight)
        chosen = starts + Draws(seed, self.number, periods).seeds() % (stops - starts)
        is_rare = positions == chosen
        of_common = positions - periods - (positions > chosen)
        yield from self.rare.turns(seed, periods[is_rare], rows[is_rare])
        yield from self.common.turns(seed, of_common[~is_rare], rows[~is_rare])

    def most_turns(self, stretch: int) -> dict[int, int]:
        """The most turns that each party can have in so many consecutive positions."""
        touched_periods = -(-(stretch - 1) * self.rare.weight // self.weight) + 1
        whole_periods = max((stretch + 1) * self.rare.weight // self.weight - 1, 0)
        return self.rare.most_turns(min(touched_periods, stretch)) | self.common.most_turns(stretch - whole_periods)


def schedule_of(weights: Sequence[int]) -> Party | Fork:
    """Huffman's tree, in which the errors of a party's forks add up to a few turns, however many parties there are."""
    waiting: list[tuple[int, int, Party | Fork]] = [
        (weight, number, Party(number, weight)) for number, weight in enumerate(weights)
    ]
    heapq.heapify(waiting)
    for number in range(len(weights), 2 * len(weights) - 1):
        rare = heapq.heappop(waiting)[2]
        common = heapq.heappop(waiting)[2]
        fork = Fork(number, rare, common, rare.weight + common.weight)
        heapq.heappush(waiting, (fork.weight, number, fork))
    return waiting[0][2]


def _times_ratio(values: np.ndarray, numerator: int, denominator: int) -> np.ndarray:
    """Rounded down, and exact."""
    wholes, rests = np.divmod(values, denominator)
    return wholes * numerator + rests * numerator // denominator
