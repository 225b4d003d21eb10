"""A first pass gives the same on processes as in the caller."""

import io
import os
import tarfile

import numpy as np
import pytest
import soundfile

from feedline.datamodules import ImageDataModule, PointCloudDataModule, SequenceDataModule, VoxelDataModule
from feedline.layouts.readers import shard_index
from feedline.storage.indexing import map_on_cores
from support.indexing import fork_to_index
from support.trajectories import png


def test_long_work_moves_to_processes_and_keeps_its_order(monkeypatch):
    fork_to_index(monkeypatch)
    jobs, processes = zip(*map_on_cores(lambda job: (job, os.getpid()), range(3000), 2), strict=True)
    assert jobs == tuple(range(3000))
    assert processes[0] == os.getpid() and processes[-1] != os.getpid()


def test_short_work_starts_no_process():
    assert set(map_on_cores(lambda _: os.getpid(), range(20), 2)) == {os.getpid()}


def test_no_workers_start_no_process(monkeypatch):
    fork_to_index(monkeypatch)
    assert set(map_on_cores(lambda _: os.getpid(), range(200), 0)) == {os.getpid()}


def test_lengths_and_damage_of_audio_come_back_from_processes(tmp_path, monkeypatch):
    forks = fork_to_index(monkeypatch)
    for number in range(60):
        soundfile.write(tmp_path / f"{number:02}.flac", np.zeros(100 + number), 8000)
    (tmp_path / "58.flac").write_bytes(b"fLaC")
    data = SequenceDataModule(train=tmp_path, pack=False, num_workers=1, on_error="skip")
    with pytest.warns(match="58.flac"):
        assert data.field("train", "length").tolist() == [*range(100, 158), 159]
    assert forks


@pytest.mark.parametrize("module", [PointCloudDataModule, pytest.param(VoxelDataModule, marks=pytest.mark.slow)])
def test_shapes_come_back_from_processes(module, tmp_path, monkeypatch):
    forks = fork_to_index(monkeypatch)
    for number, points in enumerate(np.random.default_rng(0).random((60, 20, 3))):
        np.savetxt(tmp_path / f"{number:02}.xyz", points)
    here, there = (module(train=tmp_path, pack=False, num_workers=n).dataset("train").dataset.pack for n in (0, 1))
    assert forks and here.columns.keys() == there.columns.keys()
    for name, column in here.columns.items():
        assert all(np.array_equal(*pair) for pair in zip(column, there.columns[name], strict=True))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_shards_are_scanned_on_processes(mode, tmp_path, monkeypatch):
    here, scan = [], shard_index._ShardScan._arrays
    monkeypatch.setattr(shard_index, "_BYTES_A_PROCESS", 1)
    monkeypatch.setattr(shard_index._ShardScan, "_arrays", lambda self: here.append(self) or scan(self))
    paths = [tmp_path / f"{shard}.tar" for shard in range(3)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, mode) as archive:
            for number in (2 * shard, 2 * shard + 1):
                for field, content in (("cls", b"%d" % number), ("png", png(np.full((4, 4, 3), number, np.uint8)))):
                    member = tarfile.TarInfo(f"{number}.{field}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    batch = ImageDataModule(train=paths, num_workers=1, dtype="uint8").batch("train", range(6))
    assert batch["label"].tolist() == batch["image"][:, 0, 0, 0].tolist() == list(range(6))
    assert not here
