"""The one direction from which 3D shapes are drawn."""

from typing import Any

import numpy as np
import torch

AXES_WITH_UP_LAST = {"x": [1, 2, 0], "y": [2, 0, 1], "z": [0, 1, 2]}  # rotations, so nothing is mirrored

VIEW = np.array([[-0.57, 0.82, 0.0], [0.35, 0.24, -0.91], [0.74, 0.52, 0.42]])
"""The view from above and a little to one side: its rows are the picture's right, its down, and towards the eye."""

MOST_CLOUDS = 4
"""The limit on the shapes that a preview also gives in 3D."""


def project(points: Any, up: str) -> np.ndarray:
    return torch.as_tensor(points).detach().cpu().double().numpy()[:, AXES_WITH_UP_LAST[up]] @ VIEW.T
