"""One episode in memory, whatever file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.errors import DecodeError

POSE_WIDTH = 8
COLOUR_OF_BYTE = np.arange(256, dtype=np.float32) / np.float32(127.5) - 1
"""The float that each byte stands for. Bit for bit what the episode writers store."""


@dataclass(frozen=True, kw_only=True)
class Episode:
    """T steps seen by N cameras. A pose is x, y, z in metres, a quaternion x, y, z, w, and 1 for open."""

    rgb: np.ndarray
    """The pictures, [T, N, 3, H, W]: uint8, or floats on -1 to 1."""
    points: np.ndarray
    """Each pixel's place in the world: [T, N, 3, H, W]."""
    gripper: np.ndarray
    """The pose at each step: [T, 8]."""
    action: np.ndarray
    """The pose at the next step: [T, 8]."""
    cameras: Sequence[str] = ()
    """The cameras' names. Empty if the file does not have them."""
    gripper_pixels: np.ndarray | None = None
    """The gripper's column and row, which may lie outside the image: [T, N, 2]. Files hold it with `cameras`."""
    trajectories: Sequence[np.ndarray] = ()
    """Every pose up to the next step, as [n, 8] for each step. It may be empty."""
    frame_ids: np.ndarray | None = None
    """The steps' frame numbers, [T], in an episode that was read."""

    def __post_init__(self) -> None:
        shape = np.shape(self.rgb)
        if len(shape) != 5 or shape[2] != 3 or not all(shape):
            raise DecodeError(f"the colours have the shape {shape}, and not (steps, cameras, 3, height, width)")
        steps, cameras = shape[:2]
        expected = {"points": shape, "gripper": (steps, POSE_WIDTH), "action": (steps, POSE_WIDTH)}
        if len(set(self.cameras)) < len(self.cameras):
            raise DecodeError(f"a camera is named twice in {self.cameras}")
        if len(self.cameras) or self.gripper_pixels is not None:
            expected |= {"cameras": (cameras,), "gripper_pixels": (steps, cameras, 2)}
        for name, wanted in expected.items():
            found = np.shape(getattr(self, name))
            if found != wanted:
                raise DecodeError(f"'{name}' has the shape {found}, but the colours {shape} ask for {wanted}")
        shapes = [np.shape(poses) for poses in self.trajectories]
        if len(shapes) not in (0, steps) or any(each[1:] != (POSE_WIDTH,) for each in shapes):
            raise DecodeError(f"the trajectories are not {steps} arrays of the shape (n, {POSE_WIDTH})")
        if not all(np.isfinite(poses).all() for poses in (self.gripper, self.action, *self.trajectories)):
            raise DecodeError("a pose holds a NaN or an infinity")


def as_floats(rgb: np.ndarray) -> np.ndarray:
    return COLOUR_OF_BYTE[rgb] if rgb.dtype == np.uint8 else rgb.astype(np.float32, copy=False)


def as_bytes_if_lossless(rgb: np.ndarray) -> np.ndarray:
    """Colours of float32 on -1 to 1, as bytes where that loses nothing."""
    if not -1.001 <= rgb.min() <= rgb.max() <= 1.001:
        raise DecodeError(f"the colours run from {rgb.min():g} to {rgb.max():g}, and should lie on -1 to 1")
    candidate = (rgb * 127.5 + 128).astype(np.uint8)
    if np.array_equal(COLOUR_OF_BYTE[candidate], rgb):
        return candidate
    if rgb.min() >= 0 and np.ptp(rgb) > 0 and np.allclose(rgb * 255, np.rint(rgb * 255), rtol=0, atol=1e-3):
        raise DecodeError("the colours look like 0 to 1, and should lie on -1 to 1")
    return rgb
