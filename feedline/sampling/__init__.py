"""Which samples make each step, as a function of the seed and the position. Nothing here sees the data."""

from collections.abc import Callable
from typing import Any

from feedline.sampling import samplers
from feedline.util.arguments import one_of

SAMPLERS: dict[bool | str, Callable[[int], samplers.Sampler]] = {
    True: samplers.Shuffled,
    False: samplers.InOrder,
    "blocks": samplers.Shuffled,  # where each sample is a block of its own
}
"""The samplers, by the value of a DataModule's `shuffle`. Each is made from the number of training samples."""


def make_sampler(size: int, *, shuffle: bool | str, replacement: bool) -> samplers.Sampler:
    return samplers.WithReplacement(size) if replacement else SAMPLERS[shuffle_mode(shuffle)](size)


def shuffle_mode(value: Any) -> bool | str:
    return one_of("shuffle", value if isinstance(value, str) else bool(value), SAMPLERS)
