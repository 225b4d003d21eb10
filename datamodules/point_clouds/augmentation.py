"""Turning, rescaling and jittering a batch of clouds."""

from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from feedline.datamodules.point_clouds.kernels import add_noise, turn_and_scale
from feedline.draws import Draws
from feedline.previews.views import AXES_WITH_UP_LAST

_QUANTILES = 2**14


@dataclass(frozen=True, kw_only=True)
class CloudAugmentation:
    """The arguments that turn, rescale and jitter a cloud."""

    degrees: float
    up: str
    rescale: tuple[float, float]
    jitter: float

    def apply(self, points: np.ndarray, normals: np.ndarray, draws: Draws) -> None:
        """Changes the points in place. Normals only turn."""
        if self.degrees or self.rescale != (1, 1):
            turn, zoom = draws.child("pose").uniform(2).T
            axes, angles = np.array(AXES_WITH_UP_LAST[self.up]), np.radians(self.degrees * (2 * turn - 1))
            turn_and_scale(points, axes, angles, self.rescale[0] + zoom * (self.rescale[1] - self.rescale[0]))
            turn_and_scale(normals, axes, angles, np.ones(len(points)))
        if self.jitter:
            uniform = draws.child("jitter").uniform(3 * points.shape[1])
            add_noise(points.reshape(-1), uniform.reshape(-1), _normal_quantiles(), self.jitter)


@cache
def _normal_quantiles() -> np.ndarray:
    """A table is several times quicker than a logarithm and a sine. It ends at four standard deviations."""
    return np.array([NormalDist().inv_cdf((place + 0.5) / _QUANTILES) for place in range(_QUANTILES)], np.float32)
