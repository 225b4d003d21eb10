"""What a source implements to have its batches finished on a device."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.draws import Draws


class NotFlatError(Exception):
    """The samples cannot be kept as one array. The message is a clause that says why."""


class DeviceBuilder(ABC):
    """`BatchDataset.build` in two halves, with the same result bit for bit on any device.

    Until `load` is called, `prepare` sends each batch's compact values along. The engine pins and uploads those,
    chooses the stream, and compares the first batch with `build`'s, so a builder holds only tensor operations.

    Args:
        training: Whether its batches are augmented.
    """

    samples_at_once = 0
    """How many samples of consecutive batches are built as one and then cut apart, once the data is loaded."""

    def __init__(self, split: Any, device: torch.device, *, training: bool) -> None:
        self._split, self.dataset, self.device, self.training = split, split.dataset, device, training

    @cached_property
    def members(self) -> np.ndarray:
        """The stored positions of the split's samples, sorted."""
        return np.unique(self._split.all_stored_positions())

    @abstractmethod
    def resident_bytes(self) -> int:
        """What `load` would take. Either may raise `NotFlatError`."""

    @abstractmethod
    def working_bytes(self) -> int:
        """The most that `finish` allocates for one resident sample, its share of the batch included."""

    @abstractmethod
    def load(self, workers: int) -> None:
        """Copy the members to the device, in their compact types."""

    @abstractmethod
    def prepare(self, indices: np.ndarray, draws: Draws | None) -> dict[str, Any]:
        """The parts that `finish` needs. It runs on the host, on any thread."""

    @abstractmethod
    def finish(self, parts: dict[str, Any]) -> dict[str, Any]:
        """The batch from those parts on the device, in whole-batch operations that do not wait for it."""

    def constant(self, values: np.ndarray) -> Tensor:
        """A few values on the device, sent without waiting for it."""
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def rows_of(self, indices: np.ndarray) -> np.ndarray:
        """Where stored positions are among the members."""
        return self.members.searchsorted(indices)


def pick_pixels(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[B, C, h, w] from [B, C, H, W], with each image's rows [B, h] and columns [B, w].

    Not by indexing, for which CUDA would write out every index at the size of the result.
    """
    count, channels, _, width = images.shape
    bands = images.gather(2, rows[:, None, :, None].expand(count, channels, -1, width))
    return bands.gather(3, columns[:, None, None, :].expand(count, channels, rows.shape[1], -1))
