"""What a processor knows of one feature, and how it reads the value that it is given for that."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from feedline.codecs import AUDIO
from feedline.codecs.audio import Sound, decode_audio
from feedline.datamodules.sequences.features import Feature, decode_frames, oriented, usable
from feedline.datamodules.sequences.recipe import LEAST_SAMPLE_RATE, MOST_SAMPLE_RATE
from feedline.datamodules.sequences.resampling import as_floats, as_mono, fitted, resampled_length, resampled_part
from feedline.datamodules.sequences.statistics import Statistics
from feedline.errors import DataError
from feedline.serving.samples import Given, as_array
from feedline.storage.failures import reading

_MOST_CHANNELS = 1024


@dataclass(frozen=True, kw_only=True)
class ServedFeature:
    """A `Feature` without its folder, and with what the data has shown of it. Its fields are plain values."""

    ext: str
    dim: int
    resolution: int
    rate: int
    """The sample rate. It is 0 unless the feature is sound whose rate is known."""
    time_last: bool = False
    mean: list[float] | None = None
    std: list[float] | None = None

    @property
    def feature(self) -> Feature:
        return Feature("", self.ext, self.dim, self.resolution)

    @property
    def statistics(self) -> Statistics | None:
        return None if self.mean is None else Statistics(np.array(self.mean), np.array(self.std))

    def read(self, given: Given, *, mono: bool) -> np.ndarray:
        """float32 [frames, dim], in memory of its own."""
        with reading(given.origin):
            values = self._sound(given, mono) if self.feature.is_audio else self._frames(given)
            return np.array(as_floats(usable(values)), order="C")

    def _frames(self, given: Given) -> np.ndarray:
        if isinstance(given.content, bytes | memoryview):
            return decode_frames(self.feature, self.time_last, given.content)
        return oriented(as_array(given.content, given.origin.capitalize()), self.dim, self.time_last)

    def _sound(self, given: Given, mono: bool) -> np.ndarray:
        if isinstance(given.content, bytes | memoryview):
            samples, rate = AUDIO.get(given.suffix, decode_audio)(given.content)
        else:
            samples, rate = _decoded_sound(given, self.rate)
        samples = as_mono(usable(samples)) if mono else usable(samples)
        if samples.shape[1] != self.dim:
            raise DataError(f"There are {samples.shape[1]} channel(s) in {given.origin}. Expected {self.dim}.")
        new_rate = self.rate or rate
        frames = int(resampled_length(len(samples), rate, new_rate))
        return fitted(resampled_part(samples.__getitem__, len(samples), rate, new_rate, slice(0, frames)), frames)


def _decoded_sound(given: Given, expected_rate: int) -> Sound:
    """The sound in `(samples, rate)`, or in a cell of Hugging Face's, with its "array" and "sampling_rate"."""
    pair = given.content
    if isinstance(pair, Mapping):
        pair = pair.get("array"), pair.get("sampling_rate")
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Real)):
        raise DataError(
            f"{given.origin.capitalize()} is a {type(given.content).__name__}, which tells no sample rate. Expected a "
            f"path, a file's bytes or (samples, rate), such as (samples, {expected_rate})."
        )
    rate = float(pair[1])
    if not (rate.is_integer() and LEAST_SAMPLE_RATE <= rate <= MOST_SAMPLE_RATE):
        raise DataError(
            f"The rate of {given.origin} is {pair[1]}. Expected whole Hz from {LEAST_SAMPLE_RATE} to "
            f"{MOST_SAMPLE_RATE:,}, such as training's {expected_rate}."
        )
    return Sound(_as_samples(as_array(pair[0], f"The samples of {given.origin}"), given.origin), int(rate))


def _as_samples(array: np.ndarray, origin: str) -> np.ndarray:
    """Time is the longer axis, as soundfile has it first, and torchaudio and librosa last."""
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MOST_CHANNELS):
        raise DataError(f"The shape of {origin} is {list(array.shape)}. Expected [T], [T, channels] or [channels, T].")
    if array.ndim == 1:
        array = array[:, None]
    elif 0 < array.shape[0] < array.shape[1]:
        array = array.T
    if array.dtype.kind == "f":
        return np.ascontiguousarray(array, np.float32)
    if array.dtype != np.int16:
        raise DataError(f"The samples of {origin} are {array.dtype}. Expected floats on -1 to 1, or int16.")
    return np.ascontiguousarray(array)
