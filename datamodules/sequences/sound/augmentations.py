"""Reverberation and noise."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from random import Random
from typing import Any

import numpy as np
import torch

from feedline.datamodules.sequences.sound.calling import as_float_array, checked_chance, new_generator
from feedline.datamodules.sequences.sound.sounds import Sounds
from feedline.datamodules.sequences.tracks import Reading
from feedline.errors import ConfigError
from feedline.logins import without_keys
from feedline.storage.cache.policy import Packing
from feedline.storage.network.urls import current_access

Source = list[str] | str | os.PathLike

_MOST_DECIBELS = 200
_INVERTED_FROM = 1.5
_MOST_RINGING = 40
"""How long a direct path swings both ways, in samples."""
_MOST_NOISES = 16
"""The limit on the noises in one sample. They are repeated where even so many are too short."""


class SoundAugmentation(ABC):
    """Changes a waveform with sounds that it draws from a source."""

    def __init__(self, source: Source, p: float) -> None:
        listed = source if isinstance(source, list | tuple) else [source]
        if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
            raise ConfigError(f"{type(self).__name__} takes a path, a URL or a list of them, not {source!r}.")
        self._source = source
        self.p = checked_chance(self, p)
        self._sounds: dict[int, Sounds] = {}

    def __call__(self, samples: Any, sample_rate: int) -> torch.Tensor:
        """Changes sound of [T] or [T, channels].

        It draws from torch's generator, so a function of your own may call it.
        """
        values = as_float_array(samples)
        random = new_generator()
        if sample_rate not in self._sounds:
            cache_dir = current_access().cache_dir
            self.open(sample_rate, Reading(cache_dir=cache_dir), Packing(False, cache_dir))
        if random.random() < self.p and len(values):
            by_channel = values.reshape(len(values), -1)
            values = self._changed(by_channel, self._sounds[sample_rate], random).reshape(values.shape)
        return torch.from_numpy(values)

    def open(self, sample_rate: int, options: Reading, packing: Packing) -> None:
        options = replace(options, sample_rate=sample_rate, mono=False)
        self._sounds[sample_rate] = Sounds(type(self).__name__, self._source, options, packing)

    def __repr__(self) -> str:
        listed = self._source if isinstance(self._source, list | tuple) else [self._source]
        settings = "".join(f", {name}={value}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({[without_keys(os.fsdecode(each)) for each in listed]}{settings})"

    @abstractmethod
    def _changed(self, samples: np.ndarray, sounds: Sounds, random: Random) -> np.ndarray: ...


class Reverb(SoundAugmentation):
    """Convolves with an impulse response. The sound keeps its length, its power and the time of its direct path.

    Args:
        source: The responses: anything that `SequenceDataModule` reads, at any rate.
        p: The chance that a sample gets one.
    """

    def __init__(self, source: Source, p: float = 0.5) -> None:
        super().__init__(source, p)

    def _changed(self, samples: np.ndarray, sounds: Sounds, random: Random) -> np.ndarray:
        response = sounds.read(random.randrange(len(sounds)))
        peak = _direct_path(response)
        changed = samples.copy()
        for channel in changed.T:
            heard = _convolved(channel, response[: peak + len(channel)])[peak : peak + len(channel)]
            power = _power(heard)
            if power:
                channel[:] = heard * math.sqrt(_power(channel) / power)
        return changed


class AddNoise(SoundAugmentation):
    """Adds a random part of a random noise. One that is too short is followed by others.

    Args:
        source: The noises: anything that `SequenceDataModule` reads, at any rate.
        snr: The (low, high) range in dB, from which each sample draws the ratio of its power to the noise's.
        p: The chance that a sample gets noise.
    """

    def __init__(self, source: Source, snr: Sequence[float] | float = (10, 20), p: float = 0.5) -> None:
        super().__init__(source, p)
        pair: Any = (snr, snr) if isinstance(snr, Real) else snr
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(each, Real) for each in pair)
        if not is_pair or not -_MOST_DECIBELS <= pair[0] <= pair[1] <= _MOST_DECIBELS:
            raise ConfigError(f"AddNoise's snr must be (low, high) in dB, within ±{_MOST_DECIBELS}, but is {snr!r}.")
        self.snr = float(pair[0]), float(pair[1])

    def _changed(self, samples: np.ndarray, sounds: Sounds, random: Random) -> np.ndarray:
        decibels = random.uniform(*self.snr)
        pieces: list[np.ndarray] = []
        missing = len(samples)
        while missing and len(pieces) < _MOST_NOISES:
            number = random.randrange(len(sounds))
            count = min(sounds.length(number), missing)
            pieces.append(sounds.read(number, random.randrange(sounds.length(number) - count + 1), count))
            missing -= count
        noise = np.concatenate(pieces)
        if missing:
            noise = np.resize(noise, len(samples))
        power = _power(noise)
        if not power:
            return samples
        noise *= math.sqrt(_power(samples) / power * 10 ** (-decibels / 10))
        return samples + noise[:, None]


def _direct_path(response: np.ndarray) -> int:
    """The time of the highest sample, as in Kaldi and lhotse, unless that is a reflection in an inverted response."""
    highest, lowest = int(response.argmax()), int(response.argmin())
    is_inverted = -response[lowest] > _INVERTED_FROM * response[highest]
    if is_inverted and highest - lowest > _MOST_RINGING:
        return lowest
    return highest


def _power(samples: np.ndarray) -> float:
    """The mean square. It avoids `dot`, whose last bits depend on the number of threads."""
    return float(np.square(samples).mean())


def _convolved(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The convolution, by overlapping blocks whose transforms NumPy runs side by side. Zeros follow it."""
    size = max(1 << (3 * len(response)).bit_length(), 1024)
    step = size - len(response)
    count = -(-len(samples) // step)
    blocks = np.zeros((count, size), np.float32)
    blocks[:, :step] = np.pad(samples, (0, count * step - len(samples))).reshape(count, step)
    # NumPy keeps to float32 only where it scales. The caller sets the power anyway.
    spectra = np.fft.rfft(blocks, norm="ortho") * np.fft.rfft(response, size, norm="ortho")
    convolved = np.fft.irfft(spectra, size, norm="ortho")
    joined = np.zeros((count + 1, step), np.float32)
    joined[:-1] = convolved[:, :step]
    joined[1:, : len(response)] += convolved[:, step:]
    return joined.ravel()
