"""Every shipped config predicts from its run alone, for a whole source and for one file of it."""

import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning.pytorch import LightningModule
from test_examples import CONFIGS, QUIET, ROOT

from feedline.cli import main
from support.predictions import column, read_rows
from support.robots import write_two_robots

_TINY = ["--model.name=resnet10t", "--model.pretrained=false", "--data.batch_size=4"]
_HELD_OUT = "{class_path: feedline.examples.rehearsal.Digits, init_args: {tasks: [0], held_out: true}}"

# Each config's further flags, the columns after "index", and a pattern of single files.
EXPECTED = {
    "imagenet": ([*_TINY, "--data.val=set", "--data.crop=32", "--data.resize=36"], "name label probability", "*.png"),
    "chairs": ([], "name cells", None),
    "cifar10": ([], "name label", None),
    "detection": ([*_TINY, "--data.size=64"], "name image_id boxes labels scores", "*.png"),
    "digit_cells": ([], "name label probability", None),
    "digit_energy": ([], "name energy", None),
    "digits": ([], "name prediction", None),
    "language_model": (["--model.new_tokens=2"], "prompt text", None),
    "modelnet": ([], "name label probability", "*.off"),
    "episodes": ([], "task variation action", None),
    "pusht": ([], "episode frame task action", None),
    "scenes": ([], "prediction", None),
    "segmentation": ([*_TINY, "--data.crop=32"], "name mask", "*.png"),
    "speakers": ([], "name embedding", "*.wav"),
    "shapenet_part": ([], "name point_index point_label", "*.txt"),
    "spoken_digits": ([], "name label probability", "*.wav"),
    "video": (["--data.crop=16"], "name label probability", "*.mp4"),
}
TESTED_APART = ("digit_rehearsal", "speech_recognition", "two_robots", "whisper")
INSIDE = {"imagenet": "val", "cifar10": "cifar10_test_lmdb", "detection": "images/train"}


def fit(name, *flags):
    config = yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())
    config["trainer"] |= {"max_steps": 2, "limit_val_batches": 0, "limit_test_batches": 1, "logger": False}
    Path("brief.yaml").write_text(yaml.safe_dump(config))
    assert main(["fit", "--config=brief.yaml", "--resume=first", "--data.num_workers=0", *QUIET, *flags]) == 0


def predicted(*arguments):
    assert main(["predict", "--resume=first", *arguments, "--output=out.jsonl", "--overwrite"]) == 0
    return read_rows("out.jsonl")


def test_no_example_is_left_out():
    assert {file.stem for file in ROOT.glob("configs/*.yaml")} == {*EXPECTED, *TESTED_APART}
    for file in ROOT.glob("examples/[a-z]*.py"):
        for kind in vars(import_module(f"feedline.examples.{file.stem}")).values():
            if isinstance(kind, type) and LightningModule in kind.__mro__[1:]:
                assert kind.predict_step is not LightningModule.predict_step, kind


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_config_predicts_once_its_data_is_gone(name):
    flags, titles, pattern = EXPECTED[name]
    argument, write = CONFIGS[name]
    source = Path(write())
    if name == "episodes":
        flags = [f"--data.instructions={shutil.copy(source / 'instructions.pkl', '.')}"]
    fit(name, f"--data.{argument}={source}", *flags)
    new = source.rename(f"new{source.suffix}") / INSIDE.get(name, "")
    rows = predicted(str(new))
    assert list(rows[0]) == ["index", *titles.split()]
    assert column(rows, "index") == list(range(len(rows)))
    if pattern:
        file = max(new.rglob(pattern), key=lambda path: (len(path.parts), path))
        headerless = ["--data.fields=[x, 'y', z, nx, ny, nz, label]"] if file.suffix == ".txt" else []
        [row] = predicted(str(file), *headerless)
        assert set(row) == set(rows[0])


@pytest.mark.slow
def test_a_config_of_a_dataset_predicts():
    fit("digit_rehearsal")
    assert list(predicted(f"--data.predict={_HELD_OUT}")[0]) == ["index", "label", "probability"]


@pytest.mark.slow
def test_scenes_take_a_pattern():
    source = CONFIGS["scenes"][1]()
    fit("scenes")
    for name in ("a.txt", "b.txt"):
        shutil.copy(source, name)
    assert [Path(name).name for name in column(predicted("?.txt"), "set")] == ["a.txt"] * 40 + ["b.txt"] * 40


@pytest.mark.slow
def test_each_of_two_robots_gets_its_own_actions():
    aloha, panda = write_two_robots()
    fit("two_robots", f"--data.modules.aloha.train={aloha}", f"--data.modules.panda.train={panda}")
    new = {"aloha": aloha.rename("new"), "panda": panda.rename("new.hdf5")}
    for robot, size in (("aloha", 14), ("panda", 7)):
        rows = predicted(str(new[robot]), f"--source={robot}")
        assert list(rows[0]) == ["index", "source", "episode", "frame", "task", "action"]
        assert set(column(rows, "episode")) == set(range(6))
        assert np.shape(column(rows, "action"))[1:] == (8, size)


@pytest.mark.slow
def test_a_path_of_episodes_keeps_the_tasks_that_the_run_left_out():
    source = Path(CONFIGS["episodes"][1]())
    folders = sorted(path.name for path in source.glob("*+*"))
    flags = [f"--data.train={source}", f"--data.instructions={source / 'instructions.pkl'}"]
    fit("episodes", *flags, f"--data.taskvars=[{folders[0]}]", "--data.val_fraction=0.2", "--data.test_fraction=0.2")
    assert len(folders) > 1
    assert sorted({f"{row['task']}+{row['variation']}" for row in predicted(str(source))}) == folders


@pytest.mark.slow
def test_a_list_of_new_clips_is_not_read_from_the_video_root_of_the_run():
    source = Path(CONFIGS["video"][1]())
    names = [str(path.relative_to(source)) for path in sorted(source.rglob("*.mp4"))]
    Path("own.csv").write_text("video,label\n" + "".join(f"{name},{Path(name).parent.name}\n" for name in names))
    fit("video", "--data.train=own.csv", f"--data.video_root={source}", "--data.crop=16", "--model.classes=5")
    new = source.rename("new")
    (new / "list.csv").write_text(f"video\n{names[0]}\n")
    [row] = predicted("new/list.csv")
    assert row["label"] in {Path(name).parent.name for name in names}
