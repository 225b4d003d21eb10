"""`feedline inspect` for shapes."""

from pathlib import Path
from typing import Any

import numpy as np

from feedline.datamodules.voxels.datamodule import VoxelDataModule
from feedline.datamodules.voxels.dataset import VoxelDataset
from feedline.datamodules.voxels.grids import is_array_file
from feedline.errors import DataError
from feedline.inspection import Report, spread
from feedline.layouts.shapes.files import LIST_SUFFIXES, SHAPE_SUFFIXES, folder_of_list
from feedline.previews.sheets import MOST_SHOWN
from feedline.storage.entries import Entry
from feedline.util.indices import evenly_spaced

DESCRIPTION = "3D shapes (a folder of meshes or point clouds, a name list beside one, or a .npy file of grids)"

_MOST_SIDE = 160


def recognises(source: Entry) -> bool:
    files = [source]
    if source.is_folder or source.suffix in LIST_SUFFIXES:
        files = (source if source.is_folder else folder_of_list(source)).files()
    return any(file.suffix in SHAPE_SUFFIXES or is_array_file(file) for file in files)


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """Reads every shape whatever `most_records` says, since training needs the same pack."""
    data = VoxelDataModule(train=str(path), num_workers=workers, unique=True)
    dataset: Any = data.open_split("train")
    if "surface" in dataset.pack.columns and (width := _typical_width(dataset)) > 4:
        # The defaults suit shapes that span -1 to 1.
        data = VoxelDataModule(
            train=str(path), num_workers=workers, unique=True, voxel_size=width / 64, sphere_radius=width / 4
        )
        dataset = data.open_split("train")
    damaged, columns = dataset.known_damage(), dataset.pack.columns
    sound = np.setdiff1d(np.arange(len(dataset)), list(damaged))
    if not len(sound):
        raise DataError(next(iter(damaged.values()), f"{path} holds no shapes."))
    duplicates = len(set(dataset.left_out()) - set(damaged))
    facts = {
        "shapes": f"{len(dataset):,}, of which {duplicates:,} repeat an earlier one",
        "surface points": spread(np.diff(columns["surface"].offsets)[sound]),
        "coordinates": f"{columns['surface'].rows.min():g} to {columns['surface'].rows.max():g}",
        f"cells at voxel_size {dataset.voxel_size:g}": spread(np.diff(columns["target"].offsets)[sound]),
        "stored inputs": f"{np.count_nonzero(np.diff(columns['partial'].offsets)) if 'partial' in columns else 0:,}",
        "up": f"not stored, and taken to be {data.up}. If the preview's shapes lie down, change each `up` below",
    }
    arguments: dict[str, Any] = {
        "train": str(path),
        "voxel_size": dataset.voxel_size,
        "sphere_radius": data.views.radius,
        "up": data.up,
    }
    arguments |= {"val_fraction": 0.1} if len(sound) - duplicates >= 10 else {}
    arguments |= {"unique": True} if duplicates else {}
    arguments |= {"on_error": "skip"} if damaged else {}
    side = -(-(2 * int(abs(columns["target"].rows).max()) + 2) // 4) * 4  # the example's grid is dense and centred
    model = {"class_path": "feedline.examples.automaton.Automaton", "init_args": {"side": side, "up": data.up}}
    fits = side <= _MOST_SIDE
    return Report(
        facts=facts,
        damaged=list(damaged.values()),
        datamodule=VoxelDataModule,
        arguments=arguments | {"batch_size": 16 if side <= 16 else 4},
        preview=data.preview(dataset.build(sound[evenly_spaced(len(sound), MOST_SHOWN)], None)),
        model=model if fits else {},
        callbacks={"ReplayBuffer": {"capacity": 256, "max_phase": 10, "settle_steps": 4}} if fits else {},
    )


def _typical_width(dataset: VoxelDataset) -> float:
    surfaces = map(dataset.pack.columns["surface"].of, evenly_spaced(len(dataset), 64))
    return float(f"{np.median([np.ptp(points, axis=0).max() for points in surfaces if len(points)] or [0]):.2g}")
