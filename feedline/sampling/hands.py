"""Keeping the copies of a sample apart under bucketing, where sorting would put them into one step.

Neighbouring steps form a hand, which has at least as many steps as a sample has copies. Each step takes the shortest
different samples that are left in its hand, so copies spill into the next steps and disturb no others:

    samples  a a a b c d e f g
    steps    0 1 2 0 0 1 1 2 2
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.draws import Draws
from feedline.kernels.jit import jit

_GOLDEN = (5**0.5 - 1) / 2

_LOOSENESS = 4
"""The steps by which `spread_order` moves each at random, so that lengths follow no fixed cycle."""


class SortedSteps(NamedTuple):
    """The steps of an epoch, from the shortest samples to the longest."""

    sizes: np.ndarray
    hands: np.ndarray
    """Each step's, counted from 0."""

    @classmethod
    def of_single_steps(cls, sizes: np.ndarray) -> "SortedSteps":
        return cls(sizes, np.arange(len(sizes)))

    @property
    def first_steps(self) -> np.ndarray:
        """The first step of each hand."""
        return np.flatnonzero(np.diff(self.hands, prepend=-1))


def in_hands(sizes: np.ndarray, copies: int) -> SortedSteps:
    """The hands of steps that have one size, but for a shorter one at the end."""
    full_steps = max(int((sizes == sizes.max(initial=0)).sum()), 1)
    hand_count = max(full_steps // copies, 1)
    return SortedSteps(sizes, np.minimum(np.arange(len(sizes)) * hand_count // full_steps, hand_count - 1))


def hands_within_budget(longest: Sequence[float], budget: int, copies: int, world_size: int) -> SortedSteps:
    """`longest` has the most that a sample at each place of the sorted epoch can have."""
    hands: list[np.ndarray] = []
    left = len(longest)
    while left:
        step = max(int(budget // max(longest[left - 1], 1)), 1) * world_size
        taken = copies * step if left >= 2 * copies * step else left  # the rest alone would make too few steps
        step_count = max(-(-taken // step), min(copies, taken // world_size))
        hands.append((taken + np.arange(step_count)[::-1]) // step_count)
        left -= taken
    hands.reverse()
    return SortedSteps(np.concatenate(hands), np.repeat(np.arange(len(hands)), [len(hand) for hand in hands]))


def dealt(cut: SortedSteps, samples: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The order, step by step, of places that are in the order of their hands and hold these samples."""
    hands = np.repeat(cut.hands, cut.sizes)
    by_length = np.lexsort((lengths, hands))
    samples = samples[by_length]

    # Each sample's copies within a hand, from the shortest on.
    chained = np.lexsort((samples, hands))
    is_first = np.ones(len(chained), bool)
    is_first[1:] = (samples[chained[1:]] != samples[chained[:-1]]) | (hands[chained[1:]] != hands[chained[:-1]])
    chains = is_first.cumsum() - 1
    next_copies = np.full(len(chained), -1)
    next_copies[chained[:-1]] = np.where(is_first[1:], -1, chained[1:])
    copy_numbers = np.empty_like(chained)
    copy_numbers[chained] = np.arange(len(chained)) - np.flatnonzero(is_first)[chains]
    copies = np.empty_like(chained)
    copies[chained] = np.bincount(chains)[chains]

    # The last turn at which a copy leaves a step to each later one. More copies than steps are spread evenly.
    turns = np.bincount(cut.hands)[hands]
    last_turns = np.maximum(turns - copies + copy_numbers, copy_numbers * turns // copies)
    steps = _steps_of_places(
        cut.sizes,
        np.lexsort((cut.sizes, cut.hands)),  # a small step could not take its share of what is left at the end
        np.append(cut.first_steps, len(cut.sizes)),
        copy_numbers == 0,
        next_copies,
        last_turns,
    )
    return by_length[np.argsort(steps, kind="stable")]


@jit
def _steps_of_places(
    sizes: np.ndarray,
    filling_order: np.ndarray,
    hand_bounds: np.ndarray,
    is_first_copy: np.ndarray,
    next_copies: np.ndarray,
    last_turns: np.ndarray,
) -> np.ndarray:
    """The steps of a hand take turns. Each takes the places that are due, and then the shortest of other samples."""
    steps = np.full(len(next_copies), -1)
    start = 0
    for hand in range(len(hand_bounds) - 1):
        own_steps = filling_order[hand_bounds[hand] : hand_bounds[hand + 1]]
        stop = start + sizes[own_steps].sum()
        due = start + np.argsort(last_turns[start:stop], kind="mergesort")
        next_due = 0
        free = [place for place in range(start, stop) if is_first_copy[place]]  # sorted, and so a heap
        for turn, step in enumerate(own_steps):
            held_back = [-1]
            for _ in range(sizes[step]):
                while steps[due[next_due]] >= 0:
                    next_due += 1
                place = due[next_due]
                if last_turns[place] > turn:
                    while free and steps[free[0]] >= 0:
                        heapq.heappop(free)
                    if free:
                        place = heapq.heappop(free)
                steps[place] = step
                held_back.append(next_copies[place])
            for place in held_back:
                if place >= 0:
                    heapq.heappush(free, place)
        start = stop
    return steps


def spread_order(count: int, seed: int) -> np.ndarray:
    """An order of sorted steps in which any stretch has all lengths, and neighbours, which share samples, lie apart."""
    numbers = np.arange(count)
    start = Draws(seed, 1, np.array([-1])).uniform(1)[0, 0]
    nudges = Draws(seed, 1, numbers).uniform(1)[:, 0] * _LOOSENESS / count
    return np.argsort((start + numbers * _GOLDEN + nudges) % 1, kind="stable")
