"""A file that changes is read anew, even where a copy has kept its size and its modification time."""

import gzip
import io
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from feedline.datamodules import (
    EpisodeDataModule,
    LMDBDataModule,
    SceneDataModule,
    TextDataModule,
    TrajectoryDataModule,
)
from feedline.datamodules.episodes import generate_episodes
from feedline.testing import plain
from support.lmdbs import write_entries
from support.pictures import encoded, tar_bytes
from support.records import KINDS


def overwrite(file, content):
    status = file.stat()
    assert len(content) == status.st_size and content != file.read_bytes()
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def bitmap(number):
    return encoded(np.full((2, 2, 3), number, np.uint8), "BMP")


@pytest.mark.parametrize("container", ["folder", "zip", "tar", "tar.gz"])
@pytest.mark.parametrize("name", ["images", "speech", "clouds", "voxels"])
def test_samples_in_files(name, container):
    kind = KINDS[name]

    def content(number):
        sample = bitmap(number) if name == "images" else kind.content(number)
        if container == "folder":
            return sample
        packed = (stored_zip if container == "zip" else tar_bytes)({f"a{kind.suffix}": sample})
        return gzip.compress(packed, compresslevel=0) if container == "tar.gz" else packed

    def served():
        data = kind.module(train=source, pack=True, num_workers=0, **kind.options)
        return round(kind.numbers(data.batch("train", [0])).item())

    Path("set").mkdir()
    file = Path(f"set/a{kind.suffix}" if container == "folder" else f"set.{container}")
    source = "set" if container == "folder" else file
    file.write_bytes(content(1))
    assert served() == 1
    overwrite(file, content(2))
    assert served() == 2


def stored_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def scenes():
    file = Path("scenes")
    file.write_text("targets\n0 1 0 0 1 0.5 0.5 0.5 7 1 0\nrefs\nlabels\n1\n")
    return SceneDataModule, {"train": file}, file, (b" 7 ", b" 8 ")


def episodes():
    generate_episodes("root", episodes=1, size=8, format="pkl")
    file = sorted(Path("root").glob("*/ep0.pkl"))[0]
    return EpisodeDataModule, {"train": "root"}, file, (np.float32(1).tobytes(), np.float32(0).tobytes())


def trajectories():
    with h5py.File(file := Path("episode_0.hdf5"), "w") as episode:
        episode["action"] = episode["observations/qpos"] = np.full((3, 2), 7, np.float32)
    return TrajectoryDataModule, {"train": file}, file, (np.float32(7).tobytes(), np.float32(8).tobytes())


def text():
    file = Path("a.txt")
    file.write_text("one text")
    return TextDataModule, {"train": file, "tokenizer": "bytes"}, file, (b"one", b"two")


def database():
    file = write_entries(Path("database"), {b"a": bitmap(1)}) / "data.mdb"
    return LMDBDataModule, {"train": "database", "pack": True}, file, (bitmap(1), bitmap(2))


@pytest.mark.parametrize("write", [scenes, episodes, trajectories, text, database])
def test_sources_with_layouts_of_their_own(write):
    module, options, file, (old, new) = write()

    def served(cache):
        return plain(module(**options, cache_dir=cache, num_workers=0).batch("train", [0]))

    before = served("kept")
    overwrite(file, file.read_bytes().replace(old, new))
    assert served("kept") == served("fresh") != before
