"""Things to look at: what `DataModule.preview` and a model's `visualize` return.

Each takes tensors on any device, or arrays. Colours are uint8 on 0-255, or any other type on 0-1, where
values outside that range are clipped.
"""

import csv
import io
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import soundfile
import torch

from feedline.errors import ConfigError


class Media(ABC):
    """Something to look at, which a logger shows or a file holds."""

    suffix: ClassVar[str]
    caption: str = ""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write a file of the kind that `suffix` names."""


class Image(Media):
    """A picture. `pixels` is [C, H, W] with 1, 3 or 4 channels in RGB order, or [H, W]."""

    suffix = ".png"

    def __init__(self, pixels: Any, caption: str = "") -> None:
        self.pixels = _pictures(_array(pixels)[None], "An Image takes [C, H, W] or [H, W]")[0]
        self.caption = as_text(caption)

    def save(self, path: Path) -> None:
        to_pillow(self.pixels).save(path, "PNG")


class Video(Media):
    """A moving picture. `frames` is [T, C, H, W] or [T, H, W]."""

    suffix = ".gif"

    def __init__(self, frames: Any, fps: float = 4, caption: str = "") -> None:
        self.frames = _pictures(_array(frames), "A Video takes frames of [C, H, W] or [H, W]")
        if not fps > 0:
            raise ConfigError(f"A Video's fps must be above 0, but is {fps}.")
        self.fps, self.caption = fps, as_text(caption)

    def save(self, path: Path) -> None:
        first, *others = map(to_pillow, self.frames)
        first.save(path, "GIF", save_all=True, append_images=others, duration=1000 / self.fps, loop=0)


class Audio(Media):
    """A sound. `samples` is [T] or [T, channels]: floats on -1 to 1, or int16."""

    suffix = ".wav"

    def __init__(self, samples: Any, sample_rate: int, caption: str = "") -> None:
        values = _array(samples)
        values = values[:, None] if values.ndim == 1 else values
        if values.ndim != 2 or not 0 < values.shape[1] <= 8 or sample_rate < 1:
            raise ConfigError(
                f"Audio takes [T] or [T, channels] with up to 8 channels and a positive rate, but was given "
                f"{values.shape} at {sample_rate}."
            )
        if values.dtype.kind != "f" and values.dtype != np.int16:
            raise ConfigError(f"Audio takes floats on -1 to 1 or int16, but was given {values.dtype}.")
        if values.dtype != np.int16:
            values = (np.nan_to_num(values).clip(-1, 1) * 32768.0).round().clip(max=32767)
        self.samples, self.sample_rate, self.caption = values.astype("<i2"), int(sample_rate), as_text(caption)

    def save(self, path: Path) -> None:
        file = io.BytesIO()
        soundfile.write(file, self.samples, self.sample_rate, "PCM_16", format="WAV")
        Path(path).write_bytes(file.getvalue())  # soundfile takes no path that is not UTF-8


class PointCloud(Media):
    """Points in space, of which those that are not finite are dropped.

    `points` is [N, 3] or [N, 2]. `colors` is RGB, [N, 3] or one for all.
    """

    suffix = ".ply"

    def __init__(self, points: Any, colors: Any = (0.6, 0.6, 0.6), caption: str = "") -> None:
        places, colours = _array(points).astype(np.float32), _bytes(_array(colors))
        if places.ndim != 2 or places.shape[1] not in (2, 3) or colours.shape not in ((3,), (len(places), 3)):
            raise ConfigError(
                f"A PointCloud takes [N, 3] or [N, 2] points with [N, 3] or [3] colours, but was given "
                f"{places.shape} and {colours.shape}."
            )
        finite = np.isfinite(places).all(axis=1)
        self.points = np.pad(places, ((0, 0), (0, 3 - places.shape[1])))[finite]
        self.colors = np.broadcast_to(colours, (len(places), 3))[finite]
        self.caption = as_text(caption)

    def save(self, path: Path) -> None:
        properties = [f"float {axis}" for axis in "xyz"] + [f"uchar {name}" for name in ("red", "green", "blue")]
        header = ["ply", "format ascii 1.0", f"element vertex {len(self.points)}"]
        header += [f"property {each}" for each in properties] + ["end_header"]
        np.savetxt(path, np.hstack([self.points, self.colors]), "%.9g", header="\n".join(header), comments="")


class Table(Media):
    """A table whose cells are numbers or text."""

    suffix = ".csv"

    def __init__(self, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
        self.columns = [as_text(column) for column in columns]
        self.rows = [[_cell(value) for value in ([row] if isinstance(row, str) else row)] for row in rows]
        for row in self.rows:
            if len(row) != len(self.columns):
                raise ConfigError(f"A Table with the columns {self.columns} was given the row {row}.")

    def save(self, path: Path) -> None:
        with path.open("w", newline="", encoding="utf-8-sig") as file:  # Excel needs the BOM to read UTF-8
            rows = [self.columns, *self.rows]
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(never_a_formula, row) for row in rows)


def as_text(value: Any) -> str:
    """Text that can be written as UTF-8, which the name of a file need not be."""
    return str(value).encode(errors="backslashreplace").decode()


def to_pillow(pixels: np.ndarray) -> PIL.Image.Image:
    """A Pillow image of uint8 [C, H, W]."""
    return PIL.Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def _array(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = torch.stack(list(values))
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.array(values)


def _bytes(colours: np.ndarray) -> np.ndarray:
    if colours.dtype == np.uint8:
        return colours
    if colours.dtype.kind in "iu" and colours.size and colours.max() > 1:
        raise ConfigError(f"Colours of type {colours.dtype} reach {colours.max()}. Give uint8, or floats on 0-1.")
    if colours.size and np.median(colours) > 2:
        warnings.warn("Colours given as floats are on 0-1, and most of these are above 2. Divide by 255.", stacklevel=4)
    return (np.nan_to_num(colours).clip(0, 1) * 255.0).round().astype(np.uint8)


def _pictures(pictures: np.ndarray, expected: str) -> np.ndarray:
    pictures = pictures[:, None] if pictures.ndim == 3 else pictures
    if pictures.ndim != 4 or pictures.shape[1] not in (1, 3, 4) or not pictures.size:
        raise ConfigError(f"{expected} with 1, 3 or 4 channels, but was given {pictures.shape[1:]}.")
    return _bytes(pictures)


def _cell(value: Any) -> Any:
    value = value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
    return value if value is None or isinstance(value, int | float) else as_text(value)


def never_a_formula(cell: Any) -> Any:
    """A CSV cell that no spreadsheet runs.

    Text that has apostrophes there already gets one more, so that it can be taken off again.
    """
    is_formula = isinstance(cell, str) and cell.lstrip("'").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
