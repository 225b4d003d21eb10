"""`augment` on the cameras of a batch: one draw for each camera's window, which its depth maps share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.trajectories.layout import Layout
from feedline.dataset import Batch
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.kernels.memory import MemoryPool
from feedline.samples.clips import Clips, ClipStage
from feedline.samples.joining import joined, values_of
from feedline.samples.pictures import Pictures
from feedline.samples.stage import Sample, SampleStep, Stage, WrongResult
from feedline.samples.targets import Targets
from feedline.samples.whole import WholeSample

_TRIALS = 4


@dataclass(frozen=True, kw_only=True)
class Cameras(Clips):
    """Clips, some of which have depth maps. A map is a float32 [T, H, W, 1] array.

    Args:
        maps: For each camera that has any, the keys of its maps.
    """

    maps: Mapping[str, tuple[str, ...]] = field(hash=False)

    @property
    def map_keys(self) -> list[str]:
        return [key for keys in self.maps.values() for key in keys]

    def steps_of(self, argument: str, transform: Any) -> list[SampleStep]:
        steps = self._alone().steps_of(argument, transform)
        for camera in self.maps:
            change = partial(self._with_maps, camera, self._one_frame(camera).steps_of(argument, transform))
            steps.append(SampleStep(change, transform, sees_targets=True))
        return steps

    def as_whole(self, sample: Sample) -> Sample:
        from torchvision import tv_tensors

        maps = {key: tv_tensors.Mask(sample[key][..., 0]) for key in self.map_keys}
        return super().as_whole(sample) | maps

    def from_whole(self, sample: Sample) -> Sample:
        maps = {key: np.asarray(sample[key], np.float32)[..., None] for key in self.map_keys}
        return super().from_whole(sample) | maps

    def finished(self, sample: Sample, original: Sample) -> Sample:
        sample = super().finished(sample, original)
        for key in self.map_keys:
            shape, given = list(sample[key].shape[:-1]), list(original[key].shape[:-1])
            if shape != given:
                raise WrongResult(f"{shape} for {key!r}, which is {given}. Keep the size of a depth map")
        return sample

    def refuse_misuse(self, stage: Stage, sample: Sample) -> None:
        self._alone().refuse_misuse(stage, sample)
        of_pictures = [each for each in stage.transforms if not isinstance(each, WholeSample)]
        for camera in self.maps:
            form = self._one_frame(camera)
            form.refuse_misuse(Stage(stage.argument, of_pictures, form), self._frame(camera, sample, 0))

    def _alone(self) -> Clips:
        return Clips(keys=tuple(key for key in self.keys if key not in self.maps), seed=self.seed)

    def _one_frame(self, camera: str) -> Pictures:
        return Pictures(targets=Targets(unblended=self.maps[camera]), keeps_size=False)

    def _frame(self, camera: str, sample: Sample, step: int) -> Sample:
        """A shorter window goes on with its last frame."""
        stacks = {"image": sample[camera]} | {key: sample[key] for key in self.maps[camera]}
        return {key: stack[min(step, len(stack) - 1)].copy() for key, stack in stacks.items()}

    def _with_maps(self, camera: str, steps: list[SampleStep], sample: Sample) -> Sample:
        if self.seed is None:
            raise TypeError("Cameras runs in a ClipStage, and not in a plain Stage.")
        names = {"image": camera} | {key: key for key in self.maps[camera]}
        number = int(torch.randint(2**62, ()))
        frames = []
        for step in range(max(len(sample[name]) for name in names.values())):
            self.seed(number)
            frame = original = self._frame(camera, sample, step)
            for each in steps:
                frame = each.change(frame)
            frames.append(self._one_frame(camera).finished(frame, original))
        changed = {name: [frame[key] for frame in frames[: len(sample[name])]] for key, name in names.items()}
        return sample | {name: np.stack(stack) for name, stack in changed.items()}


class CameraAugmentation:
    """One of `augment` and `eval_augment`, for batches whose pictures are bytes.

    Args:
        dtype: The type of the pictures that it gives.
    """

    def __init__(self, argument: str, given: Any, layouts: Mapping[str, Layout], dtype: str) -> None:
        cameras = tuple(name for name, layout in layouts.items() if layout.kind == "picture")
        maps = {camera: tuple(name for name, each in layouts.items() if each.camera == camera) for camera in cameras}
        self._form = Cameras(keys=cameras, maps={camera: keys for camera, keys in maps.items() if keys})
        self._dtype = np.dtype(dtype)
        self._memory = MemoryPool()
        self.stage = ClipStage(argument, given, self._form)
        if not cameras and not all(isinstance(each, WholeSample) for each in self.stage.transforms):
            raise ConfigError(
                f"{argument} changes cameras, and none is read. Name one in keys, or to change other keys, give "
                "feedline.WholeSample(function)."
            )

    def __call__(self, batch: Batch, draws: Draws, describe: Callable[[int], str]) -> Batch:
        samples = [self._sample(batch, row) for row in range(len(draws.slots))]
        samples = self.stage.apply(samples, draws.child("augment").seeds(), describe)
        stacks = {name: self._pictures([each.pop(name) for each in samples], batch[name]) for name in self._form.keys}
        for name in self._form.map_keys:
            maps = torch.from_numpy(np.stack([each.pop(name) for each in samples])).view_as(batch[name])
            stacks[name] = maps if batch[name].is_floating_point() else maps.round().to(batch[name].dtype)
        return batch | joined(self.stage.argument, samples, batch, 1) | stacks

    def try_out(self, batch: Batch, name: str) -> None:
        self.stage.try_out(self._sample(batch, 0), name, _TRIALS)

    def _sample(self, batch: Batch, row: int) -> Sample:
        sample = {}
        for name in self._form.keys:
            pixels = batch[name][row].numpy()
            sample[name] = pixels.reshape(-1, *pixels.shape[-3:]).transpose(0, 2, 3, 1)
        for camera, names in self._form.maps.items():
            for name in names:
                sample[name] = batch[name][row].numpy().reshape(-1, *sample[camera].shape[1:3], 1).astype(np.float32)
        if not self.stage.takes_whole_samples:
            return sample
        return values_of({key: column for key, column in batch.items() if key not in sample}, row) | sample

    def _pictures(self, stacks: list[np.ndarray], given: torch.Tensor) -> torch.Tensor:
        pictures = self._memory.array(tuple(given.shape), self._dtype)
        for planes, stack in zip(pictures.reshape(len(stacks), -1, *given.shape[-3:]), stacks, strict=True):
            planes[...] = stack.transpose(0, 3, 1, 2)
            if self._dtype == np.float32:
                planes /= np.float32(255)
        return torch.from_numpy(pictures)
