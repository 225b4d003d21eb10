"""`feedline test` and `predict` with `--resume NAME`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from feedline.cli import main
from feedline.cli.evaluation import Evaluation
from feedline.cli.run_lock import lock_run
from support import children, corpora, objects, servers
from support.pictures import CLASSES, class_files, encoded, write_files
from support.predictions import column, read_rows

pytestmark = pytest.mark.filterwarnings("ignore:No seed found")

NEW = {f"new/{name}.png": encoded(np.full((9, 9, 3), 10 * n, np.uint8)) for n, name in enumerate("abc")}
IMAGES = {"train": "pictures", "val_fraction": 0.2, "stratify": "label", "resize": 8, "mean": 5, "std": 5}


def saver(**arguments):
    return {"class_path": "ModelCheckpoint", "init_args": arguments}


def fit(*flags, name="first", callbacks=(), data=None):
    """Five steps, of which the second has the lowest score and the first the highest."""
    write_files(Path("pictures"), class_files())
    write_files(Path(), NEW)
    trainer = {"max_steps": 5, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    trainer |= {"num_sanity_val_steps": 0, "callbacks": list(callbacks)}
    trainer["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": "runs", "name": "project"}}
    data = data or {"class_path": "ImageDataModule", "init_args": IMAGES | {"num_workers": 0}}
    config = {"model": "support.predictions.Counter", "data": data, "trainer": trainer}
    Path("fit.yaml").write_text(yaml.safe_dump(config))
    return main(["fit", "--config=fit.yaml", f"--resume={name}", *flags])


def predicted(*arguments):
    assert main(["predict", *arguments, "--output", "out.jsonl", "--overwrite"]) == 0
    return read_rows("out.jsonl")


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_predicts_with_its_best_checkpoint_and_without_its_data(capsys):
    assert fit(callbacks=[saver(monitor="score", save_top_k=2)]) == 0
    shutil.rmtree("pictures")
    before = files_of("runs")
    capsys.readouterr()
    assert main(["predict", "--resume", "first", "new"]) == 0
    printed = capsys.readouterr().out
    assert "step=2.ckpt\nIt is of step 2, and has the best score: 1." in printed
    table = Path(re.search("Predictions: (.+)", printed)[1])
    assert table.samefile("runs/project/first/predictions.csv")
    assert read_rows(table) == [
        {"index": n, "name": f"{name}.png", "label": CLASSES[2], "steps": 2, "tag": "first", "mean": 2 * n - 1}
        for n, name in enumerate("abc")
    ]
    table.unlink()
    assert files_of("runs") == before

    shutil.move("runs/project/first", "elsewhere")
    assert column(predicted("--resume=./elsewhere", "new/b.png"), "steps") == [2]
    next(Path("elsewhere").rglob("*step=2.ckpt")).unlink()
    assert column(predicted("--resume=elsewhere", "new/[bc].png"), "steps") == [5, 5]
    assert "best score of those that are left: 2" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callbacks", "flags", "step", "reason"),
    [
        ([], [], 5, "the latest, as the run monitors no score"),
        ([saver(monitor="score", mode="max")], [], 1, "has the best score: 5"),
        ([saver(monitor="score")], ["--ckpt_path=last"], 5, "the latest."),
        ([saver(monitor="score", filename="best", save_weights_only=True)], [], 2, "has the best score: 1"),
        ([saver(monitor="score", dirpath="shared", filename="best")], [], 2, "has the best score: 1"),
        ([saver(monitor="score", every_n_epochs=9)], [], 5, "none has a score for score yet"),
        ([saver(save_top_k=-1), saver(monitor="score", filename="best")], [], 2, "has the best score: 1"),
    ],
)
def test_which_checkpoint_is_taken(callbacks, flags, step, reason, capsys):
    assert fit(callbacks=callbacks) == 0
    assert predicted("--resume=first", "new", *flags)[0]["steps"] == step
    assert reason in capsys.readouterr().out


@pytest.mark.slow
def test_a_copy_of_a_run_keeps_to_its_own_checkpoints():
    best = [saver(monitor="score", filename="best")]
    assert fit(callbacks=best) == 0
    shutil.copytree("runs/project/first", "copy")
    assert fit("--trainer.max_steps=6", callbacks=best) == 0
    assert predicted("--resume=./copy", "new")[0]["steps"] == 2
    assert predicted("--resume=first", "new")[0]["steps"] == 6


@pytest.mark.slow
def test_the_config_is_that_of_the_checkpoint_and_flags_win():
    assert fit(callbacks=[saver(monitor="score")]) == 0
    assert fit("--model.tag=later", "--trainer.devices=1", callbacks=[saver(monitor="score")]) == 0
    assert Path("runs/project/first/config-1.yaml").exists()
    assert predicted("--resume=first", "new")[0]["tag"] == "first"
    assert predicted("--resume=first", "--model.tag", "flagged", "new")[0]["tag"] == "flagged"


@pytest.mark.slow
def test_a_run_from_a_cluster_predicts_on_this_machine():
    assert fit() == 0
    file = Path("runs/project/first/config.yaml")
    config = yaml.safe_load(file.read_text())
    config["trainer"] |= {"devices": 8, "num_nodes": 4, "strategy": "fsdp", "accelerator": "gpu"}
    file.write_text(yaml.safe_dump(config | {"ckpt_path": "gone.ckpt"}), "utf-8-sig", newline="\r\n")
    assert len(predicted("--resume=first", "new/a.png")) == 1


def hold_lock(folder):
    with lock_run(Path(folder), "first"):
        yield "locked"
        os.read(os.pipe()[0], 1)


@pytest.mark.slow
def test_a_run_that_is_training_may_remove_the_checkpoint_meanwhile(capsys, monkeypatch):
    from support.predictions import Counter

    assert fit(callbacks=[saver(monitor="score")]) == 0
    best = next(Path().rglob("*step=2.ckpt"))
    monkeypatch.setattr(Counter, "prepare_data", lambda _: best.unlink())
    process, connection = children.start(hold_lock, os.path.abspath("runs/project/first"))
    try:
        assert connection.poll(120)
        assert predicted("--resume=first", "new")[0]["steps"] == 2
    finally:
        process.kill()
    assert "still training" in capsys.readouterr().out and not best.exists()


@pytest.mark.slow
def test_testing_takes_the_held_out_share_or_a_path(capsys):
    def samples(*paths):
        capsys.readouterr()
        assert main(["test", "--resume=first", *paths]) == 0
        return float(re.search(r"samples\D+([\d.]+)", capsys.readouterr().out)[1])

    assert fit("--data.test_fraction=0.4") == 0
    assert samples() == 6
    shutil.copytree("pictures", "others", ignore=shutil.ignore_patterns("00.png"))
    shutil.rmtree("pictures")
    assert samples("others") == 14
    assert main(["validate", "--resume=first", "others"]) == 0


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
    arguments = {"train": "set/annotations/instances_train2017.json", "images": "set/train2017", "size": 64}
    assert fit(data={"class_path": "DetectionDataModule", "init_args": arguments | {"num_workers": 0}}) == 0
    black = encoded(np.zeros((*scenes[0].size, 3), np.uint8))
    write_files(Path("others"), {"000.png": black, "objects.json": json.dumps(objects.coco_json(scenes[:1]))})
    for path in ("others/objects.json", "others/000.png"):
        assert column(predicted("--resume=first", path), "mean") == [0]
    assert predicted("--resume=first", "others/objects.json", "--data.images=set/train2017")[0]["mean"] > 0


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


@pytest.mark.slow
def test_runs_are_found_where_fit_put_them(tmp_path, capsys):
    assert fit(f"--trainer.logger.save_dir={tmp_path}") == 0
    assert len(predicted("--resume=first", "new", f"--trainer.default_root_dir={tmp_path}")) == 3
    assert fit() == 0 and fit("--trainer.logger.name=other") == 0
    assert main(["predict", "--resume=first", "new"]) == 1
    assert "./runs/other/first, ./runs/project/first" in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_write_one_file():
    assert fit() == 0
    command = [sys.executable, "-m", "feedline", "predict", "--resume=first", "pictures", "--output=out.csv"]
    paths = os.pathsep.join([*sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    flags = ["--trainer.devices=2", "--data.batch_size=1"]
    done = subprocess.run([*command, *flags], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert column(read_rows("out.csv"), "name") == sorted(class_files())
    assert done.stdout.count("Predictions: ") == done.stdout.count("Checkpoint: ") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "--resume=frist", "new"], "no run 'frist' under .* Here are broken, first"),
        (["predict", "--resume=./runs", "new"], "not the folder of a run"),
        (["predict", "--resume=first", "new"], "no checkpoint that can be read"),
        (["predict", "--resume=first", "--ckpt_path=absent"], "no checkpoint file"),
        (["predict", "--resume=broken"], "not valid YAML"),
        (["predict", "--resume"], "needs a value"),
        (["predict", "--resume=first", ""], "PATH is empty"),
        (["predict", "--resume=first", "--output=a.txt"], "must name a format"),
        (["predict", "--resume=first", "--overwrite"], "needs --output"),
        (["test", "--resume=first", "--output=a.csv"], "is for predict"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    write_files(Path("runs/project"), {"first/config.yaml": "model: a", "broken/config.yaml": "a: [b"})
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


def test_paths_are_told_from_the_values_of_flags():
    words = ["a", "--data.mean", "-1", "b", "--overwrite", "c", "--output", "d.csv", "-c", "e", "--x=f", "--", "--g"]
    asked = Evaluation.of("predict", words)
    assert asked.paths == ["a", "b", "c", "--g"] and asked.words() == ["--data.mean=-1", "-c=e", "--x=f"]
