"""No link silently changes which samples are found."""

import os
import shutil
import warnings

import numpy as np
import pytest
from PIL import Image

from feedline import DataError, FeedlineError, StorageError
from feedline.cli import main
from feedline.datamodules import EpisodeDataModule, Feature, LMDBDataModule, SequenceDataModule, VoxelDataModule
from feedline.testing import plain
from support.lmdbs import random_images, write_datums
from support.sources import KINDS, write_clip, write_cloud, write_source


def read_all(module, root, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return plain(list(module(test=root, on_error="skip", **options).test_dataloader()))


def replace_by_link(path, target):
    path.rename(target)
    path.symlink_to(target)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("linked", ["file", "folder", "root"])
def test_a_link_is_followed_and_is_an_error_while_it_dangles(kind, linked, tmp_path):
    module, files = write_source(kind, root := tmp_path / "source")
    expected = read_all(module, root)
    replace_by_link(link := {"file": files[2], "folder": files[2].parent, "root": root}[linked], tmp_path / "disk")
    assert read_all(module, root) == expected
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    with pytest.raises(StorageError, match=f"{link.name.replace('+', '.')} is a link to .*disk, which is not there"):
        read_all(module, root)
    (tmp_path / "unmounted").rename(tmp_path / "disk")
    assert read_all(module, root) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_links_that_lead_to_each_other(kind, tmp_path):
    module, _ = write_source(kind, tmp_path)
    (tmp_path / "c+0").symlink_to("d+0")
    (tmp_path / "d+0").symlink_to("c+0")
    with pytest.raises(StorageError, match="c.0: its links lead in a circle"):
        read_all(module, tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_two_names_for_one_file_are_two_samples_as_copies_would_be(kind, link, tmp_path):
    module, files = write_source(kind, tmp_path)
    shutil.copy(files[0], files[3])
    expected = read_all(module, tmp_path)
    files[3].unlink()
    link(files[0], files[3])
    assert read_all(module, tmp_path) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["0+0", "z+0"])
def test_a_second_way_to_one_folder_is_named(kind, name, tmp_path):
    module, _ = write_source(kind, tmp_path)
    (tmp_path / name).symlink_to("b+0")
    with pytest.raises((UserWarning, FeedlineError), match="one folder through a link|in the source twice"):
        read_all(module, tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", [".", ".."])
def test_a_loop_within_the_source_changes_nothing(kind, target, tmp_path):
    module, _ = write_source(kind, tmp_path)
    expected = read_all(module, tmp_path)
    (tmp_path / "a+0/loop").symlink_to(target)
    (tmp_path / ".hidden").symlink_to("nowhere")
    assert read_all(module, tmp_path) == expected


@pytest.mark.parametrize("kind", ["speech", "shapes"])
def test_a_link_above_the_source_does_not_bring_in_the_validation_set(kind, tmp_path):
    module, _ = write_source(kind, tmp_path / "first")
    write_source(kind, tmp_path / "second")
    (tmp_path / "first/a+0/up").symlink_to(tmp_path)
    with pytest.raises(DataError, match="up is a link to a folder above"):
        read_all(module, tmp_path / "first")


def test_a_task_that_was_not_asked_for_may_be_unmounted(tmp_path):
    write_source("episodes", tmp_path)
    (tmp_path / "c+0").symlink_to("unmounted")
    assert len(EpisodeDataModule(train=tmp_path, taskvars=["a+0"]).dataset("train")) == 2


@pytest.mark.parametrize("linked", ["objects/chair/train", "targets/chair/train", "targets/chair/train/a_1.npz"])
def test_a_dangling_link_is_not_taken_for_an_optional_part_that_is_absent(linked, tmp_path):
    write_cloud(tmp_path / "objects/chair/train/a.xyz")
    (tmp_path / "objects/chair/train.txt").write_text("a\n")
    (tmp_path / "targets/chair/train").mkdir(parents=True)
    for copy in range(2):
        np.savez(tmp_path / f"targets/chair/train/a_{copy}.npz", coord=np.zeros((1, 3)))
    replace_by_link(tmp_path / linked, tmp_path / "disk")
    options = {"root": tmp_path / "objects/chair/train.txt", "targets": tmp_path / "targets"}
    assert read_all(VoxelDataModule, **options)
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    with pytest.raises(StorageError, match="is a link to"):
        read_all(VoxelDataModule, **options)


@pytest.mark.parametrize("name", ["data.mdb", "classes.json"])
def test_a_dangling_link_in_a_database(name, tmp_path):
    (link := write_datums(tmp_path / "lmdb", random_images(2)) / name).unlink(missing_ok=True)
    link.symlink_to("unmounted")
    with pytest.raises(StorageError, match=f"{name} is a link to"):
        LMDBDataModule(train=tmp_path / "lmdb").setup()


def test_a_listed_name_behind_a_dangling_link_is_not_skipped(tmp_path):
    write_clip(tmp_path / "audio/a.wav")
    (tmp_path / "audio/.store").symlink_to("unmounted")
    with pytest.raises(StorageError, match="store is a link to"):
        read_all(SequenceDataModule, ["a", ".store/b"], inputs=[Feature(tmp_path / "audio", ".wav")])


@pytest.mark.parametrize(
    ("target", "message"), [("unmounted", "is a link"), ("dog", "one folder"), (".", "one folder")]
)
def test_a_link_does_not_add_or_drop_a_class_in_convert(target, message, tmp_path, capsys):
    (tmp_path / "dog").mkdir()
    Image.new("RGB", (2, 2)).save(tmp_path / "dog/a.png")
    (tmp_path / "cat").symlink_to(target)
    assert main(["convert", str(tmp_path), "lmdb"]) == 1 and message in capsys.readouterr().err
