"""`feedline inspect` for shapes that have classes."""

from pathlib import Path
from typing import Any

import numpy as np

from feedline.datamodules.point_clouds.datamodule import PointCloudDataModule
from feedline.datamodules.point_clouds.dataset import PointCloudDataset
from feedline.datamodules.point_clouds.preview import preview_clouds
from feedline.errors import ConfigError, DataError, listed
from feedline.inspection import Report, own_splits, spread
from feedline.layouts.shapes.files import SHAPE_SUFFIXES
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds
from feedline.layouts.vocabulary import Vocabulary
from feedline.previews.sheets import MOST_SHOWN
from feedline.storage import open_source
from feedline.storage.array_files import HDF5_SUFFIXES
from feedline.storage.entries import Entry
from feedline.storage.listing import list_files
from feedline.storage.patterns import expand
from feedline.util.indices import evenly_spaced

DESCRIPTION = "3D shapes in class folders, or HDF5 files of point clouds"


def recognises(source: Entry) -> bool:
    """Shapes without classes are left to the voxels, whose example needs none."""
    if not source.is_folder or not list_files(source, None).count(SHAPE_SUFFIXES):
        return False
    records = PointCloudDataModule(train=str(source.path)).found("train")
    return bool(records.labels and len(records.labels.vocabulary.names) > 1 and not records.unlabelled)


def recognises_hdf5(source: Any) -> bool:
    """Of a path or a pattern. Robot demonstrations come in the same container."""
    try:
        first = open_source(expand(source)[0])
        if first.is_folder and not list_files(first, None).count(HDF5_SUFFIXES):
            return False
        return isinstance(PointCloudDataModule(train=source).found("train").main, HDF5Clouds)
    except (DataError, ConfigError):  # the source whose file it is says what is wrong
        return False


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """Reads every training shape whatever `most_records` says, since training needs the same pack."""
    data = PointCloudDataModule(train=str(path), num_workers=workers)
    dataset: Any = data.open_split("train")
    damaged, columns, labelling = dataset.known_damage(), dataset.pack.columns, dataset.records.labels
    if not len(sound := np.setdiff1d(np.arange(len(dataset)), list(damaged))):
        raise DataError(next(iter(damaged.values())))
    faces = np.diff(columns["faces"].offsets)[sound] if "faces" in columns else np.zeros(len(sound))
    points, reach = np.diff(columns["points"].offsets)[sound], _reach(dataset, sound)
    facts = {"shapes": f"{len(dataset):,}"}
    facts |= {"triangles of a mesh": spread(faces[faces > 0])} if faces.any() else {}
    facts |= {"points of a cloud": spread(points[faces == 0])} if not faces.all() else {}
    facts["distance from the origin"] = f"up to {reach:.3g}" + ", as meshes are put in the unit ball" * bool(
        faces.all()
    )
    facts["up"] = "not stored. Set `up` to the axis whose row of the preview is upright, and `rotate` can then be used"

    arguments: dict[str, Any] = {"train": str(path), **_validation(path, len(sound)), "points": 1024}
    arguments |= {} if 0.1 < reach < 4 else {"unit_ball": True}
    arguments |= {"jitter": 0.01, "rescale": [0.8, 1.25]} | ({"on_error": "skip"} if damaged else {})
    model = {}
    if labelling:
        count = len(data.classes or ()) or int(labelling.values.max()) + 1
        facts["classes"] = f"{count:,}" + (f": {listed(data.classes)}" if data.classes else "")
        model = {"class_path": "feedline.examples.pointnet.PointNet", "init_args": {"class_count": count}}
    shown = dataset.build(sound[evenly_spaced(len(sound), MOST_SHOWN // 2)], None)
    preview = preview_clouds(shown, None, Vocabulary(data.classes or [])) or {}
    return Report(
        facts=facts,
        damaged=list(damaged.values()),
        datamodule=PointCloudDataModule,
        arguments=arguments,
        preview=preview,
        model=model,
    )


def _reach(dataset: PointCloudDataset, sound: np.ndarray) -> float:
    shapes = map(dataset.pack.columns["points"].of, sound[evenly_spaced(len(sound), 256)])
    return max(float(np.linalg.norm(points.astype(np.float64), axis=1).max()) for points in shapes)


def _validation(path: Path, count: int) -> dict[str, Any]:
    """The source's own validation split, or else a held-out share. Its test split is kept for testing."""
    held = own_splits(PointCloudDataModule, str(path))
    return held if "val" in held or count < 10 else {"val_fraction": 0.1} | held
