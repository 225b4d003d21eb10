"""Marking a function as one of a whole sample."""

from collections.abc import Callable
from typing import Any

from feedline.errors import ConfigError


class WholeSample:
    """A function for `augment` or `eval_augment` that gets a sample's dict, and returns it changed.

    The dict has the batch's keys, with one sample's values before normalising. Pictures are [C, H, W] tensors and a
    mask is [H, W], in torchvision's types. The function moves the targets itself, and may add keys.

    Args:
        function: Takes and returns the dict.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise ConfigError(f"WholeSample takes a function of a sample's dict, not {function!r}.")
        self.function = function

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        return self.function(sample)

    def __repr__(self) -> str:
        return f"WholeSample({self.function!r})"
