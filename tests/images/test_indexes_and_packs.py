"""Indexes and packs of images follow the files that they were made from."""

import logging
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from feedline import ConfigError, StorageError
from feedline.storage.containers import tar_archive
from feedline.storage.containers.folder import Folder
from feedline.testing import plain
from support.image_sets import PNG, module, whole
from support.pictures import (
    class_files,
    encoded,
    picture,
    tar_bytes,
    write_files,
    write_kind,
    zip_bytes,
)


def aged(root):
    for path in [root, *root.rglob("*")]:
        os.utime(path, (1e9, 1e9))
    return root


@pytest.mark.parametrize("kind", ["folder", "zip", "shard"])
def test_a_large_source_is_indexed_once_and_again_when_it_or_the_index_changes(tmp_path, kind, monkeypatch):
    def write(count):
        files = {f"{n % 2}/{n}.png": PNG for n in range(count)}
        if kind == "folder":
            return write_files(tmp_path / "set", files)
        members = [(name[:-3] + field, each) for name in files for field, each in (("png", PNG), ("cls", name[0]))]
        return (
            write_files(tmp_path / "set", {name: zip_bytes(files, 0) if kind == "zip" else tar_bytes(members)}) / name
        )

    def count():
        return len(module(source, cache_dir=tmp_path / "cache").dataset("train"))

    name = "a.zip" if kind == "zip" else "a.tar"
    source = write(2100)
    aged(tmp_path / "set")
    assert count() == 2100
    with monkeypatch.context() as patch:
        for owner, method in ((Folder, "listing"), (zipfile.ZipFile, "infolist"), (tar_archive.TarArchive, "members")):
            patch.setattr(owner, method, None)
        assert count() == 2100
    for file in tmp_path.glob("cache/*.npz"):
        file.write_bytes((content := file.read_bytes())[:900] + bytes(9) + content[909:])
    assert count() == 2100
    write(2101)
    assert count() == 2101
    shutil.rmtree(tmp_path / "cache"), (tmp_path / "cache").touch()
    assert count() == 2101


@pytest.mark.parametrize("kind", ["class folders", "zip", "shards", "Parquet"])
def test_what_vanishes_or_changes_after_setup_is_no_damage(tmp_path, kind):
    (data := module(write_kind(kind, tmp_path))).setup()
    for file in filter(Path.is_file, list(tmp_path.rglob("*"))):
        file.unlink() if kind == "class folders" else file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(StorageError, match="vanished|changed"):
        data.batch("train", [0])


def test_a_pack_states_its_size_first_and_follows_its_files(tmp_path, caplog, monkeypatch):
    source = write_files(tmp_path, class_files())
    with caplog.at_level("INFO", "lightning.pytorch"):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        whole(source, pack=True)
    logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert f"keeping {sum(picture(n).size for n in range(15)):,} bytes decoded" in caplog.text
    write_files(tmp_path, {"cat/00.png": encoded(picture(99))})
    assert plain(whole(source, pack=True)) == plain(whole(source))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 0, 9))
    with pytest.raises(ConfigError, match="would write about .* has 9 bytes free"):
        whole(source, pack=True, channels=1)


@pytest.mark.parametrize(("limit", "packs"), [(10**6, 1), (10, 0)])
def test_auto_packs_only_small_sets(tmp_path, monkeypatch, limit, packs):
    monkeypatch.setattr("feedline.storage.cache.policy.MOST_AUTO_PACKED_BYTES", limit)
    whole(write_files(tmp_path / "set", class_files()), pack="auto", cache_dir=tmp_path / "cache")
    assert len(list(tmp_path.glob("cache/images-2-*/manifest.json"))) == packs
