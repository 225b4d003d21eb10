"""The PATH that `feedline test` and `predict` read in place of a run's own data."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from feedline.cli import main
from support import corpora, objects, servers
from support.named_runs import NEW, fit, predicted
from support.pictures import CLASSES, class_files, encoded, write_files
from support.predictions import column, read_rows

pytestmark = pytest.mark.filterwarnings("ignore:No seed found")


@pytest.mark.slow
def test_each_way_to_give_a_path():
    assert fit() == 0
    shutil.copytree("new", "2024")
    shutil.copytree("new", "-a: [b]")
    shutil.make_archive("packed", "zip", "new")
    everything = ["a.png", "b.png", "c.png"]
    for paths in (["2024"], ["packed.zip"], ["new/*.png"], ["new/{a,b,c}.png"], list(NEW)):
        assert column(predicted("--resume=first", *paths), "name") == everything
    assert main(["predict", "--resume=first", "--output=odd.csv", "--", "-a: [b]"]) == 0
    assert column(read_rows("odd.csv"), "name") == everything
    os.environ.update(no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
    with servers.python(Path.cwd(), None) as address:
        assert column(predicted("--resume=first", f"{address}/new/"), "name") == everything
        assert column(predicted("--resume=first", f"{address}/new/b.png"), "mean") == [1]


@pytest.mark.slow
def test_a_mixture_needs_its_module_named(capsys):
    modules = {
        name: {"class_path": "ImageDataModule", "init_args": {"train": name, "resize": 8}} for name in ("day", "night")
    }
    write_files(Path("day"), class_files())
    write_files(Path("night"), class_files())
    assert (
        fit(
            data={
                "class_path": "CombinedDataModule",
                "init_args": {"modules": modules, "mix": {"day": 1, "night": 3}, "num_workers": 0},
            }
        )
        == 0
    )
    shutil.rmtree("day")
    shutil.rmtree("night")
    assert main(["predict", "--resume=first", "new"]) == 1
    assert "--source: day, night" in capsys.readouterr().err
    rows = predicted("--resume=first", "new", "--source=night")
    assert [(row["name"], row["label"], row["module"]) for row in rows] == [(f"{n}.png", CLASSES[2], 1) for n in "abc"]
    assert column(rows, "source") == ["night"] * 3


@pytest.mark.slow
def test_new_images_are_not_taken_for_training_images_of_the_same_name():
    scenes = objects.scenes(6)
    write_files(Path("set"), objects.coco(scenes))
    arguments = {"train": "set/annotations/instances_train2017.json", "image_root": "set/train2017", "size": 64}
    assert fit(data={"class_path": "DetectionDataModule", "init_args": arguments | {"num_workers": 0}}) == 0
    black = encoded(np.zeros((*scenes[0].size, 3), np.uint8))
    write_files(Path("others"), {"000.png": black, "objects.json": json.dumps(objects.coco_json(scenes[:1]))})
    for path in ("others/objects.json", "others/000.png"):
        assert column(predicted("--resume=first", path), "mean") == [0]
    assert predicted("--resume=first", "others/objects.json", "--data.image_root=set/train2017")[0]["mean"] > 0


@pytest.mark.slow
def test_new_recordings_are_not_taken_for_those_in_the_folder_of_inputs():
    for folder, level in (("wav", 0.25), ("others", 0.5)):
        write_files(Path(folder), {f"{name}.wav": corpora.encoded(np.full(400, level)) for name in "ab"})
    write_files(Path(), {"names.lst": "a\nb"})
    arguments = {"train": "names.lst", "inputs": [{"folder": "wav", "ext": ".wav"}], "num_workers": 0}
    assert fit(data={"class_path": "SequenceDataModule", "init_args": arguments}) == 0
    for paths in (["others"], ["others/*.wav"], ["others/a.wav", "others/b.wav"]):
        rows = predicted("--resume=first", *paths)
        assert [(row["name"], row["mean"]) for row in rows] == [("a", 0.5), ("b", 0.5)]
    assert column(predicted("--resume=first", "names.lst"), "mean") == [0.25, 0.25]


@pytest.mark.slow
def test_new_frames_are_not_taken_for_those_in_the_folder_of_inputs(capsys):
    for folder, level in (("mel", 1), ("pitch", 2), ("others", 3)):
        Path(folder).mkdir()
        for name in "ab":
            np.save(f"{folder}/{name}.npy", np.full((20, 1), level, np.float32))
    write_files(Path(), {"names.lst": "a\nb"})

    def fit_on(*folders):
        inputs = [{"folder": folder, "ext": ".npy"} for folder in folders]
        arguments = {"train": "names.lst", "inputs": inputs, "num_workers": 0}
        assert fit(name=f"of{len(folders)}", data={"class_path": "SequenceDataModule", "init_args": arguments}) == 0

    fit_on("mel")
    for path in ("others", "others/*.npy"):
        assert column(predicted("--resume=of1", path), "mean") == [3, 3]
    fit_on("mel", "pitch")
    assert main(["predict", "--resume=of2", "others"]) == 1
    assert "--data.inputs" in capsys.readouterr().err
    assert column(predicted("--resume=of2", "names.lst"), "mean") == [1.5, 1.5]


def write_recordings(folder, level):
    write_files(Path(folder), {f"{name}.wav": corpora.encoded(np.full(400, level)) for name in "ab"})


def fit_speech(name, **arguments):
    assert fit(name=name, data={"class_path": "SequenceDataModule", "init_args": arguments | {"num_workers": 0}}) == 0


def scored(capsys, metric, *arguments):
    capsys.readouterr()
    assert main(["test", *arguments]) == 0
    return float(re.search(rf"{metric}\D+([\d.]+)", capsys.readouterr().out)[1])


@pytest.mark.slow
@pytest.mark.parametrize("has_inputs", [True, False])
def test_new_recordings_are_not_scored_against_the_runs_outputs(has_inputs, capsys):
    for folder, level in (("wav", 0.125), ("clean", 0.25), ("others", 0.5), ("their_clean", 0.75)):
        write_recordings(folder, level)
        for name in "ab":
            np.full(400, level, np.float32).tofile(f"{folder}/{name}.f0")
    write_files(Path(), {"names.lst": "a\nb"})
    source = {"train": "names.lst", "inputs": [{"folder": "wav", "ext": ".wav"}]} if has_inputs else {"train": "wav"}
    fit_speech("apart", **source, outputs=[{"folder": "clean", "ext": ".wav"}])
    assert main(["test", "--resume=apart", "others"]) == 1 and "--data.outputs" in capsys.readouterr().err
    theirs = "--data.outputs=[{folder: their_clean, ext: .wav}]"
    assert scored(capsys, "mean_output", "--resume=apart", "others", theirs) == 0.75
    assert scored(capsys, "mean_output", "--resume=apart", source["train"]) == 0.25
    fit_speech("among", **source, outputs=[{"folder": "wav", "ext": ".f0"}])
    assert scored(capsys, "mean_output", "--resume=among", "others") == 0.5


@pytest.mark.slow
def test_new_recordings_do_not_get_the_runs_labels(capsys):
    write_recordings("wav", 0.25)
    write_recordings("others", 0.5)
    write_files(Path("wav"), {"c.wav": corpora.encoded(np.full(400, 0.75))})
    write_files(Path(), {"own.csv": "name,label\na,x\nb,y\nc,z", "theirs.csv": "name,label\na,z\nb,z"})
    fit_speech("table", train="wav", labels="own.csv")
    assert main(["test", "--resume=table", "others"]) == 1 and "--data.labels" in capsys.readouterr().err
    assert scored(capsys, "mean_label", "--resume=table", "others", "--data.labels=theirs.csv") == 2
    assert scored(capsys, "mean_label", "--resume=table", "./wav") == 1
    fit_speech("names", train="wav", labels="^(.)")
    assert scored(capsys, "mean_label", "--resume=names", "others") == 0.5
    shutil.rmtree("wav")
    os.remove("own.csv")
    for run, label in (("table", "z"), ("names", "c")):
        assert column(predicted(f"--resume={run}", "others"), "label") == [label, label]


@pytest.mark.slow
def test_a_path_is_taken_whole_whatever_limits_the_run_had(capsys):
    assert fit("--trainer.limit_predict_batches=1", "--trainer.limit_test_batches=1", "--data.eval_batch_size=2") == 0
    assert len(predicted("--resume=first", "new")) == 3
    assert len(predicted("--resume=first", "new", "--trainer.limit_predict_batches=1")) == 2
    capsys.readouterr()
    assert main(["test", "--resume=first", "pictures"]) == 0
    assert float(re.search(r"samples\D+([\d.]+)", capsys.readouterr().out)[1]) == len(class_files())


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_predictions_may_lie_among_the_pictures(suffix):
    assert fit() == 0
    command = ["predict", "--resume=first", "new", f"--output=new/predictions{suffix}", "--overwrite"]
    assert main(command) == 0
    shutil.copy("new/a.png", "new/d.png")
    assert main(command) == 0
    assert column(read_rows(f"new/predictions{suffix}"), "name") == ["a.png", "b.png", "c.png", "d.png"]
