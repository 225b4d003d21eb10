"""What a dataset tells a batcher of its samples' lengths."""

from typing import Protocol

import numpy as np


class LengthVariation(Protocol):
    """A dataclass of the settings by which training changes the lengths of samples."""

    def longest(self, lengths: np.ndarray) -> np.ndarray: ...
