"""`feedline test` and `predict` with `--resume NAME`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from feedline.cli import main
from feedline.cli.evaluation import Evaluation
from feedline.cli.run_lock import lock_run
from support import children
from support.named_runs import fit, predicted
from support.pictures import CLASSES, class_files, write_files
from support.predictions import column, read_rows

pytestmark = pytest.mark.filterwarnings("ignore:No seed found")


def saver(**arguments):
    return {"class_path": "ModelCheckpoint", "init_args": arguments}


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
        (["predict", "--resume=broken"], "damaged YAML"),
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
