"""One given shape through the point clouds' own dataset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from feedline.codecs.point_text import decode_xyz
from feedline.codecs.surfaces import Cloud, Mesh, as_cloud, with_normals
from feedline.datamodules.point_clouds.augmentation import CloudAugmentation
from feedline.datamodules.point_clouds.dataset import PointCloudDataset
from feedline.datamodules.point_clouds.packing import Contents, columns_of
from feedline.dataset import Batch
from feedline.errors import DataError
from feedline.layouts.shapes.files import TEXT_SUFFIXES, decode_shape
from feedline.layouts.shapes.label_files import LABELS
from feedline.serving.processor import Processor, Restorer, Settings
from feedline.serving.samples import Given, as_array, check_shape, given_records, read_given, refuse_nan, require_keys
from feedline.storage.cache.packs import pack_in_memory
from feedline.storage.failures import reading

_UNCHANGED = CloudAugmentation(degrees=0, up="z", rescale=(1, 1), jitter=0)
_WHICH_ARE_SCALED = {None: "meshes", True: "meshes and clouds"}


class PointCloudProcessor(Processor):
    """Takes a shape's path, or an array [N, 3] that any normals and then the features follow.

    A dict has either under "points", beside any "faces" of a mesh, "normals", "features" [N, F] or each feature by its
    name, "point_label" and "label". `restore` takes "label" and "point_label", and "points" where shapes are recentred.
    """

    def __init__(self, settings: Settings, **given: Any) -> None:
        super().__init__(settings, **given)
        self._contents = Contents(
            normals=settings["normals"],
            unit_ball=settings["unit_ball"],
            recentre=settings["recentre"],
            fields=settings["fields"],
            label=settings["point_label"],
            features=settings["features"],
        )

    def build(self, sample: Any, index: int) -> Batch:
        settings, contents = self.settings, self._contents
        parts = dict(sample) if isinstance(sample, Mapping) else {"points": sample}
        require_keys(parts, ["points"])
        given = read_given(parts.pop("points"), "the given shape")
        if LABELS in parts:
            contents = replace(contents, label=LABELS)
        with reading(given.origin):
            shape = self._decoded(given) if given.name else self._of_array(given.content, parts)
            columns = columns_of(contents, self._with_values(shape, parts))
        dataset = PointCloudDataset(
            records=given_records({"shape": given}, 0, self.columns_of(parts)),
            pack=pack_in_memory([columns]),
            points=settings["points"],
            normals=settings["normals"],
            has_point_labels=LABELS in columns,
            feature_names=settings["features"],
            point_index=settings["point_index"],
            augmentation=_UNCHANGED,
            evaluation_seed=settings["split_seed"],
        )
        dataset.first_position = index
        batch = dataset.build(np.array([0]), None)
        # These two keys depend on the other shapes of a split.
        if settings["has_origin"]:
            batch.setdefault("origin", torch.zeros(1, 3, dtype=torch.float64))
        if settings["has_point_index"]:
            batch.setdefault("point_index", torch.full((1, settings["points"]), -1))
        return batch

    def steps(self) -> list[dict[str, Any]]:
        settings = self.settings
        steps = [{"step": "decode", "fields": settings["fields"], "left_out": "points whose coordinates are all NaN"}]
        if settings["unit_ball"] is not False:
            rule = "centre the bounding box, and put the farthest point at distance 1"
            steps.append({"step": "unit_ball", "of": _WHICH_ARE_SCALED[settings["unit_ball"]], "rule": rule})
        if settings["recentre"] and not settings["unit_ball"]:
            rule = "take the rounded centre of the bounding box off a shape that lies far out, and give it as origin"
            steps.append({"step": "recentre", "rule": rule})
        rule = "at random: from a mesh by area, and from a cloud without repeats while it has enough"
        served = {name: settings[name] for name in ("points", "normals", "features")}
        return [*steps, {"step": "sample", "rule": rule, **served}]

    def restorers(self) -> dict[str, Restorer]:
        own: dict[str, Restorer] = {LABELS: self._point_labels}
        if self.settings["has_origin"]:
            own["points"] = _at_their_origin
        return super().restorers() | own

    def _point_labels(self, values: Any, _: Batch) -> torch.Tensor:
        """int64 [B, N], from class numbers, or from scores [B, N, K] or [B, K, N]. If K equals N, it is the last."""
        array, count = as_array(values, "The points' labels"), self.settings["points"]
        refuse_nan(array, "The points' labels")
        if array.ndim == 3 and count in array.shape[1:]:
            array = array.argmax(2 if array.shape[1] == count else 1)
        if array.shape[1:] != (count,) or (array != array.round()).any():
            raise DataError(
                f"The points' labels are {array.dtype} {list(array.shape)}. Expected whole class numbers [B, {count}], "
                f"or scores [B, {count}, K] or [B, K, {count}]."
            )
        return torch.tensor(array, dtype=torch.int64)

    def _decoded(self, given: Given) -> Mesh | Cloud:
        """Some published sets have text files whose columns only their layout names."""
        fields, known = self.settings["fields"], self.settings["layout_fields"]
        if known and not fields and given.suffix in TEXT_SUFFIXES:
            stored = decode_xyz(given.content, None)
            if isinstance(stored, np.ndarray) and stored.shape[1] <= len(known):  # a new one may lack the labels
                return as_cloud(stored, known[: stored.shape[1]])
        return decode_shape(given.suffix, given.content, fields)

    def _of_array(self, content: Any, parts: dict[str, Any]) -> Mesh | Cloud:
        settings, stored = self.settings, as_array(content, "The points")
        check_shape("the points", stored.shape, ("N", "3 or more"))
        if "faces" in parts:
            faces = as_array(parts.pop("faces"), "The faces")
            check_shape("the faces", faces.shape, ("F", 3))
            if faces.dtype.kind not in "iu":
                raise DataError(f"The faces are {faces.dtype}. Expected the whole numbers of their vertices.")
            return Mesh(stored, faces.astype(np.int64))
        fields, features = settings["fields"], settings["features"]
        if fields and stored.shape[1] == len(fields):
            return as_cloud(stored, fields)
        cloud = as_cloud(stored)
        first = 6 if settings["normals"] and "normals" not in parts else 3
        if stored.shape[1] == first + len(features):
            return Cloud(stored[:, :first], dict(zip(features, stored[:, first:].T, strict=True)))
        if not all(name in cloud.values or name in parts or "features" in parts for name in features):
            names = ["x", "y", "z", "nx", "ny", "nz"][:first] + features
            raise DataError(f"The points have {stored.shape[1]} columns. Expected {', '.join(fields or names)}.")
        return cloud

    def _with_values(self, shape: Mesh | Cloud, parts: dict[str, Any]) -> Mesh | Cloud:
        """Takes from `parts` all that has a row for each point."""
        count, features, values = len(shape[0]), self.settings["features"], dict(shape.values)

        def taken(key: str, *width: int) -> np.ndarray:
            array = as_array(parts.pop(key), f"The sample's {key!r}")
            check_shape(repr(key), array.shape, (count, *width))
            return array

        if "features" in parts:
            values |= dict(zip(features, taken("features", len(features)).T, strict=True))
        values |= {key: taken(key) for key in (*features, LABELS) if key in parts}
        if "normals" in parts:
            normals = taken("normals", 3)
            if isinstance(shape, Cloud):  # a mesh has its triangles' own
                shape = Cloud(with_normals(shape.points[:, :3], normals))
        return shape._replace(values=values)


def _at_their_origin(values: Any, batch: Batch) -> torch.Tensor:
    """float64 [B, N, 3]."""
    points = torch.tensor(as_array(values, "The points"), dtype=torch.float64)
    require_keys(batch, ["origin"], "The batch")
    check_shape("the points", points.shape, (len(batch["origin"]), "N", 3))
    return points + batch["origin"].cpu()[:, None]
