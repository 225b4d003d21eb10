"""The images' geometry for a stack of frames, which all get one cut, one window and one mirror."""

from dataclasses import dataclass

import numpy as np

from feedline.draws import Draws
from feedline.errors import UnsupportedError
from feedline.geometry import Geometry, Letterbox
from feedline.kernels.resampling import Cut, Size, resample


@dataclass(frozen=True)
class Framing:
    """Where the pixels of one stack's frames go. Mirroring is left to the kernel that finishes them."""

    cut: Cut
    interpolation: str
    size: Size
    top: int
    left: int
    mirrors: bool

    @classmethod
    def of(cls, geometry: Geometry, stored: Size, draws: Draws | None) -> "Framing":
        """`draws` are those of one sample, and give what they would give an image."""
        is_padded = isinstance(geometry, Letterbox)
        cut = geometry.cut(stored, geometry.uniforms(1, draws)[0], whole=is_padded or not geometry.output_size)
        (height, width), size = cut.window[2:], geometry.output_size or stored
        margin = 0 if draws is None else 2 * geometry.pad
        if not is_padded and (height + margin < size[0] or width + margin < size[1]):
            raise UnsupportedError(
                f"it is {height}x{width} pixels, and the crop of {size[0]}x{size[1]} is larger. Lower crop, or set "
                "resize"
            )
        top, left, mirrors = geometry.windows(np.array([[height, width]]), size, draws)[0].tolist()
        return cls(cut, geometry.interpolation, size, top, left, bool(mirrors))

    def place(self, frame: np.ndarray, target: np.ndarray, padding: np.ndarray) -> None:
        """Write a stored [H, W, C] frame's window into `target`, with the colour `padding` beyond its edges."""
        pixels = resample(frame.transpose(2, 0, 1), self.cut, self.interpolation).transpose(1, 2, 0)
        down, across = max(-self.top, 0), max(-self.left, 0)
        inside = target[down:, across:]
        pixels = pixels[max(self.top, 0) :, max(self.left, 0) :][: inside.shape[0], : inside.shape[1]]
        if pixels.shape != target.shape:
            target[:] = padding
        inside[: pixels.shape[0], : pixels.shape[1]] = pixels
