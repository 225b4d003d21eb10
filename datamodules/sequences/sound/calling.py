"""What the augmentations share: their arguments and their random numbers."""

from numbers import Real
from random import Random
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError


def checked_chance(owner: object, p: Any) -> float:
    if not (isinstance(p, Real) and 0 <= float(p) <= 1):
        raise ConfigError(f"{type(owner).__name__}'s p is a chance from 0 to 1, but is {p!r}.")
    return float(p)


def new_generator() -> Random:
    """A generator seeded from torch's, which the sample stage seeds for each sample. NumPy's is far slower to seed."""
    return Random(int(torch.randint(2**62, ())))


def as_float_array(values: Any) -> np.ndarray:
    """float32 that can be written to. It may share the memory of `values`."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().float().numpy()
    return np.require(values, np.float32, ["C", "W"])
