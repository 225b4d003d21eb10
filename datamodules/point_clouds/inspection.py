"""`feedline inspect` for shapes that have classes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from feedline.datamodules.point_clouds.datamodule import PointCloudDataModule
from feedline.datamodules.point_clouds.dataset import PointCloudDataset
from feedline.datamodules.point_clouds.finding import find_shapes
from feedline.datamodules.point_clouds.preview import preview_clouds
from feedline.errors import ConfigError, DataError, listed
from feedline.inspection import Report, spread
from feedline.layouts.shapes.files import shape_files, shapes_in
from feedline.layouts.shapes.hdf5_clouds import hdf5_files, holds_clouds
from feedline.layouts.split_names import MissingSplitError, Wanted
from feedline.layouts.vocabulary import Vocabulary
from feedline.previews.sheets import MOST_SHOWN
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.patterns import expand
from feedline.util.indices import evenly_spaced

DESCRIPTION = "3D shapes in class folders, or HDF5 files of point clouds"

_TRAIN = Wanted("train")


def recognises(source: Entry) -> bool:
    """Shapes without classes are left to the voxels, whose example needs none."""
    if not source.is_folder or not (files := shape_files(source)):
        return False
    found = shapes_in(source, files, _TRAIN)
    labelling = found.labelling
    return labelling is not None and len(labelling.classes or ()) > 1 and labelling.labels.min() >= 0


def recognises_hdf5(source: Any) -> bool:
    """Of a path or a pattern. Robot demonstrations come in the same container."""
    try:
        files = hdf5_files(open_source(expand(source)[0]), _TRAIN)
        return bool(files) and holds_clouds(files[0])
    except DataError:  # the source whose file it is says what is wrong
        return False


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """Reads every training shape whatever `most_records` says, since training needs the same pack."""
    data = PointCloudDataModule(train=str(path), num_workers=workers)
    dataset = data.open_split("train")
    damaged, columns, labelling = dataset.known_damage(), dataset.pack.columns, dataset.labelling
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
        count = len(labelling.classes or ()) or int(labelling.labels.max()) + 1
        facts["classes"] = f"{count:,}" + (f": {listed(labelling.classes)}" if labelling.classes else "")
        model = {"class_path": "feedline.examples.pointnet.PointNet", "init_args": {"class_count": count}}
    shown = dataset.build(sound[evenly_spaced(len(sound), MOST_SHOWN // 2)], None)
    preview = preview_clouds(shown, None, Vocabulary((labelling and labelling.classes) or [])) or {}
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
    held = {}
    for role in ("val", "test"):
        with suppress(MissingSplitError, ConfigError):
            find_shapes(str(path), Wanted(role, role), labelled=False)
            held[role] = str(path)
    return held if "val" in held or count < 10 else {"val_fraction": 0.1} | held
