"""One stream of an utterance, and how its files are read."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from feedline.codecs import AUDIO, FRAMES
from feedline.codecs.guard import Encoded
from feedline.codecs.npy import MOST_HEADER_BYTES, decode_header
from feedline.errors import ConfigError, DataError, DecodeError
from feedline.storage.entries import MOST_FILE_BYTES, Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.util.arguments import whole_number

_NOT_RAW_FLOATS = (".txt", ".csv", ".json", ".lab", ".npz", ".pt", ".pkl", ".mat", ".h5", ".htk", ".ark")
_HEADERS = (b"\x93NUMPY", b"RIFF", b"fLaC")
_PROBED_VALUES = 256
_EXPONENT_BITS = 0x7F800000


@dataclass
class Feature:
    """The files `folder/<name><ext>`.

    Args:
        folder: Where the files are.
        ext: With its dot. Audio, `.npy`, or anything else for headerless little-endian float32.
        dim: Values in a frame, or audio channels.
        resolution: The hop length, in time steps: 80 for 5 ms frames beside 16 kHz audio.
        normalize: Subtract the training split's mean and divide by its deviation.
    """

    folder: str | os.PathLike
    ext: str
    dim: int = 1
    resolution: int = 1
    normalize: bool = False

    def __post_init__(self) -> None:
        self.dim = whole_number("A Feature's dim", self.dim, minimum=1)
        self.resolution = whole_number("A Feature's resolution", self.resolution, minimum=1)
        if "." not in self.ext:
            raise ConfigError(f"A Feature's ext includes its dot: write '.{self.ext}'.")
        if self.ext.lower().endswith(_NOT_RAW_FLOATS) and self.is_raw:
            raise ConfigError(f"{self.ext} files are not read. Save them as .npy or as headerless float32.")

    @property
    def is_audio(self) -> bool:
        return _suffix(self) in AUDIO

    @property
    def is_raw(self) -> bool:
        """Whether no codec knows the extension."""
        return not self.is_audio and _suffix(self) not in FRAMES


def decode_frames(feature: Feature, time_last: bool, content: Encoded) -> np.ndarray:
    """float32 [frames, dim], of a feature that is not audio."""
    codec = FRAMES.get(_suffix(feature))
    return usable(oriented(codec(content), feature.dim, time_last) if codec else _raw_floats(content, feature.dim))


def count_frames(feature: Feature, time_last: bool, stream: BinaryIO) -> int:
    """The number of frames that `decode_frames` would give, from the file's start and size where they tell."""
    start, size = stream.read(MOST_HEADER_BYTES if _suffix(feature) == ".npy" else 8), stream.seek(0, os.SEEK_END)
    if _suffix(feature) == ".npy":
        shape, _, dtype, offset = decode_header(start)
        is_whole = dtype.kind in "biuf" and offset + math.prod(shape) * dtype.itemsize <= size
        if is_whole and len(shape) == 2 and feature.dim in shape:
            return shape[0] if shape[1] == feature.dim else shape[1]
    if feature.is_raw and not (size % (4 * feature.dim) or start.startswith(_HEADERS)):
        return size // (4 * feature.dim)
    stream.seek(0)
    return len(decode_frames(feature, time_last, stream.read(MOST_FILE_BYTES)))


def usable(frames: np.ndarray) -> np.ndarray:
    if not len(frames):
        raise DecodeError("it is empty")
    if frames.dtype != np.int16 and not np.isfinite(frames).all():
        raise DecodeError("it holds NaN or infinite values")
    return frames


def is_time_last(feature: Feature, files: Sequence[Entry]) -> bool:
    """Whether most of a few `.npy` files are [dim, frames], which a square one cannot show itself."""
    if _suffix(feature) != ".npy":
        return False
    dim_first = dim_last = 0
    for file in files[:: max(len(files) // 32, 1)]:
        shape = result_or_damage(_stored_shape, file)  # damage is reported when the file's turn comes
        if not isinstance(shape, DataError) and len(shape) == 2:
            dim_first += shape[0] == feature.dim
            dim_last += shape[1] == feature.dim
    return dim_first > dim_last


def _stored_shape(file: Entry) -> tuple[int, ...]:
    with reading(file):
        return decode_header(file.start(MOST_HEADER_BYTES)).shape


def _suffix(feature: Feature) -> str:
    """The last suffix of a feature's `ext`, which may have several, as ".mel.npy" does."""
    return "." + feature.ext.lower().rpartition(".")[2]


def _raw_floats(content: Encoded, dim: int) -> np.ndarray:
    if bytes(content[:8]).startswith(_HEADERS):
        raise DecodeError("it has a header, so it is not raw float32. Give it its usual extension")
    if len(content) % (4 * dim):
        raise DecodeError(f"its {len(content):,} bytes are no whole number of frames of dim={dim} floats")
    values = np.frombuffer(content, "<f4")
    if _are_denormal(values[:_PROBED_VALUES]) and _are_denormal(values) and values.any():
        raise DecodeError(
            "as float32, all its values are below 1e-38, so it holds whole numbers. Save them as .npy, or give a file "
            "of tokens to TextDataModule"
        )
    return values.reshape(-1, dim)


def _are_denormal(values: np.ndarray) -> bool:
    """Or zero. The exponent's bits tell, even where the processor takes such numbers for zero."""
    return not (values.view("<u4") & _EXPONENT_BITS).any()


def oriented(array: np.ndarray, dim: int, time_last: bool) -> np.ndarray:
    """float32 [frames, dim]. `time_last` decides for a square array."""
    if array.ndim == 1 and dim in (1, len(array)):
        array = array.reshape(-1, dim)
    if array.ndim != 2 or dim not in array.shape or array.dtype.kind not in "biuf":
        raise DecodeError(f"it holds {array.dtype} {array.shape}, where [frames, {dim}] was expected")
    transposed = array.shape[1] != dim or (time_last and len(array) == dim)
    with np.errstate(over="ignore"):  # what overflows is refused as infinite
        return np.array(array.T if transposed else array, np.float32, order="C")
