"""Samples that hold stacks of frames, such as a video's clip or a camera's window."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.samples import vision
from feedline.samples.pictures import Pictures
from feedline.samples.pixels import as_array
from feedline.samples.seeding import Seed
from feedline.samples.stage import Form, Sample, SampleStep, Stage, WrongResult
from feedline.samples.targets import Targets
from feedline.samples.whole import WholeSample

_ONE_FRAME = Pictures(targets=Targets(), keeps_size=False)


@dataclass(frozen=True, kw_only=True)
class Clips(Form):
    """Each of a sample's `keys` is a uint8 or float32 [T, H, W, C] array. It runs in a `ClipStage`.

    All frames of a stack get one draw, and each stack gets its own. torchvision v2 and a `WholeSample` take a stack as
    a [T, C, H, W] `Video`. Any other transform takes its frames one by one, as it takes images, from the same seed.

    Args:
        keeps_size: Whether a transform must return the height and width that it is given.
        seed: Starts the draws again. The stage sets it for the length of a call.
    """

    keys: tuple[str, ...]
    keeps_size: bool = True
    seed: Seed | None = None

    def steps_of(self, argument: str, transform: Any) -> list[SampleStep]:
        if vision.is_torchvision(transform) and vision.takes_targets(transform):
            change = partial(_on_video, transform)
        else:
            change = partial(self._on_frames, _ONE_FRAME.steps_of(argument, transform))
        return [SampleStep(partial(self._on_stacks, change), transform, sees_targets=False)]

    def as_whole(self, sample: Sample) -> Sample:
        return sample | {key: _as_video(sample[key]) for key in self.keys}

    def from_whole(self, sample: Sample) -> Sample:
        return sample | {key: _as_stack(sample[key]) for key in self.keys}

    def finished(self, sample: Sample, original: Sample) -> Sample:
        return sample | {key: self._like(key, sample[key], original[key]) for key in self.keys}

    def refuse_misuse(self, stage: Stage, sample: Sample) -> None:
        of_pictures = [each for each in stage.transforms if not isinstance(each, WholeSample)]
        for key in self.keys:
            _ONE_FRAME.refuse_misuse(Stage(stage.argument, of_pictures, _ONE_FRAME), {"image": sample[key][0]})

    def _on_stacks(self, change: Callable[[np.ndarray], np.ndarray], sample: Sample) -> Sample:
        return sample | {key: change(sample[key]) for key in self.keys}

    def _on_frames(self, steps: list[SampleStep], stack: np.ndarray) -> np.ndarray:
        if self.seed is None:
            raise TypeError("Clips runs in a ClipStage, and not in a plain Stage.")
        number = int(torch.randint(2**62, ()))
        frames = []
        for frame in stack:
            self.seed(number)
            picture = {"image": frame}
            for step in steps:
                picture = step.change(picture)
            frames.append(as_array(picture["image"]))
        shapes = sorted({frame.shape for frame in frames})
        if len(shapes) > 1:
            raise WrongResult(f"frames of {shapes[0]} and {shapes[-1]} for one clip. Give all its frames one size")
        return np.stack(frames)

    def _like(self, key: str, stack: np.ndarray, original: np.ndarray) -> np.ndarray:
        if stack.dtype.kind == original.dtype.kind == "f":
            stack = stack.astype(original.dtype, copy=False)
        if stack.dtype != original.dtype:
            raise WrongResult(
                f"{stack.dtype} values for {key!r}, which is {original.dtype}. Leave normalising and converting to "
                "the DataModule"
            )
        count, height, width, channels = stack.shape
        if count != len(original) or channels != original.shape[3] or not stack.size:
            raise WrongResult(
                f"{count} frame(s) of {channels} channel(s) for {key!r}, which has {len(original)} of "
                f"{original.shape[3]}. Keep the frames and the channels"
            )
        if self.keeps_size and stack.shape != original.shape:
            raise WrongResult(
                f"{height}x{width} pixels for {key!r}, and not the size that it is given, {original.shape[1]}x"
                f"{original.shape[2]}. End it with a resize or a crop to that size"
            )
        return stack


class ClipStage(Stage):
    """A `Stage` for `Clips`, as in `ClipStage("augment", augment, Clips(keys=("left", "wrist")))`."""

    form: Clips

    def _apply(
        self,
        samples: Sequence[Sample],
        seeds: Sequence[int],
        describe: Callable[[int], str],
        seeding: AbstractContextManager[Seed],
    ) -> list[Sample]:
        with seeding as seed:
            seeded = Stage(self.argument, self.transforms, replace(self.form, seed=seed))
            return seeded._apply(samples, seeds, describe, nullcontext(seed))


def _on_video(transform: Any, stack: np.ndarray) -> np.ndarray:
    return _as_stack(transform(_as_video(stack)))


def _as_video(stack: np.ndarray) -> torch.Tensor:
    from torchvision import tv_tensors

    frames = torch.from_numpy(np.require(stack, requirements=["C", "W"]))
    return frames.permute(0, 3, 1, 2).as_subclass(tv_tensors.Video)


def _as_stack(video: Any) -> np.ndarray:
    if isinstance(video, torch.Tensor) and video.ndim == 4:
        frames = video.as_subclass(torch.Tensor)
        if frames.is_floating_point():
            frames = frames.float()
        return frames.permute(0, 2, 3, 1).numpy(force=True)
    if isinstance(video, np.ndarray) and video.ndim == 4:
        return video
    found = f"a {type(video).__name__}"
    if isinstance(video, np.ndarray | torch.Tensor):
        found += f" of the shape {tuple(video.shape)}"
    raise WrongResult(f"{found} for a clip. Return one [T, C, H, W] tensor or [T, H, W, C] array")
