"""The container, codec and sampler of docs/development.md, each registered by its one line."""

import sqlite3
import struct
import zlib
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from feedline import ConfigError, DataError, codecs, sampling, storage
from feedline.cli import main
from feedline.datamodules import Feature, ImageDataModule, LMDBDataModule, SequenceDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.docs import ROOT, runnable
from support.lmdbs import datum, random_images, write_datums
from support.pictures import write_kind
from support.sources import KINDS, write_clip, write_source


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    exec("\n".join(runnable(ROOT / "docs/development.md")), written := {"__name__": __name__})
    monkeypatch.setattr(storage, "CONTAINERS", [*storage.CONTAINERS, written["SQLiteArchive"]])
    monkeypatch.setitem(codecs.FRAMES, ".htk", written["decode_htk"])
    monkeypatch.setitem(sampling.SAMPLERS, "rotated", written["Rotated"])


def archived(folder, prefix=""):
    files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    rows = [(prefix + name, len(each), min(each, zlib.compress(each), key=len)) for name, each in files.items()]
    with closing(sqlite3.connect("source.sqlar")) as database, database:
        database.execute("CREATE TABLE sqlar (name TEXT PRIMARY KEY, sz INT, data BLOB)")
        database.executemany("INSERT INTO sqlar VALUES (?, ?, ?)", rows)
    return "source.sqlar"


def read_all(module, source, **options):
    return plain(list(module(train=source, **options).train_dataloader()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_container_serves_every_source_of_files(kind, tmp_path):
    module, _ = write_source(kind, tmp_path / "source")
    assert read_all(module, archived(tmp_path / "source")) == read_all(module, tmp_path / "source")
    (tmp_path / "cut.sqlar").write_bytes(b"SQLite")
    with pytest.raises(DataError, match="cut.sqlar: a damaged archive"):
        read_all(module, tmp_path / "cut.sqlar")


@pytest.mark.parametrize("stored_as", ["png", "raw"])
def test_a_new_container_serves_images_although_its_buffers_do_not_last(stored_as, tmp_path):
    for number, image in enumerate(images := random_images(9)):
        if stored_as == "png":
            Image.fromarray(image.transpose(1, 2, 0)).save(tmp_path / f"{number}.png")
        else:
            (tmp_path / str(number)).write_bytes(datum(image))
    data = LMDBDataModule(train=archived(tmp_path), dtype="uint8")
    for _ in range(2):
        served = sorted(image.numpy().tobytes() for image in data.batch("train", range(9))["image"])
        assert served == sorted(image.tobytes() for image in images)


def test_a_new_codec(tmp_path):
    frames = np.arange(6.0).reshape(3, 2)
    (tmp_path / "a.htk").write_bytes(content := struct.pack(">IIHH", 3, 100_000, 8, 6) + frames.astype(">f4").tobytes())
    (tmp_path / "b.htk").write_bytes(content[:-8])
    options = {"inputs": [Feature(tmp_path, ".htk", dim=2)]}
    assert SequenceDataModule(train=["a"], **options).batch("train", [0])["input"].tolist() == [frames.tolist()]
    with pytest.raises(DataError, match="b.htk: it does not hold the 3 frames"):
        SequenceDataModule(train=["b"], **options).setup()


def test_a_new_sampler(tmp_path):
    options = {"train": write_datums(tmp_path / "lmdb", random_images(20)), "batch_size": 20}
    quiet_trainer(max_steps=4, callbacks=[every_step("run")]).fit(
        probe := Probe(), LMDBDataModule(**options, shuffle="rotated")
    )
    epochs = np.array(probe.trained_ids)[..., 1]
    assert (np.diff(epochs) % 20 == 1).all() and len(set(epochs[:, 0])) > 1
    with pytest.raises(ConfigError, match="shuffle was 'rotated' and is now True"):
        quiet_trainer(max_steps=4).fit(Probe(), LMDBDataModule(**options), ckpt_path="run/1.ckpt")
    with pytest.raises(ConfigError, match="shuffle must be one of True, False, 'blocks', 'rotated', but is 'rotate'"):
        LMDBDataModule(shuffle="rotate")
    command = [
        "fit",
        "--model=feedline.testing.probe.Probe",
        "--data=LMDBDataModule",
        f"--data.train={options['train']}",
    ]
    command += ["--trainer.fast_dev_run=1", "--trainer.accelerator=cpu", "--seed_everything=0"]
    assert [main([*command, f"--data.shuffle={value}"]) for value in ("rotated", "false", "rotate")] == [0, 0, 1]


def test_a_new_codec_renews_the_pack_of_files_that_were_read_as_raw_floats(tmp_path, monkeypatch):
    (tmp_path / "a.be").write_bytes(np.array([0.3, 1, 2], ">f4").tobytes())
    SequenceDataModule(**(options := {"train": ["a"], "inputs": [Feature(tmp_path, ".be")]})).setup()
    monkeypatch.setitem(codecs.FRAMES, ".be", lambda content: np.frombuffer(content, ">f4"))
    assert SequenceDataModule(**options).batch("train", [0])["input"].flatten().tolist() == pytest.approx([0.3, 1, 2])


def test_a_container_whose_keys_would_pass_for_hidden_is_refused(tmp_path):
    write_clip(tmp_path / "b.wav")
    with pytest.raises(DataError, match="'./b.wav' is no plain relative path"):
        SequenceDataModule(train=archived(tmp_path, "./")).setup()


def test_a_new_container_serves_class_folders(tmp_path):
    source = write_kind("class folders", tmp_path / "set")
    assert read_all(ImageDataModule, archived(source), resize=8) == read_all(ImageDataModule, source, resize=8)
