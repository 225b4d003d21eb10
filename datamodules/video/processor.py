"""One given video through evaluation's own dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.datamodules.video.clips import ClipChoice
from feedline.datamodules.video.dataset import ClipRecipe, VideoDataset
from feedline.dataset import Batch
from feedline.datasets.videos import Videos
from feedline.errors import DataError
from feedline.geometry import Geometry
from feedline.layouts.stretches import Rule, seconds, whole_recordings
from feedline.samples.stage import checked_transforms
from feedline.serving.processor import Processor, Settings, own_step
from feedline.serving.samples import column_of, given_records, read_given, require_keys

_RESIZING = {
    False: "to exactly size",
    True: "by one factor until it just covers size, with the longer side rounded down",
    "pad": "by one factor until it just fits inside size, and then centred on the mean colour",
}


class VideoProcessor(Processor):
    """Takes a path, a URL or a file's bytes.

    A dict has that under "video", beside any "start" and "end" in seconds, "label" and other fields. `restore` takes
    "label".
    """

    user_arguments = (*Processor.user_arguments, "eval_augment")

    def __init__(self, settings: Settings, **given: Any) -> None:
        super().__init__(settings, **given)
        self._recipe = ClipRecipe(
            choice=ClipChoice(**{name: settings[name] for name in ("frames", "stride", "fps", "eval_clips")}),
            geometry=Geometry.from_settings(settings),
            augment=[],
            eval_augment=checked_transforms("eval_augment", self.given["eval_augment"]),
            dtype=settings["dtype"],
            split_seed=settings["split_seed"],
        )

    def build(self, sample: Any, index: int) -> Batch:
        parts = dict(sample) if isinstance(sample, Mapping) else {"video": sample}
        require_keys(parts, ["video"])
        file = read_given(parts.pop("video"), "the given video")
        if not isinstance(file.content, bytes | memoryview):
            raise DataError(f"The given video is a {type(file.content).__name__}. Expected a path or a file's bytes.")
        stretch = _stretch(parts.pop("start", 0), parts.pop("end", None))
        records = given_records({"video": file}, index, {key: self._field(key, each) for key, each in parts.items()})
        videos = Videos(records, "video", None, keeps_indexes=False)
        records.stretches = np.broadcast_to(stretch, index + 1)
        dataset = VideoDataset(records, videos, self._recipe)
        dataset.normalize(*(self.settings[name] for name in ("mean", "std", "scale")))
        return dataset.build(np.array([index]), None)

    def steps(self) -> list[dict[str, Any]]:
        settings = self.settings
        choice = {name: settings[name] for name in ("frames", "stride", "fps", "eval_clips")}
        starts = "linspace over the frames from which a clip fits, rounded down, so a single clip starts at frame 0"
        steps = [
            {"step": "choose", **choice, "starts": starts, "short_video": "repeats its last frame"},
            {"step": "decode", "colours": "RGB from 0 to 255, by the file's tags", "upright_by_display_matrix": True},
        ]
        if settings["resize"]:
            resizing = {"size": settings["resize"], "rule": _RESIZING[settings["keep_aspect"]], "values_of": "Pillow"}
            steps.append({"step": "resize", **resizing, "interpolation": settings["interpolation"]})
        if self._recipe.geometry.output_size:
            steps.append({"step": "crop", "size": self._recipe.geometry.output_size, "center": settings["center"]})
        if self._recipe.eval_augment:
            steps.append(own_step("eval_augment", self.given["eval_augment"]))
        if settings["dtype"] != "uint8":
            numbers = {name: settings[name] for name in ("mean", "std", "scale")}
            steps.append({"step": "normalize", "formula": "(pixel - mean) * scale / std", **numbers})
        shape = "[1, T, C, H, W]" if settings["eval_clips"] == 1 else "[1, clips, T, C, H, W]"
        return [*steps, {"step": "batch", "shape": shape, "dtype": settings["dtype"]}]

    def _field(self, key: str, value: Any) -> Any:
        return self.labels.column_of(value) if key == "label" else column_of(value, key)


def _stretch(start: Any, end: Any) -> np.ndarray:
    duration = np.nan if end is None else seconds(end) - seconds(start)
    if seconds(start) < 0 or duration <= 0:
        raise DataError(f"The sample has start={start!r} and end={end!r}. Expected seconds, with a later end.")
    stretch = whole_recordings(1).copy()
    stretch["start"], stretch["duration"], stretch["rule"] = seconds(start), duration, Rule.KALDI
    return stretch
