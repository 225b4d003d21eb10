"""How a key is stored, and how a batch holds it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One key's form. It holds plain values only, as checkpoints keep it for use without the data."""

    stored_name: str
    kind: Literal["picture", "depth", "numbers", "text"]
    shape: list[int]
    """The shape of one stored frame. [H, W, 3] for a picture."""
    dtype: str
    flipped: bool = False
    """Whether it is stored upside down, and served upright."""
    camera: str | None = None
    """For a depth map, the key of the pictures that it is aligned with."""
    joints: list[str] | None = None
    """The names of the stored numbers."""
    chosen: list[int] | None = None
    """Under `joints`, the stored place of each served number."""
    reference: str | None = None
    """Under `relative`, the key that is subtracted."""
    origins: list[int] | None = None
    """For each served number, its place among the served numbers of `reference`, or -1 if it stays absolute."""
    padded_to: int | None = None

    @property
    def chosen_shape(self) -> list[int]:
        """The shape of a frame's numbers before they are padded."""
        return self.shape if self.chosen is None else [len(self.chosen)]

    @property
    def served_joints(self) -> list[str] | None:
        if self.joints is None or self.chosen is None:
            return self.joints
        return [self.joints[place] for place in self.chosen]

    def choose(self, stored: np.ndarray) -> np.ndarray:
        return stored if self.chosen is None else stored.take(self.chosen, -1)

    def origin(self, reference: np.ndarray) -> np.ndarray:
        """float32 [B, D]: what `relative` subtracts, from the [B, ...] current values of `reference`."""
        places = np.array(self.origins)
        return np.where(places < 0, 0, reference.take(places, -1)).astype(np.float32)

    def padded(self, values: Any) -> Any:
        """A tensor or an array with zeros after its last number."""
        if self.padded_to is None:
            return values
        extra = self.padded_to - values.shape[-1]
        if isinstance(values, torch.Tensor):
            return torch.nn.functional.pad(values, (0, extra))
        padded = np.zeros((*values.shape[:-1], self.padded_to), values.dtype)
        padded[..., : values.shape[-1]] = values
        return padded


def beside(origin: Any, values: Any) -> Any:
    """A [B, D] origin in the shape that broadcasts over [B, ..., D] values."""
    return origin.reshape(len(origin), *[1] * (values.ndim - 2), -1)
