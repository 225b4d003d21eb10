"""Any name that the file system allows works, from the first listing to previews and checkpoints."""

import os
import pickle
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from feedline.callbacks import VisualizeEvery
from feedline.cli import main
from feedline.datamodules import EpisodeDataModule, Feature, LMDBDataModule, SequenceDataModule, VoxelDataModule
from feedline.datamodules.scenes import generate_scenes, read_scenes, write_scenes
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.sources import KINDS, write_clip, write_cloud, write_source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems allow fewer names")

LATIN, COMPOSED = os.fsdecode(b"caf\xe9"), "café"
APART = unicodedata.normalize("NFD", COMPOSED)
NAMES = [LATIN, APART, "line\nbreak", "back\\slash", " spaces ", "[*?]{a,b}", "~$%s#'\":", "-dash", "é" * 124, "📷"]
IDS = [ascii(name)[1:13] for name in NAMES]


@pytest.mark.parametrize("kind", KINDS)
def test_folders(kind, tmp_path):
    root = tmp_path.joinpath(*NAMES)
    module, files = write_source(kind, root, [f"{name}+0" for name in NAMES], count=1)
    data = module(train=root, cache_dir=root.with_name("packs"))
    assert len(pickle.loads(pickle.dumps(data.dataset("train")))) == len(files)


def test_each_file_keeps_its_own_content_also_beside_a_twin(tmp_path):
    names = [*NAMES, COMPOSED, "back/slash", "spaces ", "a.wav", "a"]
    for number, name in enumerate(names):
        write_clip(tmp_path / f"{name}.wav", number)
        write_cloud(tmp_path / f"{name}.xyz", number)
    speech = SequenceDataModule(train=tmp_path).batch("train", range(len(names)))
    assert dict(zip(speech["name"], (speech["input"][:, 0, 0] * 32768 // 100).tolist(), strict=True)) == {
        name: number for number, name in enumerate(names)
    }
    shapes = VoxelDataModule(train=tmp_path, voxel_size=1, labelled=False).batch("train", range(len(names)))
    assert shapes["name"] == [os.path.basename(names[number]) for number in shapes["target"].values[:, 2]]


@pytest.mark.parametrize(("listed", "stored"), [(COMPOSED, APART), (APART, COMPOSED)])
def test_accents_may_be_stored_otherwise_than_they_are_typed(listed, stored, tmp_path):
    write_clip(tmp_path / f"audio/{stored}/{stored}.wav")
    (tmp_path / "labels.csv").write_text(f"{listed}/{listed},{stored}\n", "utf-8")
    options = {"inputs": [Feature(tmp_path / "audio", ".wav")], "labels": tmp_path / "labels.csv"}
    speech = SequenceDataModule(train=[f"{listed}/{listed}"], classes=["tea", listed], **options)
    assert speech.batch("train", [0])["label"] == 1

    write_cloud(tmp_path / f"train/{stored}.xyz")
    (tmp_path / stored).mkdir()
    np.savez(tmp_path / stored / "pointcloud.npz", points=np.ones((1, 3)))
    for name in ("train.txt", "rooms.lst"):
        (tmp_path / name).write_text(listed, "utf-8")
        assert len(VoxelDataModule(train=tmp_path / name).dataset("train")) == 1

    write_source("episodes", tmp_path, [f"{stored}+0", "other+0"], count=1)
    (tmp_path / "words.pkl").write_bytes(pickle.dumps({listed: {0: torch.ones(1, 2, 2)}}))
    episodes = EpisodeDataModule(train=tmp_path, taskvars=[f"{listed}+0"], instructions=tmp_path / "words.pkl")
    assert episodes.batch("train", [0])["instr"].sum() == 4


def test_convert_and_the_database_that_it_writes(tmp_path):
    for root, names in (("train", NAMES), ("val", [COMPOSED])):
        for name in names:
            (tmp_path / root / name).mkdir(parents=True)
            Image.new("RGB", (2, 2)).save(tmp_path / root / name / f"{name}.png", "PNG")
    train, val = tmp_path / LATIN, tmp_path / ("é" * 127)
    assert main(["convert", str(tmp_path / "train"), str(train)]) == 0
    assert main(["convert", str(tmp_path / "val"), str(val), "--classes", str(train)]) == 0
    data = pickle.loads(pickle.dumps(LMDBDataModule(train=train, val=val)))
    assert data.classes == sorted(NAMES) and data.classes[data.batch("val", [0])["label"]] == APART
    assert "caf\\udce9" in data.preview(data.batch("train", range(10)))["image"].caption


@pytest.mark.parametrize("name", NAMES, ids=IDS)
def test_scene_files(name, tmp_path):
    write_scenes(tmp_path / name, scenes := generate_scenes("count", 2))
    assert np.array_equal(read_scenes(tmp_path / name).refs, scenes.refs)


@pytest.mark.parametrize("logger", ["files", "wandb"])
def test_previews_and_checkpoints(logger, tmp_path):
    for name in (LATIN, "line\nbreak"):
        write_clip(tmp_path / LATIN / f"{name}.wav")
    callbacks = [VisualizeEvery(1), every_step(run := tmp_path / f"{LATIN} run")]
    logs = {"logger": WandbLogger(save_dir=tmp_path)} if logger == "wandb" else {"default_root_dir": run}
    data = SequenceDataModule(train=tmp_path / LATIN, labels="^(....)")
    quiet_trainer(max_steps=1, callbacks=callbacks, **logs).fit(Probe(), data)
    wandb.finish()
    assert len(list(tmp_path.rglob("media/**/*.wav"))) == 4
    assert SequenceDataModule.load_from_checkpoint(run / "1.ckpt").classes == [LATIN, "line"]


def test_the_config_from_inspect_trains(tmp_path, capsys):
    write_source("speech", root := tmp_path / LATIN, [LATIN])
    assert main(["inspect", str(root)]) == 0
    (tmp_path / "config.yaml").write_text(capsys.readouterr().out, "utf-8")
    quiet = ["--trainer.max_steps=1", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
    assert main(["fit", f"--config={tmp_path / 'config.yaml'}", *quiet]) == 0
    saved = next(Path("runs").glob("feedline/*/config.yaml"))
    assert main(["fit", f"--config={saved}", f"--data.train={root}"]) == 0
