"""The DataModule for point clouds."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from feedline.datamodule import DataModule
from feedline.datamodules.point_clouds.augmentation import Augmentation
from feedline.datamodules.point_clouds.dataset import PointCloudDataset
from feedline.datamodules.point_clouds.finding import find_shapes
from feedline.datamodules.point_clouds.packing import pack_shapes
from feedline.datamodules.point_clouds.preview import preview_clouds
from feedline.datasets.sources import PathListSource, PathListSources, for_split, role_of
from feedline.errors import ConfigError
from feedline.layouts.shapes.classes import check_labelled
from feedline.layouts.shapes.files import FolderShapes
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds
from feedline.layouts.split_names import Wanted
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.util.arguments import distinct_names, number_from_zero, one_of, scale_range, whole_number

MOST_POINTS = 2**22
_MOST_SCALE = 1000


class PointCloudDataModule(DataModule):
    """A fixed number of points from each mesh or point cloud, drawn anew in every training epoch.

    A batch holds `index`, `points` (float32 [B, N, 3]) and `name`, with `normals` on request and `label` where the
    shapes have classes.

    Args:
        train: A folder of meshes or clouds such as ModelNet's root, a list of their names, or HDF5 files.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        points: How many to take from each shape.
        normals: Also serve each point's unit normal: its triangle's, or the one that a cloud stores.
        rotate: Turn each training shape about `up`: by any angle if True, or by up to this many degrees either way.
        jitter: The standard deviation of the Gaussian noise on each training coordinate.
        rescale: The least and most zoom of a training shape.
        up: The axis that points up. Files do not say, so `rotate` needs it.
        unit_ball: Centre each shape and put its farthest point at distance 1. By default meshes only.
        splits: Which of a source's named splits to take, such as {"val": "test"}. By default the argument's own.
        classes: The class names in the order of their numbers. By default the training source's.
        labelled: Whether batches have `label`. By default, if the shapes have classes.
    """

    batch_settings = (*DataModule.batch_settings, "points", "normals", "unit_ball")

    def __init__(
        self,
        *,
        train: PathListSource = None,
        val: PathListSources = None,
        test: PathListSources = None,
        predict: PathListSources = None,
        points: int = 1024,
        normals: bool = False,
        rotate: bool | float = False,
        jitter: float = 0,
        rescale: tuple[float, float] | None = None,
        up: Literal["x", "y", "z"] | None = None,
        unit_ball: bool | None = None,
        splits: dict[str, str] | None = None,
        classes: Sequence[str] | None = None,
        labelled: bool | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.points, self.normals = whole_number("points", points, minimum=1), bool(normals)
        self.up, self.unit_ball = (
            one_of("up", up, ("x", "y", "z", None)),
            one_of("unit_ball", unit_ball, (None, True, False)),
        )
        self.augmentation = Augmentation(
            degrees=180 if rotate is True else number_from_zero("rotate", rotate),
            up=up or "z",
            rescale=scale_range("rescale", rescale, _MOST_SCALE),
            jitter=number_from_zero("jitter", jitter),
        )
        self.labelled, self._given_classes = labelled, distinct_names("classes", classes)
        self._split_names = self.sources.checked_by_split("splits", splits or {})
        if self.points > MOST_POINTS:
            raise ConfigError(f"points={self.points:,} is above the limit of {MOST_POINTS:,}.")
        if jitter is True:
            raise ConfigError("jitter is the noise's standard deviation, such as 0.01, and not True.")
        if rotate and up is None:
            raise ConfigError(
                "rotate turns shapes about the axis that points up, which files do not store. Set up='z' for "
                "ModelNet's meshes, or up='y' for ShapeNet and ModelNet's HDF5 copy. `feedline inspect` draws each."
            )

    def open_split(self, split: str) -> PointCloudDataset:
        source, shapes = self.sources[split], self._find(split)
        check_labelled(shapes.labelling, self.labelled, source)
        if labelling := shapes.labelling:
            classes = self._given_classes or (None if split == "train" else self._trained_classes())
            labelling = (
                labelling.in_numbers_of(classes)
                if role_of(split) == "predict"
                else labelling.checked_against(classes, shapes.names, source)
            )
        return PointCloudDataset(
            names=np.array(shapes.names),
            labelling=labelling,
            pack=pack_shapes(
                shapes, source, self.cache_dir, self.workers, normals=self.normals, unit_ball=self.unit_ball
            ),
            points=self.points,
            normals=self.normals,
            augmentation=self.augmentation,
            evaluation_seed=self.split_seed,
        )

    def describe_batches(self) -> dict[str, Any]:
        return super().describe_batches() | ({"classes": self.classes} if self.open_splits.opened else {})

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_clouds(batch, self.up, self._class_vocabulary() or Vocabulary([]))

    def _class_vocabulary(self) -> Vocabulary | None:
        labelling = self.opened_datasets()[0].labelling
        return Vocabulary(labelling.classes) if labelling and labelling.classes else None

    def _trained_classes(self) -> list[str] | None:
        labelling = self._find("train").labelling if self.sources.splits("train") else None
        return labelling.classes if labelling else None

    def _find(self, split: str) -> FolderShapes | HDF5Clouds:
        wanted = Wanted(role_of(split), for_split(split, self._split_names))
        return find_shapes(self.sources[split], wanted, labelled=self.labelled is not False)
