"""How the sample stage hands sound and frames to transforms."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.sequences.sound.augmentations import SoundAugmentation
from feedline.datamodules.sequences.sound.calling import as_float_array
from feedline.datamodules.sequences.sound.spec_augment import SpecAugment
from feedline.errors import ConfigError
from feedline.samples.stage import Form, Sample, SampleStep, Stage, WrongResult
from feedline.samples.whole import WholeSample

SIDES = ("input", "output")
RATE = "sample_rate"

_TRIALS = 8
_LEAST_PATTERN = 512
_LEAST_LIKENESS = 0.3
_MOST_DELAY_SECONDS = 0.001  # as an ordinary filter has


@dataclass(frozen=True, kw_only=True)
class Signals(Form):
    """A sample's "input" and any "output" are float32 [T, D] arrays."""

    rate: int
    """The sample rate of the sound, also where the input has become its features. 0 if there is none."""
    is_waveform: bool
    has_targets: bool
    may_grow: bool

    def steps_of(self, argument: str, transform: Any) -> list[SampleStep]:
        function = transform
        if isinstance(transform, SpecAugment):
            function = partial(transform, may_warp=not self.has_targets)
        elif _takes_rate(transform):
            function = partial(transform, sample_rate=self.rate)
        return [SampleStep(partial(self._on_input, function), transform, sees_targets=False)]

    def started(self, sample: Sample) -> Sample:
        return sample | {key: as_float_array(sample[key]) for key in SIDES if key in sample}

    def as_whole(self, sample: Sample) -> Sample:
        return sample | {key: torch.from_numpy(sample[key]) for key in SIDES if key in sample} | {RATE: self.rate}

    def from_whole(self, sample: Sample) -> Sample:
        sample.pop(RATE, None)
        return sample | {key: _as_frames(sample[key]) for key in SIDES if key in sample}

    def finished(self, sample: Sample, original: Sample) -> Sample:
        for key in SIDES:
            if key not in sample:
                continue
            values = sample[key]
            dim = original[key].shape[1] if key in original else values.shape[1]
            if values.shape[1] != dim or not len(values):
                raise WrongResult(f"an {key} of the shape {list(values.shape)}. Return [T, {dim}], with time first")
            if not np.isfinite(values).all():
                raise WrongResult(f"an {key} with NaN or infinite values. Check what it makes of silence")
        if len(sample["input"]) > len(original["input"]) and not self.may_grow:
            raise WrongResult(
                "a longer input, which a batch's budget cannot allow for. Keep the length, use speeds, or set "
                "batch_size in place of the budget"
            )
        return sample

    def refuse_misuse(self, stage: Stage, sample: Sample) -> None:
        if not self.has_targets:
            return
        frames, dim = sample["input"].shape
        pattern = np.random.default_rng(0).uniform(-0.5, 0.5, (max(frames, _LEAST_PATTERN), dim)).astype(np.float32)
        slack = round(self.rate * _MOST_DELAY_SECONDS) if self.is_waveform else 0
        for transform in stage.transforms:
            if isinstance(transform, WholeSample | SoundAugmentation | SpecAugment):
                continue
            trials = [{"input": pattern.copy()} for _ in range(_TRIALS)]
            alone = Stage(stage.argument, transform, self)
            for result in alone.apply(trials, np.arange(_TRIALS), lambda _: "a test pattern"):
                if _has_moved(pattern[:, 0], result["input"][:, 0], slack):
                    raise ConfigError(
                        f"In {stage.argument}, {getattr(transform, '__name__', transform)} moves the input in time, "
                        "which would leave the output behind. Move both in a WholeSample."
                    )

    def _on_input(self, function: Callable[..., Any], sample: Sample) -> Sample:
        """One channel goes without its axis, which a library of either convention takes for a waveform."""
        values = sample["input"]
        given = values[:, 0] if self.is_waveform and values.shape[1] == 1 else values
        changed = _as_frames(function(torch.from_numpy(given)))
        if self.has_targets and len(changed) != len(values):
            raise WrongResult(
                f"{len(changed):,} time steps for {len(values):,}, which would leave the output behind. Change both in "
                "a WholeSample"
            )
        return sample | {"input": changed}


def _takes_rate(transform: Any) -> bool:
    """Whether it asks for one. A `partial` that has been given its own does not."""
    with suppress(TypeError, ValueError):  # a built-in function may have no signature
        parameter = inspect.signature(transform).parameters.get(RATE)
        return parameter is not None and not (isinstance(transform, partial) and RATE in transform.keywords)
    return False


def _as_frames(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        is_float = values.is_floating_point()
    elif isinstance(values, np.ndarray):
        is_float = values.dtype.kind == "f"
    else:
        raise WrongResult(f"a {type(values).__name__}. Return a tensor or an array")
    if not is_float or values.ndim not in (1, 2):
        raise WrongResult(f"{values.dtype} {list(values.shape)}. Return floats, as [T] or [T, D]")
    frames = as_float_array(values)
    return frames[:, None] if frames.ndim == 1 else frames


def _has_moved(pattern: np.ndarray, result: np.ndarray, slack: int) -> bool:
    """Whether the result is more like the pattern at another time, or backwards, than like it in place."""
    size = 2 * len(pattern)
    result = result - result.mean()
    spectrum = np.fft.rfft(result, size)
    forwards, backwards = (
        abs(np.fft.irfft(spectrum * np.fft.rfft(each, size).conj(), size)) for each in (pattern, pattern[::-1])
    )
    near = np.arange(-slack, slack + 1)
    in_place = forwards[near].max()
    elsewhere = max(np.delete(forwards, near).max(), backwards.max())
    least = _LEAST_LIKENESS * np.linalg.norm(pattern) * np.linalg.norm(result)
    return bool(elsewhere > max(in_place, least))
