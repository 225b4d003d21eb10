"""Keeping the copies of a sample apart under bucketing, where sorting would put them into one step.

Neighbouring steps form a hand, which has at least as many steps as a sample has copies. The hand's samples are dealt
to its steps like cards:

    samples  a a a b c c d e e
    steps    0 1 2 0 1 2 0 1 2
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.draws import Draws

_GOLDEN = (5**0.5 - 1) / 2


class Cut(NamedTuple):
    """The steps of an epoch, from the shortest samples to the longest."""

    sizes: np.ndarray
    hands: np.ndarray
    """Each step's, counted from 0."""

    @classmethod
    def of_single_steps(cls, sizes: np.ndarray) -> "Cut":
        return cls(sizes, np.arange(len(sizes)))

    @property
    def first_steps(self) -> np.ndarray:
        """Of each hand."""
        return np.flatnonzero(np.diff(self.hands, prepend=-1))


def in_hands(sizes: np.ndarray, copies: int) -> Cut:
    """For steps of one size, but for a shorter one at the end."""
    full_steps = max(int((sizes == sizes.max(initial=0)).sum()), 1)
    hand_count = max(full_steps // copies, 1)
    return Cut(sizes, np.minimum(np.arange(len(sizes)) * hand_count // full_steps, hand_count - 1))


def hands_within_budget(longest: Sequence[float], budget: int, copies: int, world_size: int) -> Cut:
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
    return Cut(np.concatenate(hands), np.repeat(np.arange(len(hands)), [len(hand) for hand in hands]))


def dealt(cut: Cut, samples: np.ndarray) -> np.ndarray:
    """For places that are in the order of their hands and hold these samples: that order, changed to step by step."""
    steps = np.repeat(np.arange(len(cut.sizes)), cut.sizes)
    hands = cut.hands[steps]
    seats = np.arange(len(steps)) - (cut.sizes.cumsum() - cut.sizes)[steps]
    order = np.empty(len(steps), np.int64)
    order[np.lexsort((steps, seats, hands))] = np.lexsort((samples, hands))
    return order


def spread_order(cut: Cut, seed: int) -> np.ndarray:
    """An order of the steps in which those that share a sample, being neighbours in a hand, lie far apart."""
    starts = Draws(seed, 1, cut.hands).uniform(1)[:, 0]
    places_in_hand = np.arange(len(cut.hands)) - cut.first_steps[cut.hands]
    return np.argsort((starts + places_in_hand * _GOLDEN) % 1, kind="stable")
