"""`feedline inspect` for shapes that have classes, and for clouds whose points have labels or features."""

from collections import Counter
from typing import Any

import numpy as np

from feedline.codecs.surfaces import Mesh
from feedline.datamodules.point_clouds.datamodule import PointCloudDataModule
from feedline.datamodules.point_clouds.point_values import label_name
from feedline.errors import ConfigError, DataError, listed
from feedline.inspection import Report, Source, preview_of, spread, tally
from feedline.layouts.records import Records
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds
from feedline.layouts.shapes.parsing import read_shape
from feedline.layouts.shapes.text_sets import is_text_set
from feedline.previews.sheets import MOST_SHOWN
from feedline.storage.array_files import HDF5_SUFFIXES
from feedline.storage.failures import reading, result_or_damage
from feedline.util.indices import evenly_spaced

DESCRIPTION = "3D shapes in class folders, labelled point clouds, LiDAR scans, or HDF5 files of point clouds"

_MOST_PROBED = 4
_MOST_PARTS = 4096
_MAP_COORDINATE = 2**18


def recognises(source: Source) -> bool:
    """Bare shapes without classes are left to the voxels, whose example needs none."""
    if _scan_fields(source) or (source.entry.is_folder and is_text_set(source.listing)):
        return True
    if not source.holds(PointCloudDataModule.schema):
        return False
    records = _records(source)
    if records.labels and np.ptp(records.labels.values) and 2 * len(records.unlabelled) < len(records):
        return True
    probed = evenly_spaced(len(records), _MOST_PROBED).tolist()
    return any(result_or_damage(_suits_no_voxels, records, row) is True for row in probed)


def recognises_hdf5(source: Source) -> bool:
    is_list = source.entry.is_file and any(suffix in source.start for suffix in HDF5_SUFFIXES)
    try:
        is_hdf5 = is_list or (source.entry.is_folder and source.listing.count(HDF5_SUFFIXES))
        return bool(is_hdf5 or source.entry.suffix in HDF5_SUFFIXES) and isinstance(
            _records(source).main.locate(0)[0], HDF5Clouds
        )
    except (DataError, ConfigError):  # the source whose file it is says what is wrong
        return False


def inspect(source: Source) -> Report:
    """Reads every training shape whatever `--sample` says, since training needs the same pack."""
    arguments = source.splits(PointCloudDataModule, points=1024, **_scan_fields(source))
    _drop_absent_splits(arguments, source)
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
    if "fields" in arguments:
        facts["fields"] = f"not stored, and taken from the files' names to be {', '.join(arguments['fields'])}"
    if data.feature_names:
        facts["features"] = listed(data.feature_names)
    if "origin" in columns:
        facts["distance from the origin"] += f", once {len(columns['origin'].rows):,} far shape(s) are moved to it"
    is_scene = train.dataset.has_point_labels or "fields" in arguments  # whose units mean something
    if not is_scene and not 0.1 < reach < 4:
        arguments["unit_ball"] = True
    report = Report(
        facts=facts,
        datamodule=PointCloudDataModule,
        arguments=arguments | {"jitter": 0.01, "rescale": [0.8, 1.25]},
        preview=preview_of(data, MOST_SHOWN // 2),
        model="pointnet.PointNet",
        class_count_argument="class_count",
    )
    if train.dataset.has_point_labels:
        counts: Counter[int] = Counter()
        for shape in sound:
            numbers, times = np.unique(columns["point_label"].of(shape), return_counts=True)
            counts.update(dict(zip(numbers.tolist(), times.tolist(), strict=True)))
        facts["point labels"] = f"{len(counts):,} from {min(counts)} to {max(counts)}: {tally(counts)}"
        report.class_count_argument = None
        report.model = "pointnet.PointNetSegmenter" if 0 <= max(counts) < _MOST_PARTS else None
        report.model_arguments = {"label_count": max(counts) + 1, "feature_count": len(data.feature_names)}
    return report


def _drop_absent_splits(arguments: dict[str, Any], source: Source) -> None:
    """Drops the splits whose list names only shapes that are not there, as in a part of a set."""
    data = PointCloudDataModule(**arguments)
    for role in ("val", "test"):
        if role in arguments and len(data.found(role).flaws) == len(data.found(role)):
            source.warnings.append(f"The '{role}' split is not used. {data.found(role).flaws[0]}")
            del arguments[role]


def _scan_fields(source: Source) -> dict[str, list[str]]:
    """The argument `fields`, where scans are named as nuScenes' or KITTI's are."""
    for path in source.listing.paths((".bin",)):
        if path.endswith(".pcd.bin"):
            return {"fields": ["x", "y", "z", "intensity", "ring"]}
        if source.listing.file(path).path.parent.name == "velodyne":
            return {"fields": ["x", "y", "z", "intensity"]}
    return {}


def _suits_no_voxels(records: Records, row: int) -> bool:
    """Whether a shape has labelled points, or lies in map coordinates."""
    with reading(records.main.describe(row)):
        shape = read_shape(records, row)
        if isinstance(shape, Mesh):
            return bool(label_name(shape.values, True) or label_name(shape.face_values, True))
        return bool(label_name(shape.values, True) or (abs(shape.points[:, :3]) > _MAP_COORDINATE).any())


def _records(source: Source) -> Records:
    return PointCloudDataModule(**source.training(PointCloudDataModule)).found("train")
