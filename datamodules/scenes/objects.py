"""What the ten numbers of an object mean, and the two kinds of file that hold objects."""

from typing import Any, NamedTuple

import numpy as np

WIDTH = 10
SHAPE, SIZE, COLOUR, POSITION, ORIENTATION = slice(0, 3), 3, slice(4, 7), slice(7, 9), 9
WORLD = 20.0
"""The side of the square in which fresh objects are placed."""


class Scenes(NamedTuple):
    """Labelled examples of one or two scenes, as the five arrays of SpatialSim's `PartsDataset`."""

    targets: Any
    """The targets: [rows, features]."""
    t_batch: Any
    """Each row's example, from 0 and never decreasing: [rows]."""
    refs: Any = None
    r_batch: Any = None
    labels: Any = None
    """One for each example, or for each row of `targets` or of `refs`."""
    examples: int | None = None
    """The number of examples. It is needed only where the last ones hold no object at all."""


class Configurations(NamedTuple):
    """Scenes in which an equal id means the same arrangement."""

    objects: np.ndarray
    """The objects: [rows, 10], with colours on 0-255."""
    counts: np.ndarray
    """Each scene's number of objects: [scenes]."""
    ids: np.ndarray
    """Each scene's id: [scenes]."""
