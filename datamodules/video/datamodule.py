"""The DataModule for videos."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.video.clips import ClipChoice
from feedline.datamodules.video.dataset import ClipRecipe, VideoDataset
from feedline.datamodules.video.preview import preview_clips
from feedline.datamodules.video.processor import VideoProcessor
from feedline.datamodules.video.schema import VideoSchema
from feedline.datasets.scaling import Scaling, StatisticArgument
from feedline.datasets.sources import PathListSource, PathListSources, PathSources, for_split
from feedline.datasets.transforms import Transforms
from feedline.datasets.videos import Videos
from feedline.errors import ConfigError, DataError
from feedline.geometry import Geometry, with_usual_resize
from feedline.layouts.readers.row_times import check_times
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.samples.stage import checked_transforms
from feedline.storage.failures import result_or_damage
from feedline.util.arguments import one_of

_RGB = [0, 1, 2]


class VideoDataModule(DataModule):
    """Clips of videos from class folders, lists, tables, zip, tar shards and Parquet, read in place.

    A batch holds `index` (int64 [B]), `video` ([B, T, 3, H, W], RGB), `video_mask` (bool [B, T], False where a short
    video repeats its last frame), `start` (int64 [B], the number of the clip's first frame in its file) and `name`, and
    where they are stored, `label` and `text`. A training sample is one random clip of a video, with one crop and one
    augmentation for all its frames. `columns` takes the keys "video", "label" and "text", and for a table whose rows
    are stretches of videos, "start" with "end" or "duration".

    Args:
        train: A path, a glob or a brace pattern, or a list of them.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        video_root: The folder of the videos that a list or a table names, or {split: folder}.
        frames: The number of frames in a clip.
        stride: Take every nth frame. By default every one.
        fps: Take the frames that are shown at this rate instead, whatever a video's own is.
        eval_clips: The evenly spaced clips of each video outside training, from its start to its end. Above 1,
            `video`, `video_mask` and `start` get an axis for them after the first.
        resize: Resize every frame to this: the side of a square, or (height, width).
        keep_aspect: Scale frames to just cover `resize` instead. "pad" fits them inside it, on the mean colour.
        crop: A side, or (height, width). Random in training and central in evaluation.
        pad: Pixels of the mean colour added on every side before a training crop.
        mirror: Flip half of the training clips. Classes whose names differ by "left" and "right" change places. A
            clip whose class has no such twin, or whose text alone names a side, is not flipped.
        center: Which way a central crop's offset is rounded.
        interpolation: How frames are resized, with Pillow's values.
        random_resized_crop: Train on a random box, resized to `crop`. Without `resize`, evaluation scales frames to
            cover `crop` / 0.875.
        crop_area: That box's least and most share of the frame.
        crop_aspect: That box's least and most width over height.
        augment: For each training clip, after the crop and before normalising: a transform of torchvision or
            albumentations, a function of a Pillow image, a `WholeSample`, or a list of these.
        eval_augment: The same as `augment`, outside training.
        mean: A number, one for each channel, "imagenet" or "compute". A pixel on 0-255 becomes
            `(pixel - mean) * scale / std`.
        std: Like `mean`.
        scale: Multiplies the result.
        pixel_range: 1 takes `mean` and `std` to be for pixels on 0-1, as in torchvision.
        dtype: "uint8" gives the pixels unnormalised.
    """

    fixed_settings = ("mean", "std", "scale", "pixel_range")
    batch_settings = (*DataModule.batch_settings, *fixed_settings)
    adjustable_settings = (
        *("frames", "stride", "fps", "eval_clips"),
        *("resize", "keep_aspect", "crop", "center", "interpolation", "dtype"),
    )
    schema = VideoSchema()
    processor_class = VideoProcessor

    def __init__(
        self,
        *,
        train: PathListSource = None,
        val: PathListSources = None,
        test: PathListSources = None,
        predict: PathListSources = None,
        video_root: PathSources = None,
        frames: int = 16,
        stride: int | None = None,
        fps: float | None = None,
        eval_clips: int = 1,
        resize: int | tuple[int, int] | None = None,
        keep_aspect: bool | Literal["pad"] = False,
        crop: int | tuple[int, int] | None = None,
        pad: int = 0,
        mirror: bool = False,
        center: Literal["floor", "ceil", "round"] = "round",
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        random_resized_crop: bool = False,
        crop_area: tuple[float, float] = (0.08, 1.0),
        crop_aspect: tuple[float, float] = (3 / 4, 4 / 3),
        augment: Transforms = None,
        eval_augment: Transforms = None,
        mean: StatisticArgument = None,
        std: StatisticArgument = None,
        scale: float = 1.0,
        pixel_range: Literal[1, 255] | None = None,
        dtype: Literal["float32", "float16", "bfloat16", "uint8"] = "float32",
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        check_times(self.columns)
        geometry = Geometry.of(
            resize=resize,
            keep_aspect=keep_aspect,
            crop=crop,
            pad=pad,
            mirror=mirror,
            center=center,
            random_resized_crop=random_resized_crop,
            crop_area=crop_area,
            crop_aspect=crop_aspect,
            interpolation=interpolation,
        )
        self._recipe = ClipRecipe(
            choice=ClipChoice.checked(frames, stride, fps, eval_clips),
            geometry=with_usual_resize(geometry),
            augment=checked_transforms("augment", augment),
            eval_augment=checked_transforms("eval_augment", eval_augment),
            dtype=one_of("dtype", dtype, ("float32", "float16", "bfloat16", "uint8")),
            split_seed=self.split_seed,
        )
        self._video_root = video_root
        self._scale = float(scale)
        self._scaling = Scaling(mean, std, self._scale, pixel_range, bgr=False)
        if isinstance(video_root, Mapping):
            self.sources.checked_by_split("video_root", video_root)

    def statistics(self) -> dict[str, list[float]]:
        """What "compute" stands for: each channel's "mean" and "std" in training, or in a loaded checkpoint."""
        return self._scaling.compute(partial(self.split_for_statistics, "'compute'"), self.workers)

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_clips(batch, self.opened_datasets()[0], self._class_vocabulary() or Vocabulary([]))

    # Opening

    def request_for(self, split: str) -> Request:
        root = for_split(split, self._video_root) if isinstance(self._video_root, Mapping) else self._video_root
        return replace(super().request_for(split), schema=replace(self.schema, root=root))

    def open_records(self, records: Records, split: str) -> VideoDataset:
        videos = Videos(records, "video", self.cache_dir)
        return VideoDataset(records, videos, self._recipe, keeps_together=self._groups_copies)

    def finish_dataset(self, dataset: VideoDataset, role: str) -> None:
        if self._recipe.dtype != "uint8" and self._scaling.computes:
            self.statistics()
        dataset.normalize(**self._normalization(needs_data=True))
        indexes = {
            row: result_or_damage(dataset.videos.read, row, attrgetter("index")) for row in dataset.videos.probed
        }
        sound = [row for row, index in indexes.items() if not isinstance(index, DataError)]
        if indexes and not sound and self.on_error != "skip":
            raise next(iter(indexes.values()))
        dataset.try_out(sound, training=role == "train")
        if role == "train" and (self.selection.held_out or self.overfit):
            dataset.try_out(sound, training=False)

    def _normalization(self, *, needs_data: bool) -> dict[str, Any]:
        if self._recipe.dtype == "uint8":
            return {"mean": [0.0] * 3, "std": [1.0] * 3, "scale": 1.0}
        if needs_data:
            is_vouched_for = "settings" in (self._checkpoint or {})
            mean, std = self._scaling.mean_and_std(_RGB, is_vouched_for=is_vouched_for, float_files=None)
        else:
            mean, std = self._scaling.without_data(_RGB)
        if mean.pixel_size or std.pixel_size:
            raise ConfigError("mean and std must give one value for each channel of a video, and not for each pixel.")
        return {"mean": np.ravel(mean.values).tolist(), "std": np.ravel(std.values).tolist(), "scale": self._scale}

    # Checkpoints

    def describe_batches(self) -> dict[str, Any]:
        return super().describe_batches() | self._clip_settings() | self._scaling.describe()

    def describe_processing(self, dataset: VideoDataset | None) -> dict[str, Any]:
        return self._clip_settings() | self._normalization(needs_data=False)

    def processing_arguments(self) -> dict[str, Any]:
        return super().processing_arguments() | {"eval_augment": self._recipe.eval_augment or None}

    def learned(self) -> dict[str, Any]:
        return {"statistics": self._scaling.computed}

    def take_learned(self, state: State) -> bool:
        before = self._scaling.computed
        self._scaling.take(state.get("statistics"), state.get("settings", {}))
        return self._scaling.computes and self._scaling.computed != before

    def _clip_settings(self) -> dict[str, Any]:
        return asdict(self._recipe.choice) | self._recipe.geometry.settings() | {"dtype": self._recipe.dtype}

    def _agrees(self, name: str, saved: State, now: State) -> bool:
        if name in self.fixed_settings and self._recipe.dtype == "uint8":
            return True
        if name in ("stride", "fps") and self._chosen & {"stride", "fps"}:  # either takes the place of both
            return name not in self._chosen or saved[name] == now[name]
        if name in ("mean", "std"):
            return self._scaling.agrees(name, saved)
        if name == "pixel_range":
            return (saved[name] or 255) == (now[name] or 255)
        return saved[name] == now[name]
