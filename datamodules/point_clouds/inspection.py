"""`feedline inspect` for shapes that have classes."""

from typing import Any

import numpy as np

from feedline.datamodules.point_clouds.datamodule import PointCloudDataModule
from feedline.errors import ConfigError, DataError, listed
from feedline.inspection import Report, Source, preview_of, spread
from feedline.layouts.records import Records
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds
from feedline.previews.sheets import MOST_SHOWN
from feedline.storage.array_files import HDF5_SUFFIXES
from feedline.util.indices import evenly_spaced

DESCRIPTION = "3D shapes in class folders, or HDF5 files of point clouds"


def recognises(source: Source) -> bool:
    """Shapes without classes are left to the voxels, whose example needs none."""
    if not source.holds(PointCloudDataModule.schema):
        return False
    records = _records(source)
    return bool(records.labels and np.ptp(records.labels.values) and 2 * len(records.unlabelled) < len(records))


def recognises_hdf5(source: Source) -> bool:
    is_list = source.entry.is_file and any(suffix in source.start for suffix in HDF5_SUFFIXES)
    try:
        is_hdf5 = is_list or (source.entry.is_folder and source.listing.count(HDF5_SUFFIXES))
        return bool(is_hdf5 or source.entry.suffix in HDF5_SUFFIXES) and isinstance(_records(source).main, HDF5Clouds)
    except (DataError, ConfigError):  # the source whose file it is says what is wrong
        return False


def inspect(source: Source) -> Report:
    """Reads every training shape whatever `--sample` says, since training needs the same pack."""
    arguments = source.splits(PointCloudDataModule, points=1024)
    data = source.opened(PointCloudDataModule, **arguments)
    train: Any = data.dataset("train")
    columns, sound = train.dataset.pack.columns, train.all_stored_positions()
    points = np.diff(columns["points"].offsets)[sound]
    faces = np.diff(columns["faces"].offsets)[sound] if "faces" in columns else np.zeros(len(sound))
    measured = map(columns["points"].of, sound[evenly_spaced(len(sound), 256)])
    reach = max(np.linalg.norm(shape.astype(np.float64), axis=1).max() for shape in measured)

    facts = {"shapes": f"{len(train.dataset):,}", "distance from the origin": f"up to {reach:.3g}"}
    if faces.any():
        facts["triangles of a mesh"] = spread(faces[faces > 0])
    if faces.all():
        facts["distance from the origin"] += ", as meshes are put in the unit ball"
    else:
        facts["points of a cloud"] = spread(points[faces == 0])
    facts["up"] = "not stored. Set `up` to the axis whose row of the preview is upright, and `rotate` can then be used"
    if data.classes:
        facts["classes"] = f"{len(data.classes):,}: {listed(data.classes)}"
    if not 0.1 < reach < 4:
        arguments["unit_ball"] = True
    return Report(
        facts=facts,
        datamodule=PointCloudDataModule,
        arguments=arguments | {"jitter": 0.01, "rescale": [0.8, 1.25]},
        preview=preview_of(data, MOST_SHOWN // 2),
        model="pointnet.PointNet",
        class_count_argument="class_count",
    )


def _records(source: Source) -> Records:
    return PointCloudDataModule(**source.training(PointCloudDataModule)).found("train")
