"""Watching a GPU, real or not."""

import gc
import warnings
from contextlib import contextmanager

import numpy as np
import soundfile
import torch

import standin
from feedline.datamodules import (
    CombinedDataModule,
    DatasetDataModule,
    EpisodeDataModule,
    LMDBDataModule,
    PointCloudDataModule,
    SceneDataModule,
    ScenePairDataModule,
    SequenceDataModule,
    VoxelDataModule,
)
from feedline.datamodules.scenes import generate_configurations, generate_scenes
from feedline.testing.probe import quiet_trainer
from support.chains import SetDataModule
from support.episodes import write_root
from support.lmdbs import random_images, write_datums
from support.shapes import write_hdf5_set


@contextmanager
def synchronisations():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        found = []
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
            found += [
                f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
            ]


@contextmanager
def gpu_of(mebibytes):
    """A GPU with only this much memory, as if no earlier test had used it."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if standin.is_loaded():
        standin.runtime().standin_set_capacity(mebibytes << 20)
    else:
        torch.cuda.set_per_process_memory_fraction((mebibytes << 20) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        if standin.is_loaded():
            standin.runtime().standin_set_capacity(standin.USUAL_CAPACITY)
        torch.cuda.set_per_process_memory_fraction(1.0)


def gpu_trainer(**options):
    return quiet_trainer(**{"accelerator": "cuda", "devices": 1} | options)


NAMES = [
    "images",
    "resident images",
    "episodes",
    "resident episodes",
    "sequences",
    "voxels",
    "clouds",
    "scenes",
    "pairs",
]


def source(name, folder):
    random = np.random.default_rng(0)
    if name.endswith("images"):
        path = write_datums(folder / "lmdb", random_images(40))
        return LMDBDataModule, {"train": path, "pad": 1, "mean": 3, "resident": name == "resident images"}
    if name.endswith("episodes"):
        write_root(folder, [1, 3] * 10)
        return EpisodeDataModule, {"train": folder, "ragged": True, "resident": name == "resident episodes"}
    if name == "sequences":
        for number in range(20):
            soundfile.write(folder / f"{number}.wav", random.uniform(-1, 1, 50 + number), 8000)
        return SequenceDataModule, {"train": folder}
    np.save(folder / "grids.npy", random.random((20, 8, 8, 8)) < 0.3)
    return {
        "voxels": (VoxelDataModule, {"train": folder / "grids.npy"}),
        "clouds": (PointCloudDataModule, {"train": write_hdf5_set(folder / "clouds"), "points": 8, "jitter": 0.1}),
        "scenes": (SceneDataModule, {"train": generate_scenes("select", 30), "task": "object", "render": 8}),
        "pairs": (ScenePairDataModule, {"train": generate_configurations(1, 3, 3)}),
        "own dataset": (DatasetDataModule, {"train": torch.utils.data.TensorDataset(torch.randn(20, 3))}),
        "combined": (CombinedDataModule, {"modules": [SetDataModule(train=[1, 0, 3] * 4) for _ in range(2)]}),
    }[name]
