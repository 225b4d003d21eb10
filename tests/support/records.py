"""Numbered samples of every kind, written in every container. A sample's values tell its number."""

import io
import itertools
import json
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch

from feedline import DataModule, RecordsDataset, Schema
from feedline.datamodules import (
    ImageDataModule,
    PointCloudDataModule,
    SequenceDataModule,
    VideoDataModule,
    VoxelDataModule,
)
from support import corpora, videos
from support.pictures import encoded, table_bytes, tar_bytes, write_files, zip_bytes


class Arrays(RecordsDataset):
    def build(self, indices, draws):
        arrays = [self.records.decode("array", row, lambda content: np.load(io.BytesIO(content))) for row in indices]
        return self.records.batch(indices) | {"array": torch.from_numpy(np.stack(arrays))}


class ArrayDataModule(DataModule):
    """A user's own source."""

    schema = Schema("array", [".npy"])

    def open_records(self, records, split):
        return Arrays(records)


class Kind(NamedTuple):
    module: type
    key: str
    suffix: str
    content: Callable
    numbers: Callable
    """Of a batch's samples, from their values."""
    options: dict = {}  # noqa: RUF012
    has_class_folders: bool = True


def _npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def _point(number):
    return f"{number} 0 0\n".encode()


KINDS = {
    "images": Kind(
        ImageDataModule,
        "image",
        ".png",
        lambda number: encoded(np.full((2, 2, 3), number, np.uint8)),
        lambda batch: batch["image"][:, 0, 0, 0],
    ),
    "speech": Kind(
        SequenceDataModule,
        "audio",
        ".wav",
        lambda number: corpora.encoded(np.full(8, number, np.int16)),
        lambda batch: batch["input"][:, 0, 0] * 32768,
        has_class_folders=False,
    ),
    "videos": Kind(
        VideoDataModule,
        "video",
        ".mp4",
        cache(lambda number: videos.numbered(2, number)),
        lambda batch: batch["video"][:, 0, 1, 0, 0],
        {"frames": 1},
    ),
    "clouds": Kind(
        PointCloudDataModule, "shape", ".xyz", _point, lambda batch: batch["points"][:, 0, 0], {"points": 2}
    ),
    "voxels": Kind(
        VoxelDataModule, "shape", ".xyz", _point, lambda batch: batch["target"].values[:, 0], {"voxel_size": 1}
    ),
    "own": Kind(ArrayDataModule, "array", ".npy", lambda number: _npy([number]), lambda batch: batch["array"][:, 0]),
}


class Sample(NamedTuple):
    number: int
    split: str = ""
    label: str = "cat"
    lang: str = "en"


def _members(kind, samples, *, folders):
    """Each sample's file with its sidecars. Class folders stand for the label where they can."""
    members = {}
    for sample in samples:
        in_folder = (
            folders
            and kind.has_class_folders
            and set(sample.label) <= set("abcdefghijklmnopqrstuvwxyz")
            and sample.label
        )
        stem = "/".join(filter(None, [folders and sample.split, in_folder, f"{sample.number:03}"]))
        members |= {stem + kind.suffix: kind.content(sample.number), f"{stem}.lang": sample.lang}
        members |= {} if in_folder else {f"{stem}.cls": sample.label}
    return members


def _label_columns(members):
    return {"label": "cls"} if any(name.endswith(".cls") for name in members) else {}


def _folder(root, kind, samples):
    members = _members(kind, samples, folders=True)
    return write_files(root, members), _label_columns(members)


def _zip(root, kind, samples):
    members = _members(kind, samples, folders=True)
    return write_files(root, {"set.zip": zip_bytes(members)}) / "set.zip", _label_columns(members)


def _rows(kind, samples):
    rows = [
        {"file_name": f"files/{each.number:03}{kind.suffix}", "label": each.label, "lang": each.lang}
        for each in samples
    ]
    return [row | ({"split": each.split} if each.split else {}) for row, each in zip(rows, samples, strict=True)]


def _listed_files(kind, samples):
    return {f"files/{each.number:03}{kind.suffix}": kind.content(each.number) for each in samples}


def _csv_of(rows):
    return corpora.lines([",".join(rows[0]), *(",".join(map(json.dumps, row.values())) for row in rows)])


def _csv(root, kind, samples):
    return write_files(root, _listed_files(kind, samples) | {"set.csv": _csv_of(_rows(kind, samples))}) / "set.csv", {}


def _json_lines(root, kind, samples):
    table = {"set.jsonl": corpora.lines(_rows(kind, samples))}
    return write_files(root, _listed_files(kind, samples) | table) / "set.jsonl", {}


def _table_beside_zip(root, kind, samples):
    files = {"metadata.csv": _csv_of(_rows(kind, samples)), "all.zip": zip_bytes(_listed_files(kind, samples))}
    return write_files(root, files), {}


def _by_split(samples):
    return {split: [each for each in samples if each.split == split] for split in {each.split for each in samples}}


def _shards(root, kind, samples):
    shards = {
        f"{split or 'set'}-0.tar": _members(kind, own, folders=False) for split, own in _by_split(samples).items()
    }
    return write_files(root, {name: tar_bytes(members) for name, members in shards.items()}), {}


def _parquet(root, kind, samples):
    for split, own in _by_split(samples).items():
        files = [{"bytes": kind.content(each.number), "path": f"{each.number:03}{kind.suffix}"} for each in own]
        columns = {kind.key: files, "label": [each.label for each in own], "lang": [each.lang for each in own]}
        write_files(root, {f"data/{split or 'set'}.parquet": table_bytes(columns)})
    return root, {}


CONTAINERS = {
    "folder": _folder,
    "zip": _zip,
    "CSV": _csv,
    "JSON Lines": _json_lines,
    "table beside zip": _table_beside_zip,
    "shards": _shards,
    "Parquet": _parquet,
}


class Case:
    """One kind of data in one container."""

    def __init__(self, kind, container, root):
        self.kind, self.container, self._root, self._count = KINDS[kind], container, root, 0
        self._columns = {}

    def write(self, samples):
        self._count += 1
        source, self._columns = CONTAINERS[self.container](self._root / f"set{self._count}", self.kind, samples)
        return source

    def module(self, columns=None, **options):
        columns = self._columns | (columns or {})
        return self.kind.module(**self.kind.options, **options, columns=columns, num_workers=0)

    def served(self, data, split, key=None):
        """The numbers of a split's samples in order, or each one's value of a key."""
        batch = data.batch(split, range(len(data.dataset(split))))
        numbers = [round(number) for number in self.kind.numbers(batch).tolist()]
        if key is None:
            return sorted(numbers)
        return dict(zip(numbers, batch[key].tolist() if torch.is_tensor(batch[key]) else batch[key], strict=True))


CASES = list(itertools.product(KINDS, CONTAINERS))
PETS = [Sample(1, label="cat"), Sample(2, label="dog"), Sample(3, label="hen")]
ROOT = [
    Sample(n, split) for split, numbers in {"train": (1, 2, 3), "dev": (4, 5), "test": (6,)}.items() for n in numbers
]


def cases(*containers, kinds=KINDS):
    chosen = [each for each in CASES if each[1] in (containers or CONTAINERS) and each[0] in kinds]
    return pytest.mark.parametrize("case", chosen, ids=" in ".join, indirect=True)
