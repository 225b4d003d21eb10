"""The DataModule for point clouds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.point_clouds.augmentation import CloudAugmentation
from feedline.datamodules.point_clouds.dataset import PointCloudDataset
from feedline.datamodules.point_clouds.packing import Contents, pack_shapes
from feedline.datamodules.point_clouds.point_values import has_point_labels, shared_features
from feedline.datamodules.point_clouds.preview import preview_clouds
from feedline.datamodules.point_clouds.processor import PointCloudProcessor
from feedline.datasets.sources import PathListSource, PathListSources, role_of
from feedline.errors import ConfigError, DataError
from feedline.layouts.finding import find_records
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.shapes.label_files import LABELS
from feedline.layouts.shapes.schema import ShapeSchema, check_labelled
from feedline.layouts.shapes.text_sets import TextClouds
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.storage.columns import ColumnStorage
from feedline.util.arguments import distinct_names, number_from_zero, one_of, scale_range, whole_number

MOST_POINTS = 2**22
_MOST_SCALE = 1000


class PointCloudDataModule(DataModule):
    """A fixed number of points from each mesh or point cloud, drawn anew in every training epoch.

    A batch holds `index`, `points` (float32 [B, N, 3]) and `name`, with `normals` on request and `label` where the
    shapes have classes. Clouds add `point_index`, and where their files have them, `point_label` (int64 [B, N]) and
    `features` (float32 [B, N, F]). `columns={"point_label": NAME}` names the labels' field, and None leaves them
    out. `pack` is True by default, and with False the parsed shapes stay in memory.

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
        fields: The columns of files that have no header, such as ("x", "y", "z", "intensity") for KITTI's scans.
        features: The fields that `features` holds, in this order. By default all but coordinates, normals and labels,
            and those that float32 cannot hold.
        point_index: Serve each point's row in its file.
        recentre: Move a shape that lies far out, as in map coordinates, to the origin, and serve the shift as `origin`.
    """

    batch_settings = (*DataModule.batch_settings, "points", "normals", "unit_ball", "fields")
    fixed_settings = ("unit_ball",)
    adjustable_settings = ("points", "normals", "fields")
    earlier_defaults: Mapping[str, Any] = {"features": [], "point_index": False, "recentre": False}
    schema = ShapeSchema()
    processor_class = PointCloudProcessor
    default_pack = True
    reading_arguments = ("pack",)
    _cached = (*DataModule._cached, "_trained_features")
    _trained_features: list[str] | None = None
    """The features that training has found, and that every other split must then have."""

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
        fields: Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        point_index: bool = True,
        recentre: bool = True,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.points, self.normals = whole_number("points", points, minimum=1), bool(normals)
        self.up, self.unit_ball = (
            one_of("up", up, ("x", "y", "z", None)),
            one_of("unit_ball", unit_ball, (None, True, False)),
        )
        self.augmentation = CloudAugmentation(
            degrees=180 if rotate is True else number_from_zero("rotate", rotate),
            up=up or "z",
            rescale=scale_range("rescale", rescale, _MOST_SCALE),
            jitter=number_from_zero("jitter", jitter),
        )
        self.labelled = labelled
        self.fields = distinct_names("fields", fields)
        self.features = [] if features in ([], ()) else distinct_names("features", features)
        self.point_index, self.recentre = bool(point_index), bool(recentre)
        if self.fields is not None and not {"x", "y", "z"} <= set(self.fields):
            raise ConfigError(f"fields names every column of a scan, with 'x', 'y' and 'z', but is {fields!r}.")
        if set(self.features or ()) & {"x", "y", "z"}:
            raise ConfigError(f"features={features!r} names a coordinate. Take those from the batch's 'points'.")
        if self.points > MOST_POINTS:
            raise ConfigError(f"points={self.points:,} is above the limit of {MOST_POINTS:,}.")
        if jitter is True:
            raise ConfigError("jitter is the noise's standard deviation, such as 0.01, and not True.")
        if rotate and up is None:
            raise ConfigError(
                "rotate turns shapes about the axis that points up, which files do not store. Set up='z' for "
                "ModelNet's meshes, or up='y' for ShapeNet and ModelNet's HDF5 copy. `feedline inspect` draws each."
            )

    @property
    def feature_names(self) -> list[str]:
        """What the last axis of `features` holds."""
        known = self._known_features()
        if known is not None:
            return known
        splits = [*self.sources.splits("train"), *self.sources.evaluated(), *self.sources.splits("predict")]
        first: Any = self.dataset(splits[0])
        return first.dataset.feature_names

    def request_for(self, split: str) -> Request:
        request = super().request_for(split)
        schema = self.schema.with_fields() if self.fields else self.schema
        schema = replace(schema, reads_point_labels=self._label() is not False)
        columns = {key: name for key, name in request.columns.items() if key != LABELS}
        request = replace(request, schema=schema, columns=columns, labelled=self.labelled)
        ending = self._label_ending()
        return _with_label_files(request, ending) if ending else request

    def find_samples(self, split: str) -> Records:
        request = self.request_for(split)
        records = find_records(self.sources[split], request)
        if self.fields and self._label() is True and records.layout == "WebDataset shards":
            labelled = _with_label_files(replace(request, may_lack_columns=True), "label")
            return find_records(self.sources[split], labelled)
        return records

    def open_records(self, records: Records, split: str) -> PointCloudDataset:
        role = role_of(split)
        check_labelled(records, self.labelled, role)
        pack, features = self._packed(records, self.features)
        if role == "train":
            self._trained_features = features
        elif features and self._known_features() is None and self.sources.splits("train"):
            with suppress(DataError):  # testing needs no training set
                self._trained_features = self._packed(self.records("train"), None)[1]
        if self._known_features() not in (None, features):
            pack, features = self._packed(records, self._known_features())
        return PointCloudDataset(
            records=records,
            pack=pack,
            points=self.points,
            normals=self.normals,
            has_point_labels=has_point_labels(pack, records, self._label_field(), may_lack=role == "predict"),
            feature_names=features,
            point_index=self.point_index,
            augmentation=self.augmentation,
            evaluation_seed=self.split_seed,
        )

    def learned(self) -> dict[str, Any]:
        return {"feature_names": self._known_features()}

    def take_learned(self, state: State) -> bool:
        saved = state.get("feature_names")
        if saved is not None and "features" in self._chosen and self.features not in (None, saved):
            raise ConfigError(f"The checkpoint was trained with features={saved}, and not {self.features}. Give those.")
        return saved not in (None, self._trained_features) and bool(self.open_splits.opened)

    def describe_processing(self, dataset: PointCloudDataset | None) -> dict[str, Any]:
        saved = self.saved_processing
        opened: list[Any] = [split.dataset for split in self.open_splits.opened.values()]
        files = dataset.records.main.locate(0)[0] if dataset is not None else None
        has_picks = saved.get("has_point_index") or any(each.has_picks for each in opened)
        return {
            "points": self.points,
            "normals": self.normals,
            "unit_ball": self.unit_ball,
            "recentre": self.recentre,
            "fields": self.fields,
            "layout_fields": list(files.fields) if isinstance(files, TextClouds) else saved.get("layout_fields"),
            "point_label": self._label_field(),
            "features": (self._known_features() or []) if dataset is None else dataset.feature_names,
            "point_index": self.point_index,
            "has_point_index": bool(self.point_index and has_picks),
            "has_origin": bool(saved.get("has_origin") or any("origin" in each.pack.columns for each in opened)),
        }

    def _known_features(self) -> list[str] | None:
        """The argument's, else the checkpoint's, else those that training has found."""
        saved = (self._checkpoint or {}).get("feature_names")
        return next((names for names in (self.features, saved, self._trained_features) if names is not None), None)

    def _label(self) -> str | bool:
        """What `columns` says of the points' labels: a field or a file's ending, True for the usual, or False."""
        return {**self._trained_columns, **self.columns}.get(LABELS, True) or False

    def _label_ending(self) -> str | None:
        label = self._label()
        return label[1:] if isinstance(label, str) and label.startswith(".") else None

    def _label_field(self) -> str | bool:
        return True if self._label_ending() else self._label()

    def _packed(self, records: Records, features: list[str] | None) -> tuple[ColumnStorage, list[str]]:
        """The pack and the names of its features, which are by default those that all its shapes have."""
        contents = Contents(
            normals=self.normals,
            unit_ball=self.unit_ball,
            recentre=self.recentre,
            fields=self.fields,
            label=self._label_field(),
            features=features,
        )
        if contents.label is False:
            records = replace(records, files={key: files for key, files in records.files.items() if key != LABELS})
        pack = pack_shapes(records, self.packing, self.workers, contents)
        shared, is_uniform = shared_features(pack, records)
        if shared and not is_uniform:
            return self._packed(records, shared)
        return pack, shared

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        names = self.feature_names if isinstance(batch, dict) and "features" in batch else []
        return preview_clouds(batch, self.up, self._class_vocabulary() or Vocabulary([]), names)


def _with_label_files(request: Request, ending: str) -> Request:
    return replace(request, columns={**request.columns, LABELS: ending}).with_other_files([LABELS])
