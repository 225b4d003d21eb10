"""Geometries that follow from the arguments: the usual resize in evaluation, and fitting an image inside its frame."""

from dataclasses import dataclass, replace

import numpy as np

from feedline.draws import Draws
from feedline.geometry import Geometry, Size, fitting

_USUAL_CROP_SHARE = 0.875  # 224 of 256


def with_usual_resize(geometry: Geometry) -> Geometry:
    """A random resized crop shows much of an image, so evaluation must not take a few stored pixels from its centre."""
    if not geometry.random_resized_crop or geometry.resize or not geometry.crop:
        return geometry
    height, width = (int(side / _USUAL_CROP_SHARE) for side in geometry.crop)
    return replace(geometry, resize=(height, width), keep_aspect=True)


@dataclass(frozen=True, kw_only=True)
class Letterbox(Geometry):
    """Scales an image to just fit inside `resize`, and centres it in the padding that the crop then needs."""

    def resized_size(self, size: Size) -> Size:
        assert self.resize is not None
        return fitting(size, self.resize)

    def windows(self, sizes: np.ndarray, output_size: Size, draws: Draws | None) -> np.ndarray:
        padded = np.maximum(sizes, output_size)
        windows = super().windows(padded, output_size, draws)
        windows[:, :2] -= (padded - sizes) // 2
        return windows
