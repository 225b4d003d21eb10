"""The DataModule for point clouds."""

from dataclasses import replace
from typing import Any, Literal

from feedline.datamodule import DataModule
from feedline.datamodules.point_clouds.augmentation import Augmentation
from feedline.datamodules.point_clouds.dataset import PointCloudDataset
from feedline.datamodules.point_clouds.packing import pack_shapes
from feedline.datamodules.point_clouds.preview import preview_clouds
from feedline.datasets.sources import PathListSource, PathListSources, role_of
from feedline.errors import ConfigError
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.shapes.schema import ShapeSchema, check_labelled
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.util.arguments import number_from_zero, one_of, scale_range, whole_number

MOST_POINTS = 2**22
_MOST_SCALE = 1000


class PointCloudDataModule(DataModule):
    """A fixed number of points from each mesh or point cloud, drawn anew in every training epoch.

    A batch holds `index`, `points` (float32 [B, N, 3]) and `name`, with `normals` on request and `label` where the
    shapes have classes. `pack` is True by default, and with False the parsed shapes stay in memory.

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
        labelled: Whether batches have `label`. By default, if the shapes have classes.
    """

    batch_settings = (*DataModule.batch_settings, "points", "normals", "unit_ball")
    fixed_settings = ("unit_ball",)
    adjustable_settings = ("points", "normals")
    schema = ShapeSchema()
    default_pack = True
    reading_arguments = ("pack",)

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
        self.labelled = labelled
        if self.points > MOST_POINTS:
            raise ConfigError(f"points={self.points:,} is above the limit of {MOST_POINTS:,}.")
        if jitter is True:
            raise ConfigError("jitter is the noise's standard deviation, such as 0.01, and not True.")
        if rotate and up is None:
            raise ConfigError(
                "rotate turns shapes about the axis that points up, which files do not store. Set up='z' for "
                "ModelNet's meshes, or up='y' for ShapeNet and ModelNet's HDF5 copy. `feedline inspect` draws each."
            )

    def request_for(self, split: str) -> Request:
        return replace(super().request_for(split), labelled=self.labelled)

    def open_records(self, records: Records, split: str) -> PointCloudDataset:
        check_labelled(records, self.labelled, role_of(split))
        return PointCloudDataset(
            records=records,
            pack=pack_shapes(records, self.packing, self.workers, normals=self.normals, unit_ball=self.unit_ball),
            points=self.points,
            normals=self.normals,
            augmentation=self.augmentation,
            evaluation_seed=self.split_seed,
        )

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_clouds(batch, self.up, self._class_vocabulary() or Vocabulary([]))
