"""A read that fails is retried where that can help, and is never skipped or remembered."""

import errno
import gzip
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from feedline import BatchDataset, DataError, DataModule, FeedlineError, StorageError
from feedline.cli import main
from feedline.codecs import AUDIO
from feedline.datamodules import DatasetDataModule, EpisodeDataModule, LMDBDataModule, VoxelDataModule
from feedline.storage import failures
from feedline.storage.containers import table_files
from feedline.storage.containers.folder import Folder
from feedline.storage.files import LocalFile
from feedline.testing import plain
from support import children
from support.lmdbs import random_images, write_datums
from support.sources import KINDS, write_source
from support.specimens import SPECIMENS


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(failures, "PAUSES", (0, 0, 0))


@pytest.fixture
def break_file(monkeypatch):
    """Makes the next `times` openings of a file fail in the system call. Returns the failures so far."""

    usual = {"open": Folder.open, "os.open": os.open, "file": LocalFile.open}
    usual |= {"OSFile": pa.OSFile, "mapped": table_files.mapped_at_random}

    def install(file, code, times=10**6):
        failed = []

        def attempt(path, call, *arguments, **options):
            if os.fsdecode(path) == str(file.absolute()) and len(failed) < times:
                failed.append(code)
                raise OSError(code, os.strerror(code))
            return usual[call](*arguments, **options)

        monkeypatch.setattr(Folder, "open", lambda self, key: attempt(self.describe(key), "open", self, key))
        monkeypatch.setattr(LocalFile, "open", lambda self, **named: attempt(self.path, "file", self, **named))
        monkeypatch.setattr(os, "open", lambda path, *rest, **named: attempt(path, "os.open", path, *rest, **named))
        monkeypatch.setattr(pa, "OSFile", lambda path: attempt(path, "OSFile", path))
        monkeypatch.setattr(table_files, "mapped_at_random", lambda path: attempt(path, "mapped", path))
        return failed

    return install


def read_all(module, **arguments):
    return plain(list(module(**arguments).train_dataloader()))


def test_existing_handlers_catch_it_and_it_crosses_processes():
    error = pickle.loads(pickle.dumps(StorageError("Cannot read a.wav.")))
    assert all(isinstance(error, kind) for kind in (StorageError, DataError, FeedlineError, OSError, ValueError))
    assert str(error) == "Cannot read a.wav."


@pytest.mark.parametrize("name", SPECIMENS)
@pytest.mark.sampled(7)
def test_every_kind_of_file(name, break_file):
    file, module, arguments = SPECIMENS[name]()
    failed = break_file(file, errno.EIO)
    with pytest.raises(StorageError, match=f"{file.name}: Input/output error, in 4 tries") as raised:
        read_all(module, **arguments, on_error="skip")
    assert raised.value.errno == errno.EIO and len(failed) >= 4  # several threads may want one file
    failed = break_file(file, errno.EIO, times=3)
    recovered = read_all(module, **arguments)
    assert len(failed) == 3 and recovered == read_all(module, **arguments, cache_dir="fresh")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("code", "message"), [(errno.EACCES, "Permission denied"), (errno.ENOENT, "it has vanished")])
def test_what_cannot_pass_is_not_retried_or_skipped(kind, code, message, tmp_path, break_file):
    module, files = write_source(kind, tmp_path, count=5)
    failed = break_file(files[3], code, times=1)
    with pytest.raises(StorageError, match=f"{files[3].name}: {message}"):
        module(train=tmp_path, on_error="skip", num_workers=2).setup()
    assert len(failed) == 1 and len(module(train=tmp_path).dataset("train")) == 10


def as_another_user(kind, locked):
    """Root may read anything."""
    with tempfile.TemporaryDirectory() as folder:
        module, files = write_source(kind, root := Path(folder, "source"))
        module(train=root, cache_dir=Path(folder, "warm")).setup()  # so that all code is loaded
        Path(folder).chmod(0o777)
        (path := files[2] if locked == "file" else files[2].parent).chmod(0)
        user = os.geteuid()
        os.seteuid(user or 65534)
        with pytest.raises(StorageError, match="Permission denied"):
            module(train=root, cache_dir=Path(folder, "packs"), on_error="skip").setup()
        os.seteuid(user)
        path.chmod(0o755)
        yield len(module(train=root, cache_dir=Path(folder, "packs")).dataset("train"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("locked", ["file", "folder"])
@pytest.mark.sampled(4)
def test_access_that_is_really_denied(kind, locked):
    assert children.results(as_another_user, kind, locked) == [4]


@pytest.mark.parametrize("kind", ["speech", "shapes"])
def test_a_file_that_is_absent_at_setup_can_be_skipped_until_it_comes(kind, tmp_path):
    module, files = write_source(kind, tmp_path, ["train"], count=3)
    (tmp_path / "train.txt").write_text("0\n1\n2\n")
    inputs = {"inputs": [{"folder": tmp_path / "train", "ext": ".wav"}]} if kind == "speech" else {}
    files[1].rename(tmp_path / "aside")
    with pytest.raises(DataError, match="on_error='skip'") as raised:
        module(train=tmp_path / "train.txt", **inputs).setup()
    assert not isinstance(raised.value, StorageError)
    with pytest.warns(UserWarning, match="Skipping 1 of the 3"):
        assert len(module(train=tmp_path / "train.txt", on_error="skip", **inputs).dataset("train")) == 2
    (tmp_path / "aside").rename(files[1])
    assert len(module(train=tmp_path / "train.txt", **inputs).dataset("train")) == 3


def test_what_vanishes_after_setup(tmp_path):
    _, files = write_source("episodes", tmp_path / "root")
    direct = EpisodeDataModule(train=tmp_path / "root", pack=False, cache_bytes=0)
    packed = EpisodeDataModule(train=tmp_path / "root", cache_dir=tmp_path / "packs")
    images = LMDBDataModule(train=write_datums(tmp_path / "lmdb", random_images(2)))
    direct.setup()
    for_workers = [pickle.dumps(data.dataset("train")) for data in (packed, images)]
    files[1].unlink()
    (tmp_path / "lmdb/data.mdb").unlink()
    shutil.rmtree(tmp_path / "packs")
    with pytest.raises(StorageError, match="ep1.npy: it has vanished"):
        direct.batch("train", [1])
    for pickled in for_workers:
        with pytest.raises(StorageError, match="has vanished"):
            pickle.loads(pickled)


def test_a_file_that_arrives_short_is_read_again(tmp_path, monkeypatch):
    module, _ = write_source("shapes", tmp_path)
    expected, usual, cuts = read_all(module, train=tmp_path, cache_dir="other"), Folder.get, [3, 0]
    monkeypatch.setattr(Folder, "get", lambda self, key: usual(self, key)[: cuts.pop() if cuts else None])
    assert read_all(module, train=tmp_path, num_workers=0) == expected and not cuts


def test_a_stream_that_fails_midway_goes_on_where_it_was(tmp_path, monkeypatch):
    with gzip.open(path := tmp_path / "grids.npy.gz", "wb", compresslevel=0) as file:
        np.save(file, np.random.default_rng(0).random((20, 16, 16, 16)) < 0.1)
    expected, usual, opened = read_all(VoxelDataModule, train=path, cache_dir="other"), Folder.open, []

    class FailsAtItsThirdRead:
        def __init__(self, file):
            self.file, self.reads, self.seek, self.close = file, 0, file.seek, file.close
            opened.append(self)

        def readinto(self, buffer):
            self.reads, count = self.reads + 1, self.file.readinto(buffer)
            if self.reads == 3:
                raise OSError(errno.ESTALE, "Stale file handle")
            return count

    monkeypatch.setattr(Folder, "open", lambda self, key: FailsAtItsThirdRead(usual(self, key)))
    assert read_all(VoxelDataModule, train=path) == expected and len(opened) > 4


def test_running_out_of_memory_is_not_remembered_as_damage(tmp_path, monkeypatch):
    module, _ = write_source("speech", tmp_path)
    inputs = [{"folder": tmp_path, "ext": ".wav"}]
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Memory ran out .*0.wav"):
        patch.setitem(AUDIO, ".wav", lambda _: bytearray(2**62))
        module(train=tmp_path, inputs=inputs, on_error="skip").setup()
    assert len(module(train=tmp_path, inputs=inputs).dataset("train")) == 4


class Files:
    def __init__(self, errors):
        self.errors = errors

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index == 1 and self.errors:
            raise self.errors.pop()
        return index


class OwnDataset(Files, BatchDataset):
    def build(self, indices, draws):
        try:
            return {"index": [self[index] for index in indices]}
        except OSError as error:
            raise DataError("Cannot read it.") from error


class OwnModule(DataModule):
    def open_dataset(self, source):
        return OwnDataset(source.errors)


@pytest.mark.parametrize("module", [DatasetDataModule, OwnModule])
def test_the_errors_of_a_users_own_reader_are_told_apart(module, tmp_path):
    def samples(*errors):
        return len(module(val=Files(list(errors)), on_error="skip", num_workers=0).dataset("val"))

    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    assert samples(TimeoutError(), OSError(errno.EIO, "I/O")) == 3
    for damage in (OSError("image file is truncated"), FileNotFoundError(errno.ENOENT, "", str(tmp_path / "a.png"))):
        with pytest.warns(UserWarning, match="Skipping 1"):
            assert samples(damage) == 2
    for failure in (PermissionError(errno.EACCES, ""), FileNotFoundError(errno.ENOENT, "", tmp_path / "link/a.png")):
        with pytest.raises(StorageError):
            samples(failure)


def test_convert_and_inspect_blame_the_read(tmp_path, break_file, capsys):
    (tmp_path / "pictures/cat").mkdir(parents=True)
    Image.new("RGB", (2, 2)).save(picture := tmp_path / "pictures/cat/a.png")
    break_file(picture, errno.EIO)
    assert main(["convert", str(tmp_path / "pictures"), "lmdb"]) == 1
    assert f"error: Cannot read {picture}" in capsys.readouterr().err
    break_file(write_source("shapes", tmp_path / "shapes", ["chairs"])[1][1], errno.EIO)
    assert main(["inspect", str(tmp_path / "shapes")]) == 1 and "error: Cannot read" in capsys.readouterr().err
