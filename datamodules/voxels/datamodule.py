"""The DataModule for 3D shapes."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal

import numpy as np

from feedline.collates import ragged_collate
from feedline.datamodule import DataModule
from feedline.datamodules.voxels.dataset import Views, VoxelDataset
from feedline.datamodules.voxels.grids import GridFile, is_array_file
from feedline.datamodules.voxels.layouts import find_shapes
from feedline.datamodules.voxels.packing import pack_clouds, pack_grids, pack_shapes
from feedline.datamodules.voxels.preview import preview_shapes
from feedline.datasets.sources import PathSource, PathSources, for_split, role_of
from feedline.errors import ConfigError, DataError
from feedline.layouts.shapes.classes import Labelling, check_labelled
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds, hdf5_files
from feedline.layouts.split_names import Wanted
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.storage import open_source
from feedline.storage.cache.packs import Pack
from feedline.storage.entries import Entry
from feedline.util.arguments import as_path, distinct_names, one_of, positive_number, whole_number
from feedline.util.indices import evenly_spaced

DEFAULT_VOXEL_SIZE = 1 / 32


class VoxelDataModule(DataModule):
    """3D shapes as occupied cells, each with a partial view to complete.

    A batch holds `index`, `state` and `target` (`Ragged` int32 [n, 3]) and `name` (a list). Where target
    files store features, it also holds `target_feat`, and zeros as `state_feat` (`Ragged` float32 [n, F]).
    Shapes in class folders, and HDF5 clouds, have a `label`.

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
        splits: Which of a source's named splits to take, such as {"val": "test"}. By default the argument's own.
        classes: The class names in the order of their numbers. By default the training source's.
        labelled: Whether batches have `label`. By default, if the shapes have classes.
    """

    _later_defaults: ClassVar[dict[str, Any]] = {"splits": None, "labelled": None}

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

    def __init__(
        self,
        *,
        train: PathSource = None,
        val: PathSources = None,
        test: PathSources = None,
        predict: PathSources = None,
        voxel_size: float | None = None,
        sphere_radius: float = 0.5,
        max_sphere_centers: int = 1,
        surface_count: int = 1024,
        targets: str | os.PathLike | None = None,
        features: bool = True,
        obj_min_rate: float | None = None,
        unique: bool = False,
        up: Literal["x", "y", "z"] = "y",
        splits: dict[str, str] | None = None,
        classes: Sequence[str] | None = None,
        labelled: bool | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.voxel_size = None if voxel_size is None else positive_number("voxel_size", voxel_size)
        self.views = Views(
            radius=positive_number("sphere_radius", sphere_radius),
            most_centers=whole_number("max_sphere_centers", max_sphere_centers, minimum=1),
            count=whole_number("surface_count", surface_count, minimum=1),
            evaluation_seed=self.split_seed,
        )
        self.targets = None if targets is None else as_path(targets)
        self.features, self.obj_min_rate, self.unique = features, obj_min_rate, unique
        self.up = one_of("up", up, ("x", "y", "z"))
        self._split_names = self.sources.checked_by_split("splits", splits or {})
        self._given_classes, self._labelled = distinct_names("classes", classes), labelled
        self._opening = "train"

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return ragged_collate

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_shapes(batch, self.up)

    def open_split(self, split: str) -> VoxelDataset:
        self._opening = split  # subclasses override open_dataset, which is given the source alone
        dataset = self.open_dataset(self.sources[split])
        if labelling := getattr(dataset, "labelling", None):
            classes = self._given_classes or (None if split == "train" else self._trained_classes())
            is_asked = self._given_classes is not None and role_of(split) != "predict"
            dataset.labelling = (
                labelling.checked_against(classes, dataset.names.tolist(), self.sources[split])
                if is_asked
                else labelling.in_numbers_of(classes)
            )
        return dataset

    def open_dataset(self, source: Any) -> VoxelDataset:
        entry = open_source(source)
        pack, voxel_size, names, labelling = self._pack(entry, self._wanted(self._opening))
        check_labelled(labelling, self._labelled, entry)
        features = pack.columns.get("target_feat")
        if self.features and features and len(features.rows) != len(pack.columns["target"].rows):
            raise DataError(f"Only some target files of {entry} hold 'feat'. Set features=False.")
        return VoxelDataset(
            names=np.array(names),
            pack=pack,
            voxel_size=voxel_size,
            views=self.views,
            features=self.features,
            unique=self.unique,
            labelling=None if self._labelled is False else labelling,
        )

    def finish_dataset(self, dataset: VoxelDataset, role: str) -> None:
        sizes = {opened.voxel_size for opened in self.opened_datasets()}
        if len(sizes) > 1:
            raise ConfigError(f"The sources have different voxel sizes by default, {sorted(sizes)}. Set voxel_size.")
        sound = np.setdiff1d(np.arange(len(dataset)), list(dataset.known_damage()))
        sample = dataset.build(sound[evenly_spaced(len(sound), 8)], None)
        if (sample["state"].counts == 1).all() and np.diff(dataset.pack.columns["surface"].offsets).max() >= 100:
            warnings.warn(
                f"Views of '{role}' hold a single cell. voxel_size={dataset.voxel_size:g} and sphere_radius="
                f"{self.views.radius:g} are lengths in the units of the points: check them against the data.",
                stacklevel=2,
            )

    def _pack(self, source: Entry, wanted: Wanted) -> tuple[Pack, float, list[str], Labelling | None]:
        """With its voxel size, and its shapes' names and labels."""
        voxel_size, files = self.voxel_size or DEFAULT_VOXEL_SIZE, hdf5_files(source, wanted)
        if self.targets is not None and (files or is_array_file(source)):
            holds = "holds HDF5 clouds" if files else "is a file of grids"
            raise ConfigError(f"targets belongs to folders and name lists, but {source} {holds}.")
        if files:
            clouds = HDF5Clouds(files, labelled=self._labelled is not False)
            return pack_clouds(clouds, voxel_size, self.cache_dir), voxel_size, clouds.names, clouds.labelling
        if is_array_file(source):
            wanted.refuse_name(source)
            grids, stem = GridFile(source), source.name[: source.name.lower().rindex(".npy")]
            pack = pack_grids(grids, voxel_size := self.voxel_size or grids.cell_size, self.cache_dir)
            return pack, voxel_size, [f"{stem}_{number}" for number in range(pack.size)], None
        shapes, labelling, split = find_shapes(source, wanted, self.targets, self.obj_min_rate)
        chosen = [str(source), str(self.targets), self.obj_min_rate, split]
        pack = pack_shapes(shapes, voxel_size, self.cache_dir, self.workers, chosen)
        return pack, voxel_size, [shape.name for shape in shapes], labelling

    def _trained_classes(self) -> list[str] | None:
        """From the names alone, and only if they are there: evaluation does not need the training data."""
        if not self.sources.splits("train"):
            return None
        labelling = None
        with suppress(DataError, ConfigError):
            source, wanted = open_source(self.sources["train"]), self._wanted("train")
            files = hdf5_files(source, wanted)
            labelling = (
                HDF5Clouds(files, labelled=True).labelling if files else find_shapes(source, wanted, None, None)[1]
            )
        return labelling.classes if labelling else None

    def _wanted(self, split: str) -> Wanted:
        return Wanted(role_of(split), for_split(split, self._split_names))

    def _class_vocabulary(self) -> Vocabulary | None:
        labelling = getattr(self.opened_datasets()[0], "labelling", None)
        names = self._given_classes or (labelling and labelling.classes)
        return Vocabulary(names) if names else None
