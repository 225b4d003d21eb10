"""Batches of clips."""

import math
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from feedline.codecs.video import IndexedDecoder
from feedline.datamodules.video.clips import ClipChoice
from feedline.datamodules.video.mirroring import Mirror
from feedline.datamodules.video.names import origins_of
from feedline.dataset import Batch
from feedline.datasets.frame_stacks import Framing
from feedline.datasets.pixel_statistics import channel_statistics
from feedline.datasets.records import RecordsDataset
from feedline.datasets.shares import joined_groups
from feedline.datasets.videos import Videos
from feedline.draws import Draws
from feedline.errors import DataError
from feedline.geometry import Geometry
from feedline.kernels.memory import MemoryPool
from feedline.kernels.planes import fill_planes
from feedline.layouts.records import Records
from feedline.layouts.stretches import Rule
from feedline.samples.clips import Clips, ClipStage
from feedline.samples.joining import joined, values_of
from feedline.samples.stage import Sample
from feedline.storage.failures import result_or_damage
from feedline.storage.fetching.spans import Span

_TRIALS = 3
_RESIZE = "Set crop or resize, or end augment with one, to batch videos of several sizes"


@dataclass(frozen=True, kw_only=True)
class ClipRecipe:
    """The arguments that make a clip of a video."""

    choice: ClipChoice
    geometry: Geometry
    augment: list[Any]
    eval_augment: list[Any]
    dtype: str
    split_seed: int


class VideoDataset(RecordsDataset):
    """Builds `index`, `video`, `video_mask`, `start`, `name`, and what else the records hold."""

    optional_keys = ("text",)
    reconciled_by = MappingProxyType({"shapes": "frames, eval_clips and crop"})

    def __init__(self, records: Records, videos: Videos, recipe: ClipRecipe, *, keeps_together: bool = True) -> None:
        super().__init__(records)
        self.videos, self.recipe, self._keeps_together = videos, recipe, keeps_together
        self.normalize([0, 0, 0], [1, 1, 1], 1)
        self._memory = MemoryPool()
        self._mirror = Mirror(records.labels)
        self._mirror.refuse_flips(recipe.augment)
        form = Clips(keys=("video",), keeps_size=recipe.geometry.output_size is not None)
        self._augment = ClipStage("augment", recipe.augment, form) if recipe.augment else None
        self._eval_augment = ClipStage("eval_augment", recipe.eval_augment, form) if recipe.eval_augment else None

    def normalize(self, mean: list[float], std: list[float], scale: float) -> None:
        self.shift, self.factor = np.array(mean, np.float32), (scale / np.array(std)).astype(np.float32)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        stage = self._eval_augment if draws is None else self._augment
        count = self.recipe.choice.eval_clips if draws is None else 1
        seeds = (draws or Draws.for_evaluation(self.recipe.split_seed, indices)).child("augment").seeds()
        stored = self.records.batch(indices)
        planes = np.empty(0)
        rest: list[Sample] = []
        for place, row in enumerate(indices.tolist()):
            own_draws = None if draws is None else replace(draws, slots=draws.slots[place : place + 1])
            clips, mirrors = self.videos.read(row, partial(self._clips, row, own_draws))
            if mirrors:
                mirrors = self._mirror.exchange(stored, place)
            if stage is not None:
                clips = [self._for_stage(stage, clip, mirrors, values_of(stored, place)) for clip in clips]
                clips = stage.apply(clips, seeds[place] ^ np.arange(count), partial(self._describe, row))
            for clip in clips:
                frames = np.require(clip.pop("video"), requirements=["C", "W"])
                if not rest:
                    planes = self._empty(len(indices) * count, frames.shape)
                self._check_size(frames.shape[1:3], row, planes.shape[3:], int(indices[0]))
                fill_planes(frames, mirrors and stage is None, self.shift, self.factor, planes[len(rest)])
                rest.append({key: value for key, value in clip.items() if key != "index"})
        video = torch.from_numpy(planes).to(getattr(torch, self.recipe.dtype))
        pictures = {"index": stored["index"], "video": video.unflatten(0, (-1, count)) if count > 1 else video}
        return pictures | stored | joined(stage.argument if stage else "", rest, stored, count)

    def try_out(self, rows: list[int], *, training: bool) -> None:
        """Raise now what would stop an epoch midway, as far as these sound rows show it."""
        stage = self._augment if training else self._eval_augment
        draws = Draws(0, 0, np.array([0])) if training else None
        sizes = [self.videos.read(row, partial(self._framing, draws)).size for row in rows]
        if stage is None:
            for row, size in zip(rows, sizes, strict=True):
                self._check_size(size, row, sizes[0], rows[0])
        elif rows:
            found = result_or_damage(self.videos.read, rows[0], partial(self._clips, rows[0], draws))
            if not isinstance(found, DataError):  # which is raised when a batch needs it
                values = values_of(self.records.batch(np.array(rows[:1])), 0)
                stage.try_out(self._for_stage(stage, found[0][0], False, values), self._describe(rows[0]), _TRIALS)
            self.thread_safe = self.thread_safe and stage.thread_safe

    def channel_statistics(self, indices: np.ndarray, workers: int) -> dict[str, np.ndarray]:
        """The statistics of the stored pixels of each video's middle clip."""

        def middle(row: int, decoder: IndexedDecoder) -> np.ndarray:
            numbers, _ = self._chosen(row, 0.5, decoder)
            return np.concatenate(list(decoder.frames(np.unique(numbers).tolist()))).transpose(2, 0, 1)

        return channel_statistics(self, lambda row: self.videos.read(row, partial(middle, row)), 3, indices, workers)

    def check(self, index: int) -> None:
        """Training may take any frame, so all are decoded, once for all runs."""
        self.videos.read(index, partial(self._chosen, index, None), checks=True)

    def spans(self, indices: np.ndarray) -> list[Span]:
        return self.videos.spans(indices)

    def user_code(self) -> list[Any]:
        return [*self.recipe.augment, *self.recipe.eval_augment]

    def groups(self) -> np.ndarray | None:
        """The stretches of one file, its copies, and the files that their names show to be cut from one video."""
        if not self._keeps_together:
            return None
        groups = origins_of(self.records.names)
        for others in (self.videos.first_rows, self.records.copies):
            if others is not None:
                groups = joined_groups(groups, np.unique(others, return_inverse=True)[1])
        return None if groups.max() + 1 == len(groups) else groups

    def fingerprint(self) -> str:
        return self._fingerprint_with(list(self.videos.probed.values()))

    def _chosen(self, row: int, uniform: float | None, decoder: IndexedDecoder) -> tuple[np.ndarray, np.ndarray]:
        stretches = self.records.stretches
        if stretches is None or stretches["rule"][row] == Rule.WHOLE:
            return self.recipe.choice.of(decoder.index, 0, math.nan, uniform)
        return self.recipe.choice.of(decoder.index, stretches["start"][row], stretches["duration"][row], uniform)

    def _framing(self, draws: Draws | None, decoder: IndexedDecoder) -> Framing:
        return Framing.of(self.recipe.geometry, decoder.index.picture.size, draws)

    def _clips(self, row: int, draws: Draws | None, decoder: IndexedDecoder) -> tuple[list[Sample], bool]:
        """Each with its [T, H, W, 3] frames, and whether those are still to be mirrored."""
        uniform = None if draws is None else draws.child("clip").uniform(1).item()
        numbers, masks = self._chosen(row, uniform, decoder)
        distinct = np.unique(numbers)
        framing = self._framing(draws, decoder)
        padding = self.shift.round().clip(0, 255)
        frames = np.empty((len(distinct), *framing.size, 3), np.uint8)
        for frame, target in zip(decoder.frames(distinct.tolist()), frames, strict=True):
            framing.place(frame, target, padding)
        is_one_plain_clip = numbers.shape == (1, len(distinct))  # which needs no copy
        stacks = frames[None] if is_one_plain_clip else frames[distinct.searchsorted(numbers)]
        parts = zip(stacks, map(torch.from_numpy, masks), torch.tensor(numbers[:, 0]), strict=True)
        return [{"video": stack, "video_mask": mask, "start": start} for stack, mask, start in parts], framing.mirrors

    def _for_stage(self, stage: ClipStage, clip: Sample, mirrors: bool, values: Sample) -> Sample:
        if mirrors:
            clip = clip | {"video": torch.from_numpy(clip["video"]).flip(2).numpy()}
        return clip | values if stage.takes_whole_samples else clip

    def _empty(self, count: int, shape: tuple[int, ...]) -> np.ndarray:
        frames, height, width, _ = shape
        dtype = np.dtype(np.uint8 if self.recipe.dtype == "uint8" else np.float32)
        return self._memory.array((count, frames, 3, height, width), dtype)

    def _check_size(self, size: tuple[int, ...], row: int, other_size: tuple[int, ...], other_row: int) -> None:
        """The kernel relies on this."""
        if size != other_size:
            raise DataError(
                f"{self._describe(row)} gives {size[0]}x{size[1]} pixels, and {self._describe(other_row)} "
                f"{other_size[0]}x{other_size[1]}. {_RESIZE}."
            )

    def _describe(self, row: int, *_: int) -> str:
        return self.records.describe(row)
