"""One given shape through the voxels' own dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feedline.codecs.surfaces import Cloud, checked_points
from feedline.datamodules.voxels.dataset import PartialViews, VoxelDataset
from feedline.datamodules.voxels.grids import grid_points
from feedline.datamodules.voxels.packing import Columns, check_reach, columns_of_points, columns_of_shape, read_shape
from feedline.dataset import Batch
from feedline.errors import DataError
from feedline.ragged import Ragged
from feedline.serving.processor import Processor, Restorer
from feedline.serving.samples import Given, as_array, check_shape, given_records, read_given
from feedline.storage.cache.packs import pack_in_memory
from feedline.storage.failures import reading


class VoxelProcessor(Processor):
    """Takes a whole shape, of which it draws evaluation's partial view: a path, points [N, 3] or a grid [D, H, W].

    A dict has that under "surface". A scan that is partial already goes under "partial", and is voxelised whole. Beside
    stored targets, "translation" is what their file adds to the points. `restore` takes "label", and turns the cells of
    "state" and "target" into their centres.
    """

    def build(self, sample: Any, index: int) -> Batch:
        settings = self.settings
        parts = dict(sample) if isinstance(sample, Mapping) else {"surface": sample}
        if not parts.keys() & {"surface", "partial"}:
            raise DataError(f"The sample has the keys {list(parts)}. Expected 'surface', 'partial' or both.")
        shapes = {key: read_given(parts.pop(key), f"the given {key}") for key in ("surface", "partial") if key in parts}
        main = next(iter(shapes.values()))
        columns = self._columns(main)
        if "partial" in shapes:
            columns["partial"] = self._columns(shapes["partial"])["surface"]
        if "translation" in parts:
            columns["shift"] = self._shift(parts.pop("translation"))
        if settings["feature_width"]:
            columns["target_feat"] = np.zeros((len(columns["target"]), settings["feature_width"]), np.float32)
        dataset = VoxelDataset(
            records=given_records({"shape": main}, 0, self.columns_of(parts)),
            pack=pack_in_memory([columns]),
            voxel_size=settings["voxel_size"],
            views=PartialViews(
                radius=settings["sphere_radius"],
                most_centers=settings["max_sphere_centers"],
                count=settings["surface_count"],
                evaluation_seed=settings["split_seed"],
            ),
            features=True,
            unique=False,
        )
        dataset.first_position = index
        batch = dataset.build(np.array([0]), None)
        knows_target = "surface" in shapes and not settings["has_stored_targets"]
        return {key: values for key, values in batch.items() if knows_target or not key.startswith("target")}

    def steps(self) -> list[dict[str, Any]]:
        settings = self.settings
        meshes = "points by area, with the bounding box centred and the farthest vertex at distance 1"
        grids = "the occupied cells, with the longest side from -1 to 1"
        view = {name: settings[name] for name in ("sphere_radius", "max_sphere_centers", "surface_count")}
        return [
            {"step": "surface", "meshes": meshes, "grids": grids, "clouds": "as stored"},
            {"step": "view", "rule": "random points near random centres, unless the scan is partial already", **view},
            {
                "step": "voxelize",
                "formula": "round(point / voxel_size), with ties to the even number, sorted and without repeats",
                "voxel_size": settings["voxel_size"],
            },
        ]

    def restorers(self) -> dict[str, Restorer]:
        return super().restorers() | dict.fromkeys(("state", "target"), self._centres)

    def _centres(self, values: Any, _: Batch) -> list[torch.Tensor]:
        """float32 [n, 3] for each sample, in the units that `voxel_size` is in."""
        if not isinstance(values, Ragged | list | tuple) and getattr(values, "ndim", 0) != 3:
            raise DataError("The cells must be a Ragged, or a list with an [n, 3] for each sample.")
        centres = []
        for own in values:
            cells = as_array(own, "The cells")
            check_shape("a sample's cells", cells.shape, ("n", 3))
            centres.append(torch.tensor(cells * self.settings["voxel_size"], dtype=torch.float32))
        return centres

    def _columns(self, given: Given) -> Columns:
        voxel_size, sides = self.settings["voxel_size"], self.settings["grid_sides"]
        if given.name:
            return read_shape(voxel_size, given_records({"shape": given}, 0), 0)
        array = as_array(given.content, "A shape")
        with reading(given.origin):
            if array.ndim != 3:
                return columns_of_shape(voxel_size, Cloud(array))
            check_shape("the grid", array.shape, sides or ("D", "H", "W"))
            if voxel_size < 2 / max(*array.shape, 1) * (1 - 1e-6):
                raise DataError(f"The grid is too coarse. Expected {2 / voxel_size:.0f} or more cells a side.")
            points = grid_points(array, voxel_size, "The given grid")
            if isinstance(points, DataError):
                raise points
            return columns_of_points(voxel_size, points)

    def _shift(self, translation: Any) -> np.ndarray:
        values = as_array(translation, "The translation").ravel()
        check_shape("the translation", values.shape, (3,))
        with reading("the given translation"):
            shift = checked_points(values[None])
            check_reach(shift, self.settings["voxel_size"])
        return shift
