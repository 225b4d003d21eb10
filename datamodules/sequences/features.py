"""One stream of an utterance, and how its files are read."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from feedline.codecs.guard import MOST_FILE_BYTES, reading
from feedline.errors import ConfigError, DataError
from feedline.util.arguments import whole_number

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".sph")
_NOT_RAW_FLOATS = (".txt", ".csv", ".json", ".lab", ".npz", ".pt", ".pkl", ".mat", ".h5", ".htk", ".ark", ".m4a")
_WHOLE_IN_INT16 = ("PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW")
_CUT_DATA_CHUNK = re.compile(r"(?m)^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)")
_STREAMED_SIZE = 0x7FFF0000  # writers that cannot seek declare this or more


@dataclass
class Feature:
    """The files `folder/<name><ext>`.

    Args:
        folder: Where the files are.
        ext: With its dot. Audio, `.npy`, or anything else for headerless little-endian float32.
        dim: Values in a frame, or audio channels.
        resolution: The finest steps in one frame: 80 for 5 ms frames beside 16 kHz audio.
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
        if self.ext.lower().endswith(_NOT_RAW_FLOATS):
            raise ConfigError(f"{self.ext} files are not read. Save them as .npy or as headerless float32.")

    @property
    def is_audio(self) -> bool:
        return self.ext.lower().endswith(AUDIO_SUFFIXES)


def read_frames(feature: Feature, path: Path, time_last: bool = False) -> tuple[np.ndarray, int]:
    """[frames, dim] as int16 or float32, and the sample rate, or 0 where there is none."""
    with reading(path):
        rate = 0
        if feature.is_audio:
            frames, rate = read_audio(path)
            if frames.shape[1] != feature.dim:
                raise ValueError(f"it has {frames.shape[1]} channel(s), where dim={feature.dim} was expected")
        elif feature.ext.lower().endswith(".npy"):
            frames = _oriented(np.lib.format.open_memmap(path, mode="r"), feature.dim, time_last)
        else:
            content = path.read_bytes()
            if content.startswith((b"\x93NUMPY", b"RIFF", b"fLaC")):
                raise ValueError("it has a header, so it is not raw float32. Give it its usual extension")
            if len(content) % (4 * feature.dim):
                raise ValueError(
                    f"its {len(content):,} bytes are no whole number of frames of dim={feature.dim} floats"
                )
            frames = np.frombuffer(content, "<f4").reshape(-1, feature.dim)
        if not len(frames):
            raise ValueError("it is empty")
        if frames.dtype != np.int16 and not np.isfinite(frames).all():
            raise ValueError("it holds NaN or infinite values")
        return frames, rate


def is_time_last(feature: Feature, files: Sequence[Path]) -> bool:
    """Whether most of a few `.npy` files are [dim, frames], which a square one cannot show itself."""
    votes = 0
    for file in files[:: max(len(files) // 32, 1)] if feature.ext.lower().endswith(".npy") else []:
        with suppress(DataError), reading(file):  # reported when the file's turn comes
            shape = np.lib.format.open_memmap(file, mode="r").shape
            votes += len(shape) == 2 and (shape[0] == feature.dim) - (shape[1] == feature.dim)
    return votes > 0


def read_audio(path: Path) -> tuple[np.ndarray, int]:
    try:
        with soundfile.SoundFile(path) as file:
            if file.frames * file.channels * 4 > MOST_FILE_BYTES:
                raise ValueError(f"it decodes to more than the limit of {MOST_FILE_BYTES:,} bytes")
            samples = file.read(dtype="int16" if file.subtype in _WHOLE_IN_INT16 else "float32", always_2d=True)
            # libsndfile reads a cut WAV as a shorter one, and says so only in its log.
            chunk = _CUT_DATA_CHUNK.search(file.extra_info)
            lossless_and_short = len(samples) < file.frames and file.format == "FLAC"
            if lossless_and_short or (chunk and int(chunk[2]) < int(chunk[1]) < _STREAMED_SIZE):
                raise ValueError("it is truncated")
            return samples, file.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it is truncated, damaged or not audio ({error.error_string})") from error


def _oriented(array: np.ndarray, dim: int, time_last: bool) -> np.ndarray:
    if array.ndim == 1 and dim in (1, len(array)):
        array = array.reshape(-1, dim)
    if array.ndim != 2 or dim not in array.shape or array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype} {array.shape}, where [frames, {dim}] was expected")
    return np.array(
        array.T if array.shape[1] != dim or (time_last and len(array) == dim) else array, np.float32, order="C"
    )
