"""`feedline inspect` for shapes."""

from typing import Any

import numpy as np

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.datamodules.voxels.datamodule import OtherUnitsError, VoxelDataModule
from feedline.inspection import Report, Source, preview_of, spread
from feedline.previews.sheets import MOST_SHOWN
from feedline.util.indices import evenly_spaced

DESCRIPTION = "3D shapes (a folder of meshes or point clouds, a name list beside one, or a .npy file of grids)"

_MOST_SIDE = 160


def recognises(source: Source) -> bool:
    has_grids = any(source.listing.paths((".npy", ".npy.gz"))) and not source.listing.count(IMAGE_SUFFIXES)
    return has_grids or source.holds(VoxelDataModule.schema)


def inspect(source: Source) -> Report:
    """Reads every shape whatever `--sample` says, since training needs the same pack."""
    arguments = source.splits(VoxelDataModule)
    data = source.opened(VoxelDataModule, **arguments, unique=True)
    try:
        data.dataset("train")
    except OtherUnitsError:  # any stated size opens them, so that they can be measured
        data = source.opened(VoxelDataModule, **arguments, voxel_size=1, unique=True)
    width = _typical_width(data.dataset("train").dataset)
    if width > 4:  # the defaults suit shapes that span -1 to 1
        arguments |= {"voxel_size": width / 64, "sphere_radius": width / 4}
        data = source.opened(VoxelDataModule, **arguments, unique=True)
    dataset: Any = data.dataset("train").dataset
    columns, sound = dataset.pack.columns, data.dataset("train").all_stored_positions()
    duplicates = len(set(dataset.left_out()) - set(dataset.known_damage()))
    facts = {
        "shapes": f"{len(dataset):,}, of which {duplicates:,} repeat an earlier one",
        "surface points": spread(np.diff(columns["surface"].offsets)[sound]),
        "coordinates": f"{columns['surface'].rows.min():g} to {columns['surface'].rows.max():g}",
        f"cells at voxel_size {dataset.voxel_size:g}": spread(np.diff(columns["target"].offsets)[sound]),
        "stored inputs": f"{np.count_nonzero(np.diff(columns['partial'].offsets)) if 'partial' in columns else 0:,}",
        "up": f"not stored, and taken to be {data.up}. If the preview's shapes lie down, change each `up` below",
    }
    arguments |= {"voxel_size": dataset.voxel_size, "sphere_radius": data.views.radius, "up": data.up}
    if duplicates:
        arguments["unique"] = True
    side = -(-(2 * int(abs(columns["target"].rows).max()) + 2) // 4) * 4  # the example's grid is dense and centred
    fits = side <= _MOST_SIDE
    return Report(
        facts=facts,
        datamodule=VoxelDataModule,
        arguments=arguments | {"batch_size": 16 if side <= 16 else 4},
        preview=preview_of(data, MOST_SHOWN),
        model="automaton.Automaton" if fits else None,
        model_arguments={"side": side, "up": data.up},
        callbacks={"ReplayBuffer": {"capacity": 256, "max_phase": 10, "settle_steps": 4}} if fits else {},
    )


def _typical_width(dataset: Any) -> float:
    surfaces = map(dataset.pack.columns["surface"].of, evenly_spaced(len(dataset), 64))
    return float(f"{np.median([np.ptp(points, axis=0).max() for points in surfaces if len(points)] or [0]):.2g}")
