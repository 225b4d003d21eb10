"""The raw sample that a processor takes, for a sample of any DataModule.

By default it is a copy of the stored file. A source whose samples are something else registers a function here.
"""

import os
import tempfile
from functools import singledispatch
from pathlib import Path

import h5py
import numpy as np

from feedline.datamodules import (
    EpisodeDataModule,
    ImageDataModule,
    PointCloudDataModule,
    SceneDataModule,
    ScenePairDataModule,
    VoxelDataModule,
)
from feedline.datamodules.scenes import read_scenes
from feedline.datamodules.voxels.grids import GridFile
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds

ANNOTATED = ("boxes", "labels", "crowd", "masks", "keypoints", "image_id")
"""The keys that a processor leaves empty, as only stored annotations could fill them."""


def position_of(data, place, split):
    return int(data.dataset(split).stored_positions(np.array([place]))[0])


def copy_of(content, suffix):
    path = Path(tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"]), f"sample{suffix}")
    path.write_bytes(content)
    return path


@singledispatch
def raw_sample(data, place, split="train"):
    files, row = data.records(split).main.locate(position_of(data, place, split))
    return copy_of(files.read(row), files.suffix(row))


@raw_sample.register
def _image(data: ImageDataModule, place, split="train"):
    files, row = data.records(split).main.locate(position_of(data, place, split))
    stored = files.record(row)[0] if hasattr(files, "record") else files.read(row)
    if not isinstance(stored, np.ndarray):
        return bytes(stored)
    pixels = stored.transpose(1, 2, 0)
    return (pixels[..., ::-1] if data.stored_order == "bgr" else pixels).copy()


@raw_sample.register
def _shape(data: PointCloudDataModule | VoxelDataModule, place, split="train"):
    files, row = data.records(split).main.locate(position_of(data, place, split))
    if isinstance(files, GridFile):
        return list(files._grids())[row].copy()
    if not isinstance(files, HDF5Clouds):
        return copy_of(files.read(row), files.suffix(row))
    with h5py.File(files.files[0].path) as file:
        points = file["data"][row]
        return {"points": points, "normals": file["normal"][row]} if getattr(data, "normals", False) else points


@raw_sample.register
def _episode(data: EpisodeDataModule, place, split="train"):
    dataset = data.dataset(split).dataset
    owner = dataset.windows.owners[position_of(data, place, split)]
    found = dataset.found[owner]
    sample = {"episode": found.location.read(), "task": found.task, "variation": found.variation}
    if dataset.instructions:
        embeddings, masks, bounds = dataset.instructions
        first, count = bounds[owner]
        own = range(first, first + count)
        sample["instr"] = [embeddings[each] if masks is None else embeddings[each][masks[each]] for each in own]
    return sample


@raw_sample.register
def _scene(data: SceneDataModule, place, split="train"):
    targets, refs, _ = data.dataset(split).dataset.examples
    return {
        "targets": targets.of(position_of(data, place, split)).copy(),
        "refs": refs.of(position_of(data, place, split)).copy(),
    }


@raw_sample.register
def _pair(data: ScenePairDataModule, place, split="train"):
    stored = read_scenes(data.sources["train"])
    scenes = np.split(stored.objects, stored.counts.cumsum()[:-1])
    first, second = divmod(int(data.batch(split, [place])["index"]), len(scenes))
    return {"targets": scenes[first], "refs": scenes[second]}
