"""The raw sample that a processor takes, for a sample of any DataModule.

By default it is a copy of the stored file. A source whose samples are something else registers a function here.
"""

import os
import tempfile
from dataclasses import replace
from functools import singledispatch
from pathlib import Path

import h5py
import numpy as np

from feedline.datamodules import (
    CombinedDataModule,
    EpisodeDataModule,
    ImageDataModule,
    PointCloudDataModule,
    SceneDataModule,
    ScenePairDataModule,
    SequenceDataModule,
    TrajectoryDataModule,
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
def _utterance(data: SequenceDataModule, place, split="train"):
    """A segment's sound is given as its samples."""
    dataset = data.dataset(split).dataset
    utterance, start, length = dataset.segments[position_of(data, place, split)].tolist()
    track = dataset.corpus.tracks[0]
    if data.segment_length or dataset.records.stretches is not None:
        return {"input": (track.read(utterance, start, length), track.rate), "start": start}
    return copy_of(track.recordings.read(utterance), track.recordings.suffix(utterance))


@raw_sample.register
def _shape(data: PointCloudDataModule | VoxelDataModule, place, split="train"):
    files, row = data.records(split).main.locate(position_of(data, place, split))
    if isinstance(files, GridFile):
        return list(files._grids())[row].copy()
    if not isinstance(files, HDF5Clouds):
        return copy_of(files.read(row), files.suffix(row))
    number = int(np.searchsorted(np.cumsum(files.counts), row, side="right"))
    row -= sum(files.counts[:number])
    with h5py.File(files.files[number].path) as file:
        points = file["data"][row]
        return {"points": points, "normals": file["normal"][row]} if getattr(data, "normals", False) else points


@raw_sample.register
def _episode(data: EpisodeDataModule, place, split="train"):
    dataset = data.dataset(split).dataset
    windows, position = dataset.windows, position_of(data, place, split)
    owner, steps = windows.owners[position], slice(windows.starts[position], None)
    found = dataset.found[owner]
    whole = found.location.read()
    arrays = {name: values for name, values in vars(whole).items() if name != "cameras" and values is not None}
    episode = replace(whole, **{name: values[steps][: windows.lengths[position]] for name, values in arrays.items()})
    sample = {"episode": episode, "task": found.task, "variation": found.variation}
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


@raw_sample.register
def _observations(data: TrajectoryDataModule, place, split="train"):
    """The episode so far, from a module that leaves all values as they are, but for turning pictures upright."""
    chosen = {name: data.hparams[name] for name in (split, "splits") if name in data.hparams}
    if "splits" in chosen:
        chosen["splits"] = {name: stored for name, stored in (chosen["splits"] or {}).items() if name == split}
    plain = TrajectoryDataModule(**chosen, dtype="uint8", pack=False, num_workers=0)
    frame = int(plain.batch(split, [place])["frame"])
    history = plain.batch(split, range(place - frame, place + 1))
    processor = data.processor()
    stored_names = {name: processor.settings["keys"][name]["stored_name"] for name in processor.needs}
    columns = {name: history[name if name in history else stored] for name, stored in stored_names.items()}
    for name in columns:
        if processor.settings["keys"][name]["flipped"]:
            columns[name] = columns[name].flip(-2)
    stride = round(plain.processor().settings["fps"] / data.hparams["fps"]) if data.hparams.get("fps") else 1
    steps = range(frame % stride, frame + 1, stride)  # a robot is observed at the policy's rate
    return [{name: values[step] for name, values in columns.items()} for step in steps]


@raw_sample.register
def _of_first_module(data: CombinedDataModule, place, split="train"):
    return raw_sample(data.members[0].module, place, split)
