"""Log-mel features, as Kaldi and Whisper compute them.

Each sample is computed alone and on one thread, without BLAS, so nothing but its own values decides a bit.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feedline.datamodules.sequences.sound.kaldi_spectra import FourierTables, power_spectra
from feedline.datamodules.sequences.sound.mel_filters import Filters, kaldi_filters, slaney_filters
from feedline.errors import ConfigError
from feedline.util.arguments import one_of, positive_number, whole_number

WHISPER_RATE, WHISPER_SAMPLES, WHISPER_FRAMES = 16_000, 480_000, 3000
MOST_BINS = 1024
LOWEST_HZ = 20

_LEAST_RATE = 1000
_WHISPER_DECADES, _WHISPER_FLOOR = 8, np.float32(1e-10)
_KALDI_FLOOR = np.finfo(np.float32).eps
_FRAMES_AT_ONCE = 256  # so that their spectra stay in the processor's cache


@dataclass(frozen=True)
class LogMel:
    """A front end, which turns sound into frames of 25 ms, one every 10 ms.

    Args:
        bins: The mel filters, and so the values in a frame.
        style: "kaldi" is Kaldi's fbank without dither. "whisper" is what Whisper takes, at 16 kHz and padded to 30 s.
        normalize: Give each bin the mean 0 and the deviation 1, over each "utterance" or, with "global", over the
            training split. Only in Kaldi's style, as are the rest.
        snip_edges: Take only the frames that lie within the sound. False mirrors it at both ends, as lhotse does.
        top_hz: Where the last filter ends. By default half the sample rate. lhotse has 7600 at 16 kHz.
        scale: Multiplies the samples, which are on -1 to 1. Kaldi's own programs and WeNet have 32768.
    """

    bins: int = 80
    style: Literal["kaldi", "whisper"] = "kaldi"
    normalize: Literal["utterance", "global"] | None = None
    snip_edges: bool = True
    top_hz: float | None = None
    scale: float = 1.0

    def __post_init__(self) -> None:
        if whole_number("LogMel's bins", self.bins, minimum=1) > MOST_BINS:
            raise ConfigError(f"LogMel's bins is {self.bins}, above the limit of {MOST_BINS:,}.")
        one_of("LogMel's style", self.style, ("kaldi", "whisper"))
        one_of("LogMel's normalize", self.normalize, (None, "utterance", "global"))
        one_of("LogMel's snip_edges", self.snip_edges, (True, False))
        if positive_number("LogMel's scale", self.scale) > 2**31:
            raise ConfigError(f"LogMel's scale is {self.scale}, above the limit of {2**31:,}.")
        if self.top_hz is not None and positive_number("LogMel's top_hz", self.top_hz) <= LOWEST_HZ:
            raise ConfigError(f"LogMel's top_hz must be above {LOWEST_HZ}, but is {self.top_hz}.")
        if self.is_whisper and (self.normalize or self.top_hz or self.scale != 1 or not self.snip_edges):
            raise ConfigError("Whisper's features are fixed, so with style='whisper', LogMel takes only bins.")

    @property
    def is_whisper(self) -> bool:
        return self.style == "whisper"

    def check_rate(self, rate: int) -> None:
        if self.is_whisper and rate != WHISPER_RATE:
            raise ConfigError(
                f"Whisper's features are of sound at {WHISPER_RATE} Hz, not {rate}. Leave sample_rate out."
            )
        if rate < _LEAST_RATE:
            raise ConfigError(f"LogMel needs sound at {_LEAST_RATE} Hz or more, not {rate}. Set sample_rate.")
        if self.top_hz and self.top_hz > rate / 2:
            raise ConfigError(f"LogMel's top_hz is {self.top_hz}, but sound at {rate} Hz ends at {rate / 2:g}.")

    def features(self, samples: np.ndarray, rate: int) -> "Features":
        """The features of float32 [T] sound, before `normalize`."""
        if self.is_whisper:
            return _whisper_features(samples, self.bins)
        return Features(_kaldi_features(samples, rate, self), None)


class Features(NamedTuple):
    """The frames of a sound, and any in which it fades into Whisper's padding."""

    frames: np.ndarray
    """The features: float32 [T, bins]."""
    fading: np.ndarray | None
    """The frames that follow, where padding is silence. The last of them repeats from there on."""


def framing(rate: int) -> tuple[int, int]:
    """The samples in a frame, and those from one frame to the next."""
    return rate * 25 // 1000, rate // 100


@cache
def _kaldi_tables(frontend: LogMel, rate: int) -> tuple[np.ndarray, FourierTables, Filters]:
    width, _ = framing(rate)
    fft_size = 1 << (width - 1).bit_length()
    window = frontend.scale * np.hanning(width) ** 0.85
    filters = kaldi_filters(frontend.bins, rate, fft_size, LOWEST_HZ, frontend.top_hz or rate / 2)
    return window.astype(np.float32), FourierTables.of(fft_size), filters


def _kaldi_features(samples: np.ndarray, rate: int, frontend: LogMel) -> np.ndarray:
    """Sound that is too short for one frame gets one, where Kaldi gives none."""
    width, hop = framing(rate)
    window, transform, filters = _kaldi_tables(frontend, rate)
    if frontend.snip_edges:
        count = 1 + max(len(samples) - width, 0) // hop
        if len(samples) < width:
            samples = np.pad(samples, (0, width - len(samples)))
    else:
        count = max((len(samples) + hop // 2) // hop, 1)
        samples = np.pad(samples, (width // 2 - hop // 2, width), "symmetric")
    samples = np.require(samples, np.float32, ["C", "W"])  # so that the kernels are compiled once
    energies = np.empty((count, frontend.bins), np.float32)
    for first in range(0, count, _FRAMES_AT_ONCE):
        part = energies[first : first + _FRAMES_AT_ONCE]
        filters.apply(power_spectra(samples[first * hop :], len(part), hop, window, transform), _KALDI_FLOOR, part)
    return np.log(energies, out=energies)


@cache
def _whisper_tables(bins: int) -> tuple[np.ndarray, Filters]:
    width, _ = framing(WHISPER_RATE)
    return np.hanning(width + 1)[:-1].astype(np.float32), slaney_filters(bins, WHISPER_RATE, width)


def _whisper_features(samples: np.ndarray, bins: int) -> Features:
    """Whisper's features. Of the silence up to 30 s, only the frames that reach the sound are computed."""
    width, hop = framing(WHISPER_RATE)
    window, filters = _whisper_tables(bins)
    silence = min(max(WHISPER_SAMPLES - len(samples), 0), 2 * width)
    padded = np.pad(np.pad(samples, (0, silence)), width // 2, "reflect")
    frames = sliding_window_view(padded, width)[::hop][:-1]
    energies = np.full((len(frames) + 1, bins), _WHISPER_FLOOR)
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        spectra = np.fft.rfft(frames[first : first + _FRAMES_AT_ONCE] * window)
        powers = np.ascontiguousarray((spectra.real**2 + spectra.imag**2).T)
        filters.apply(powers, _WHISPER_FLOOR, energies[first:])
    decades = np.log10(energies, out=energies)
    scaled = (np.maximum(decades, decades.max() - _WHISPER_DECADES) + 4) / 4
    real = min(-(-len(samples) // hop), len(frames))
    return Features(scaled[:real], scaled[real:])
