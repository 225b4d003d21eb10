"""One given example through the scenes' own dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.datamodules.scenes.dataset import SceneDataset
from feedline.datamodules.scenes.examples import Examples
from feedline.datamodules.scenes.objects import Configurations
from feedline.datamodules.scenes.pairs import unit_scenes
from feedline.datamodules.scenes.rendering import SPANS, Renderer
from feedline.dataset import Batch
from feedline.errors import DataError
from feedline.serving.processor import Processor, Settings
from feedline.serving.samples import as_array, check_shape, require_keys
from feedline.storage.columns import Column


class SceneProcessor(Processor):
    """Takes {"targets": objects [n, features], "refs": objects} as they are stored, or the targets alone."""

    def __init__(self, settings: Settings, **given: Any) -> None:
        super().__init__(settings, **given)
        self._renderer = None if settings["render"] is None else Renderer(settings["render"], settings["view"])

    def build(self, sample: Any, index: int) -> Batch:
        parts = dict(sample) if isinstance(sample, Mapping) else {"targets": sample}
        require_keys(parts, ["targets", "refs"] if self.settings["has_refs"] else ["targets"])
        targets = self._scene(parts.pop("targets"), "targets", self.settings["width"])
        refs = self._scene(parts.pop("refs", ()), "refs", self.settings["ref_width"] or targets.rows.shape[1])
        batch = SceneDataset(Examples(targets, refs, None), self._renderer).build(np.array([0]), None)
        if self._renderer and self.settings["has_refs"] and not len(refs.rows):
            batch["ref_image"] = self._renderer(batch["refs"])
        return batch | self.columns_of(parts)

    def steps(self) -> list[dict[str, Any]]:
        settings = self.settings
        steps = [{"step": "objects", "features": settings["width"], "dtype": "float32"}]
        if settings["scales_colours"]:
            steps.append({"step": "scale", "columns": [4, 5, 6], "divided_by": 255})
        if self._renderer:
            span = SPANS.get(settings["view"], "each scene's bounding square")
            steps.append({"step": "render", "pixels": settings["render"], "lowest_coordinate_and_side": span})
        return steps

    def _scene(self, given: Any, key: str, width: int | None) -> Column:
        objects = as_array(given, f"The {key}")
        if objects.shape == (0,):
            objects = objects.reshape(0, width or 0)
        check_shape(f"the {key}", objects.shape, ("objects", width or "features"))
        with np.errstate(over="ignore"):
            rows = objects.astype(np.float32)
        if not np.isfinite(rows).all():
            raise DataError(f"The {key} hold a NaN or an infinity. Give finite values.")
        counts = np.array([len(rows)])
        if self.settings["scales_colours"] and len(rows):
            return unit_scenes(Configurations(rows, counts, np.array([0])), f"The scene in {key!r}")
        return Column.of_counts(rows, counts)
