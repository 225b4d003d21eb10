"""Refusing images whose range of values a torchvision transform would ruin."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from feedline.errors import ConfigError
from feedline.samples.vision import (
    AUTO_AUGMENTS,
    OVERSHOOT,
    class_names,
    leaves,
)

# These clamp floats to between 0 and 1, or turn them into bytes on that assumption.
_COLOUR = {
    *("ColorJitter", "RandomPhotometricDistort", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize"),
    *("RandomInvert", "RandomPosterize", "RandomSolarize", "ToPILImage"),
    *("GaussianNoise", *AUTO_AUGMENTS),
}
_SURELY_BYTES = 16


def range_check(argument: str, transform: Any) -> Callable[[Any], None]:
    """A function that raises for an image outside the range that this transform takes."""
    for leaf in leaves(transform):
        if class_names(leaf) & _COLOUR and getattr(leaf, "clip", True):
            return partial(_check_range, argument, leaf, -OVERSHOOT, 1 + OVERSHOOT)
        if class_names(leaf) & {"Grayscale", "RandomGrayscale"}:  # which blend channels, and so need them on one scale
            return partial(_check_range, argument, leaf, -OVERSHOOT, float("inf"))
        if "Normalize" in class_names(leaf) and min(leaf.mean) > 0 and max(*leaf.mean, *leaf.std) < 1:
            return partial(_check_range, argument, leaf, -float("inf"), _SURELY_BYTES)
    return lambda image: None


def _check_range(argument: str, transform: Any, least: float, most: float, image: Any) -> None:
    if isinstance(image, Tensor) and image.is_floating_point():
        low, high = map(float, image.as_subclass(Tensor).aminmax())
        if math.isnan(low):  # a mark for missing data
            low, high = map(float, image.as_subclass(Tensor).nan_to_num().aminmax())
        if low < least or high > most:
            raise ConfigError(
                f"{type(transform).__name__} in {argument} takes bytes or floats on 0 to 1, and would ruin these "
                f"images, which are on {low:.3g} to {high:.3g}. Set dtype='uint8', and normalise after it with "
                "v2.ToDtype(torch.float32, scale=True) and v2.Normalize."
            )
