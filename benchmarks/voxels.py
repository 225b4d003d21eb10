"""Starting up on occupancy grids. No other loader builds these batches, so there is no peer."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.startup import print_startup
from feedline.datamodules import VoxelDataModule


def run(folder: Path) -> None:
    sizes = {f"{count:,} grids of 16x16x16": partial(module, folder, count) for count in (1000, 10_000)}
    for make in sizes.values():
        make()
    print_startup("Voxels: starting up", sizes, folder)


def module(folder: Path, count: int) -> VoxelDataModule:
    file = folder / f"grids_{count}.npy"
    if not file.exists():
        np.save(file, np.random.default_rng(0).random((count, 16, 16, 16), np.float32) < 0.1)
    return VoxelDataModule(train=file, batch_size=16, cache_dir=folder / "packs")
