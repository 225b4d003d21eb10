"""Every shipped config and example script runs, and every source goes from `feedline inspect` to training."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import wandb
import yaml
import zarr

from feedline import ConfigError
from feedline.cli import main
from feedline.cli.demo import write_digits
from feedline.datamodules import LMDBDataModule
from feedline.examples.classifier import Classifier
from feedline.examples.fine_tuning import fine_tune
from feedline.examples.rehearsal import learn_in_turn
from feedline.testing.probe import quiet_trainer
from support import objects, shapes, texts, trajectories, videos
from support.labelled_clouds import write_parts
from support.lmdbs import random_images, write_datums
from support.pictures import class_files, encoded, picture, write_files
from support.speech import noises
from support.wandb_runs import history

ROOT = Path(__file__).parents[1]
QUIET = ["--trainer.enable_progress_bar=false", "--trainer.devices=1"]


def digits():
    write_digits()
    return "runs/digits/train_lmdb"


def cifar():
    Path("cifar").mkdir()
    for split in ("train", "test"):
        write_datums(Path(f"cifar/cifar10_{split}_lmdb"), random_images(150, (3, 32, 32)), [*range(10)] * 15)
    return "cifar"


def recordings():
    Path("recordings").mkdir()
    for take in range(30):
        soundfile.write(f"recordings/{take % 10}_tone_{take}.wav", np.sin(np.arange(900 + take) / (take + 2)) / 2, 8000)
    return "recordings"


def voices():
    for speaker in range(40):
        noises(f"voices/id{speaker}", [900, 1200], seed=speaker)
    return "voices"


def grids():
    np.save("grids.npy", np.random.default_rng(0).random((26, 16, 16, 16)) < 0.02)
    return "grids.npy"


def meshes():
    return str(shapes.write_modelnet(Path("ModelNet"), train=10))


def clouds():
    return str(shapes.write_hdf5_set(Path("clouds")))


def generated(*arguments):
    assert main(["generate", *arguments]) == 0
    return next(argument for argument in arguments if "/" in argument)


def scenes():
    return generated("scenes", "identification", "runs/identification.txt", "--examples=40")


def pairs():
    return generated("scenes", "configurations", "runs/list", "--object-sets=2", "--versions=3")


def episodes():
    return generated("episodes", "runs/reach", "--episodes=5", "--size=8")


def pictures():
    root = write_files(
        Path("set"), {f"{split}/{name}": each for split in ("train", "val") for name, each in class_files().items()}
    )
    return str(root)


def segmented():
    for number in range(10):
        pixels = picture(number)
        mask = (pixels[..., 0] > 128).astype(np.uint8)
        write_files(Path("set"), {f"images/{number}.png": encoded(pixels), f"masks/{number}.png": encoded(mask)})
    return "set/images"


def annotated():
    return str(objects.write("YOLO", objects.scenes()))


def clips():
    return str(videos.write_classes(Path("clips"), 30))


def corpus():
    return str(texts.write_lines(Path("corpus.jsonl"), texts.prose(60)))


def demonstrations():
    rows, group = np.arange(40), zarr.open_group("push.zarr", mode="w", zarr_format=2)
    group["meta/episode_ends"], group["data/img"] = np.arange(10, 41, 10), trajectories.pictures(rows)
    group["data/state"], group["data/action"] = np.sin(rows[:, None] + np.arange(5)), trajectories.states(rows)
    return "push.zarr"


RECOGNITION = ROOT / "configs/speech_recognition.yaml"  # tested beside its example, with a tiny model
WHISPER = ROOT / "configs/whisper.yaml"  # tested beside its example, with the published model
TWO_ROBOTS = ROOT / "configs/two_robots.yaml"  # which has two sources, and tests of its own
CONFIGS = {
    "imagenet": ("train", pictures),
    "chairs": ("train", grids),
    "cifar10": ("root", cifar),
    "detection": ("train", annotated),
    "digit_cells": ("train", digits),
    "digit_energy": ("train", digits),
    "digit_rehearsal": ("batch_size", lambda: 8),
    "digits": ("train", digits),
    "language_model": ("train", corpus),
    "modelnet": ("train", meshes),
    "episodes": ("train", episodes),
    "pusht": ("train", demonstrations),
    "scenes": ("train", scenes),
    "segmentation": ("train", segmented),
    "shapenet_part": ("train", lambda: write_parts(Path("parts"), train=12)),
    "speakers": ("train", voices),
    "spoken_digits": ("root", recordings),
    "video": ("train", clips),
}
SCRIPTS = {
    "action_chunking": demonstrations,
    "automaton": grids,
    "classifier": digits,
    "energy": digits,
    "language_model": corpus,
    "pointnet": meshes,
    "policy": episodes,
    "predictor": recordings,
    "relations": scenes,
    "self_classifier": digits,
    "speakers": voices,
    "spoken_digits": recordings,
    "video_classifier": clips,
}


def fit_briefly(config, *arguments):
    """What W&B holds after two steps, with every cadence due at the second."""
    for callback in config["trainer"]["callbacks"]:
        if "steps" in callback.get("init_args", {}):
            callback["init_args"] |= {"steps": 2, "start": 0}
    Path("brief.yaml").write_text(yaml.safe_dump(config))
    assert main(["fit", "--config=brief.yaml", "--trainer.max_steps=2", *QUIET, *arguments]) == 0
    wandb.finish()
    logged = {key: value for row in history("runs") for key, value in row.items()}
    scores = [value for key, value in logged.items() if key.startswith("val/")]
    assert scores and np.isfinite(scores).all()
    return logged


@pytest.mark.parametrize(
    "file", sorted(set(ROOT.glob("configs/*.yaml")) - {RECOGNITION, WHISPER, TWO_ROBOTS}), ids=lambda file: file.stem
)
@pytest.mark.sampled(4)
def test_shipped_configs(file):
    argument, write = CONFIGS[file.stem]
    smaller = ["--data.val=set", "--model.name=resnet10t", "--data.batch_size=4", "--data.crop=32", "--data.resize=36"]
    narrower = ["--model.name=resnet10t", "--model.pretrained=false", "--data.crop=32", "--data.batch_size=4"]
    quicker = ["--model.name=resnet10t", "--model.pretrained=false", "--data.size=64"]
    changes = {pictures: smaller, segmented: narrower, annotated: quicker}.get(write, [])
    fit_briefly(yaml.safe_load(file.read_text()), f"--data.{argument}={write()}", *changes)


@pytest.mark.parametrize(
    "write",
    [digits, pictures, recordings, scenes, pairs, episodes, demonstrations, grids, clouds, annotated, clips, corpus],
)
@pytest.mark.sampled(4)
def test_inspect_prints_a_config_that_trains_with_previews(write, capsys):
    source = write()
    capsys.readouterr()
    assert main(["inspect", source]) == 0
    logged = fit_briefly(yaml.safe_load(capsys.readouterr().out))
    assert {key.split("/")[1] for key in logged if key.startswith("batch/")} == {"train", "val", "augmented"}


@pytest.mark.slow
def test_fine_tuning_tells_three_photographs_apart(real_data):
    photographs = sorted(real_data.glob("photos/*.JPEG"))[:3]
    write_files(Path("set"), {f"{file.stem}/{n}.jpg": file.read_bytes() for file in photographs for n in range(10)})
    assert fine_tune("set", steps=12) == 1


@pytest.mark.slow
def test_rehearsal_keeps_the_first_task_that_plain_training_forgets():
    kept, forgotten = learn_in_turn(rehearse=True), learn_in_turn(rehearse=False)
    assert kept["val/task_0"] >= 0.8 > 0.3 > forgotten["val/task_0"]
    assert min(kept["val/task_1"], forgotten["val/task_1"]) >= 0.8


TESTED_APART = (
    *("co_training", "detector", "fine_tuning", "recogniser"),
    *("rehearsal", "segmentation", "shared", "whisper"),
)


@pytest.mark.parametrize(
    "file",
    sorted(file for file in ROOT.glob("examples/[a-z]*.py") if file.stem not in TESTED_APART),
    ids=lambda file: file.stem,
)
def test_scripts(file, monkeypatch):
    monkeypatch.setattr(sys, "argv", [file.name, SCRIPTS[file.stem]()])
    os.environ.update(PL_TRAINER_FAST_DEV_RUN="1", PL_TRAINER_DEVICES="1")
    trainer = runpy.run_path(str(file), run_name="__main__")["data"].trainer
    assert trainer.global_step == 1 and any(key.startswith("val/") for key in trainer.callback_metrics)


def test_the_classifier_names_wrong_channels_in_prediction_too():
    data = LMDBDataModule(predict=write_datums(Path("lmdb"), random_images(2)))
    with pytest.raises(ConfigError, match="Images have 3 channel"):
        quiet_trainer().predict(Classifier(channels=1), data)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("digits", "16-mixed"),
        ("digit_cells", "bf16-mixed"),
        ("episodes", "32-true"),
        ("pusht", "32-true"),
        ("scenes", "bf16-true"),
        ("spoken_digits", "32-true"),
    ],
)
@pytest.mark.sampled(3)
def test_shipped_configs_on_a_gpu(name, precision):
    config = yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())
    config["trainer"] |= {"logger": False, "max_steps": 6, "accelerator": "cuda", "precision": precision}
    config["trainer"] |= {"enable_model_summary": False}
    config["trainer"] |= dict.fromkeys(["limit_val_batches", "limit_test_batches"], 1)
    config["trainer"]["callbacks"].append({"class_path": "EmptyCacheEvery", "init_args": {"steps": 6}})
    for callback in config["trainer"]["callbacks"]:
        if "steps" in callback.get("init_args", {}):
            callback["init_args"] |= {"steps": 6, "start": 0}
    Path("brief.yaml").write_text(yaml.safe_dump(config))
    argument, write = CONFIGS[name]
    assert main(["fit", "--config=brief.yaml", *QUIET, f"--data.{argument}={write()}", "--data.batch_size=4"]) == 0
    assert [torch.load(path, "cpu")["global_step"] for path in Path("checkpoints").iterdir()][-1:] == [6]
    assert any(Path("media").rglob("step_00000006*")) == ("VisualizeEvery" in str(config))
