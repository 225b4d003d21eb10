"""Random erasing, with boxes that are drawn as in torchvision."""

import math

import numpy as np
import torch

_AREA, _ASPECT, _ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10

ERASE_DRAWS = 3 + 2 * _ATTEMPTS
"""The number of draws of each image: whether, how far down and across, then an area and an aspect for each attempt."""


def erase(images: torch.Tensor, uniforms: np.ndarray, probability: float) -> None:
    """The first drawn box that fits becomes 0, which after normalising is the mean colour."""
    (height, width), (least, most), (narrowest, widest) = images.shape[2:], _AREA, _ASPECT
    for row in np.flatnonzero(uniforms[:, 0] < probability).tolist():
        _, down, across, *attempts = uniforms[row].tolist()
        for size, shape in zip(attempts[::2], attempts[1::2], strict=True):
            area, aspect = height * width * (least + size * (most - least)), narrowest * (widest / narrowest) ** shape
            rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if rows < height and columns < width:
                top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
                images[row, :, top : top + rows, left : left + columns] = 0
                break
