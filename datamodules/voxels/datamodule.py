"""The DataModule for 3D shapes."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from feedline.collates import ragged_collate
from feedline.datamodule import DataModule
from feedline.datamodules.voxels.dataset import PartialViews, VoxelDataset
from feedline.datamodules.voxels.grids import GridFile
from feedline.datamodules.voxels.packing import pack_shapes
from feedline.datamodules.voxels.preview import preview_shapes
from feedline.datamodules.voxels.processor import VoxelProcessor
from feedline.datamodules.voxels.schema import VoxelSchema, check_targets
from feedline.datasets.sources import PathListSource, PathListSources, role_of
from feedline.errors import ConfigError, DataError
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.shapes.schema import check_labelled
from feedline.media import Media
from feedline.util.arguments import as_path, one_of, positive_number, whole_number
from feedline.util.indices import evenly_spaced

DEFAULT_VOXEL_SIZE = 1 / 32

_USUAL_RADIUS = 0.5


class OtherUnitsError(ConfigError):
    """The default lengths do not suit the points."""


class VoxelDataModule(DataModule):
    """3D shapes as occupied cells, each with a partial view to complete.

    A batch holds `index`, `state` and `target` (`Ragged` int32 [n, 3]) and `name` (a list). Where target
    files store features, it also holds `target_feat`, and zeros as `state_feat` (`Ragged` float32 [n, F]).
    Shapes in class folders, and HDF5 clouds, have a `label`. `pack` is True by default, and with False the parsed
    shapes stay in memory.

    Args:
        train: A folder of meshes or point clouds, a name list beside one, HDF5 clouds, or a file of occupancy grids.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        voxel_size: A cell's side. Meshes and grids span -1 to 1. By default a grid's own cells, else 1/32.
        sphere_radius: A view holds the points closer than this to one of its centres.
        max_sphere_centers: A view has from one to this many centres, picked from the surface.
        surface_count: A view holds at most this many points before it is voxelised.
        targets: The root of stored target files. By default the target is the voxelised surface.
        features: Serve the target files' features.
        obj_min_rate: Which stored input of a room to evaluate on, where there are several.
        unique: Leave out shapes whose target equals an earlier one's, so that none is also held out.
        up: The axis that points up in previews. ModelNet's is "z".
        labelled: Whether batches have `label`. By default, if the shapes have classes.
    """

    schema = VoxelSchema()
    processor_class = VoxelProcessor
    default_pack = True
    reading_arguments = ("pack",)
    batch_settings = (
        *DataModule.batch_settings,
        "voxel_size",
        "sphere_radius",
        "max_sphere_centers",
        "surface_count",
        "targets",
        "features",
        "obj_min_rate",
        "unique",
    )
    fixed_settings = ("voxel_size", "features")
    adjustable_settings = ("sphere_radius", "max_sphere_centers", "surface_count", "unique")

    def __init__(
        self,
        *,
        train: PathListSource = None,
        val: PathListSources = None,
        test: PathListSources = None,
        predict: PathListSources = None,
        voxel_size: float | None = None,
        sphere_radius: float = _USUAL_RADIUS,
        max_sphere_centers: int = 1,
        surface_count: int = 1024,
        targets: str | os.PathLike | None = None,
        features: bool = True,
        obj_min_rate: float | None = None,
        unique: bool = False,
        up: Literal["x", "y", "z"] = "y",
        labelled: bool | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.voxel_size = None if voxel_size is None else positive_number("voxel_size", voxel_size)
        self.views = PartialViews(
            radius=positive_number("sphere_radius", sphere_radius),
            most_centers=whole_number("max_sphere_centers", max_sphere_centers, minimum=1),
            count=whole_number("surface_count", surface_count, minimum=1),
            evaluation_seed=self.split_seed,
        )
        self.targets = None if targets is None else as_path(targets)
        self.features, self.obj_min_rate, self.unique = features, obj_min_rate, unique
        self.up = one_of("up", up, ("x", "y", "z"))
        self.labelled = labelled

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return ragged_collate

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_shapes(batch, self.up)

    def request_for(self, split: str) -> Request:
        schema = VoxelSchema(targets=self.targets, obj_min_rate=self.obj_min_rate)
        return replace(super().request_for(split), schema=schema, labelled=self.labelled)

    def open_records(self, records: Records, split: str) -> VoxelDataset:
        check_labelled(records, self.labelled, role_of(split))
        if self.targets is not None:
            check_targets(records)
        voxel_size = self.voxel_size or (
            records.main.cell_size if isinstance(records.main, GridFile) else DEFAULT_VOXEL_SIZE
        )
        pack = pack_shapes(records, voxel_size, self.packing, self.workers, [str(self.targets), self.obj_min_rate])
        features = pack.columns.get("target_feat")
        if self.features and features and len(features.rows) != len(pack.columns["target"].rows):
            raise DataError(f"Only some target files of {records} hold 'feat'. Set features=False.")
        return VoxelDataset(
            records=records,
            pack=pack,
            voxel_size=voxel_size,
            views=self.views,
            features=self.features,
            unique=self.unique,
        )

    def describe_processing(self, dataset: VoxelDataset | None) -> dict[str, Any]:
        saved = self.saved_processing
        if dataset is not None:
            features = dataset.pack.columns.get("target_feat") if self.features else None
            files = dataset.records.main
            learned = {
                "voxel_size": dataset.voxel_size,
                "grid_sides": list(files.sides) if isinstance(files, GridFile) else None,
                "feature_width": features.rows.shape[1] if features else saved.get("feature_width", 0),
            }
        elif saved:
            learned = {name: saved[name] for name in ("voxel_size", "grid_sides", "feature_width")}
        else:
            self._refuse_unknown_cells()
            learned = {"voxel_size": self.voxel_size or DEFAULT_VOXEL_SIZE, "grid_sides": None, "feature_width": 0}
        return learned | {
            "sphere_radius": self.views.radius,
            "max_sphere_centers": self.views.most_centers,
            "surface_count": self.views.count,
            "has_stored_targets": self.targets is not None or saved.get("has_stored_targets", False),
        }

    def _refuse_unknown_cells(self) -> None:
        """Refuses a checkpoint from before processors that lacks the size of the cells, if its data is not at hand."""
        source = str(self.hparams.get("train")).lower()
        if self.voxel_size is None and (source == "none" or source.endswith((".npy", ".npy.gz"))):
            lacking = "the size of its grids' cells"
        elif self.targets is not None and self.features:
            lacking = "the width of its targets' features"
        else:
            return
        raise ConfigError(
            f"The checkpoint does not hold {lacking}. Make the DataModule again with its data, and call its "
            "processor()."
        )

    def finish_dataset(self, dataset: VoxelDataset, role: str) -> None:
        sizes = {opened.voxel_size for opened in self.opened_datasets()}
        if len(sizes) > 1:
            raise ConfigError(f"The sources have different voxel sizes by default, {sorted(sizes)}. Set voxel_size.")
        sound = np.setdiff1d(np.arange(len(dataset)), list(dataset.known_damage()))
        sample = dataset.build(sound[evenly_spaced(len(sound), 8)], None)
        if (sample["state"].counts == 1).all() and np.diff(dataset.pack.columns["surface"].offsets).max() >= 100:
            problem = (
                f"Views of '{role}' hold a single cell. voxel_size={dataset.voxel_size:g} and sphere_radius="
                f"{self.views.radius:g} are lengths in the units of the points."
            )
            if self.voxel_size is None and self.views.radius == _USUAL_RADIUS:
                raise OtherUnitsError(f"{problem} Set voxel_size and sphere_radius. `feedline inspect` suggests both.")
            warnings.warn(f"{problem} Check them against the data.", stacklevel=2)
