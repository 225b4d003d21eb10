import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import wandb
import yaml

from feedline import datamodules
from feedline.cli import main
from feedline.cli.demo import write_digits
from feedline.datamodules import CIFAR10DataModule
from support.lmdbs import random_images, write_datums
from support.manual import arguments_of
from support.wandb_runs import history

QUIET = ["--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]


@pytest.fixture
def cifar(tmp_path):
    """Arguments for the shipped config on noise in CIFAR-10's layout."""
    for name in ("cifar10_train_lmdb", "cifar10_test_lmdb"):
        write_datums(tmp_path / name, random_images(40, (3, 32, 32)), [number % 10 for number in range(40)])
    yield ["--config", "cifar10", "--data.root", str(tmp_path), "--data.batch_size=6", "--model.width=4", *QUIET]
    wandb.finish()


def test_the_cifar10_config_through_every_command(cifar, tmp_path, capsys):
    assert main(["fit", *cifar, "--trainer.max_steps=100"]) == 0
    wandb.finish()
    checkpoint = re.search(r"Checkpoint: (.+)", capsys.readouterr().out)[1]
    rows = history("runs")
    assert [row["trainer/global_step"] for row in rows if "train/loss" in row] == list(range(9, 100, 10))
    assert any("val/accuracy" in row for row in rows)
    saved = Path(checkpoint).parents[1] / "config.yaml"
    assert yaml.safe_load(saved.read_text())["data"]["init_args"]["val_fraction"] == 0.1
    assert len(CIFAR10DataModule.load_from_checkpoint(checkpoint).dataset("val")) == 4

    for command, metric in (("validate", "val/accuracy"), ("test", "test/accuracy")):
        assert main([command, "--config", str(saved), "--ckpt_path", checkpoint]) == 0
        assert metric in capsys.readouterr().out
    assert main(["predict", *cifar, f"--data.predict={tmp_path}/cifar10_test_lmdb", "--ckpt_path", checkpoint]) == 0
    predictions = torch.load(re.search(r"Predictions: (.+)", capsys.readouterr().out)[1])
    assert torch.cat(predictions).shape == (40,)
    assert main(["fit", *cifar, "--trainer.max_steps=105", "--ckpt_path", checkpoint]) == 0


@pytest.mark.slow
def test_classes_are_found_by_name_alone():
    command = [sys.executable, "-m", "feedline", "fit", "--data", "LMDBDataModule", "--print_config"]
    assert "stored_order" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.filterwarnings("ignore:No seed found")
def test_a_resume_restores_a_random_seed_and_ends_on_the_same_weights(cifar):
    def fit(folder, *more):
        saver = {"dirpath": folder, "filename": "{step}", "every_n_train_steps": 4, "save_top_k": -1}
        callbacks = yaml.safe_dump([{"class_path": "ModelCheckpoint", "init_args": saver}])
        arguments = ["--seed_everything=true", "--trainer.max_steps=12", "--trainer.logger=false"]
        assert main(["fit", *cifar, *arguments, f"--trainer.callbacks={callbacks}", *more]) == 0
        return torch.load(f"{folder}/step=12.ckpt")["state_dict"]

    torch.testing.assert_close(fit("whole"), fit("resumed", "--ckpt_path=whole/step=4.ckpt"), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:There is no --ckpt_path", "ignore:No seed found")
def test_a_model_in_the_working_folder_with_named_sets(cifar, tmp_path, capsys):
    Path("my_own_model.py").write_text("from support.training import Recorder\nclass Mine(Recorder): pass\n")
    path = tmp_path / "cifar10_test_lmdb"
    arguments = ["--model=my_own_model.Mine", "--data=LMDBDataModule", f"--data.val={{a: {path}, b: {path}}}"]
    assert main(["validate", *arguments, "--data.crop=[8, 8]", "--data.mean=[1, 2, 3]", *QUIET]) == 0
    assert capsys.readouterr().out.count("4.5") == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--data.root=absent", "no file or folder at"),
        ("--data.crop=50", "crop of 50x50"),
        ("--data.batch_size=0", "batch_size must be at least 1"),
        ("--data.mean=[1, 2]", "3 channel"),
        ("--data.bach_size=3", "bach_size"),
        ("--model.channels=1", "Images have 3 channel"),
        ("--model.classes=3", "labels from 0 to 2"),
        ("--model=absent.Model", "absent"),
        ("--config=cifar", "shipped config: chairs, cifar10"),
        ("--ckpt_path=absent.ckpt", "no checkpoint file"),
        (f"--ckpt_path={__file__}", "is damaged"),
        ("--trainer.accelerator=abacus", "abacus"),
    ],
)
@pytest.mark.sampled(3)
def test_a_mistake_prints_a_message_and_no_traceback(cifar, capsys, mistake, message):
    try:
        status = main(["fit", *cifar, "--trainer.logger=false", mistake])
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr().err
    assert status != 0 and message in printed and "Traceback" not in printed and len(printed.splitlines()) < 25


@pytest.mark.parametrize(
    ("mistake", "line"),
    [
        ("--data.batch_sise=3", "CIFAR10DataModule has no option 'batch_sise'. Did you mean batch_size?"),
        ("--model.widt=3", "Classifier has no option 'widt'. Did you mean width?"),
        ("--trainer.logger.ofline=true", "WandbLogger has no option 'ofline'. Did you mean offline?"),
        ("--trainer.max_stepz=3", "There is no option --trainer.max_stepz. Did you mean --trainer.max_steps?"),
        ("--batch_size=3", "There is no option --batch_size. Did you mean --data.batch_size?"),
        ("--zzz", "There is no option --zzz."),
        ("--config={trainer: {devises: 1}}", "There is no option 'trainer.devises'. Did you mean trainer.devices?"),
        ("--data=LMDBDatamodule", "There is no class or file 'LMDBDatamodule' for data. Did you mean LMDBDataModule?"),
        ("--data.batch_size=many", "data.batch_size: Expected int. Got value: many"),
    ],
)
@pytest.mark.sampled(3)
def test_a_misspelling_gets_one_line_with_the_nearest_name(cifar, capsys, mistake, line):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", *cifar, mistake])
    assert capsys.readouterr().err == f"feedline fit: error: {line}\n"


@pytest.mark.parametrize("name", [name for name in datamodules.__all__ if name.endswith("DataModule")])
def test_a_datamodules_help_has_each_argument_once_under_its_purpose(name, capsys):
    assert main(["fit", f"--data.help={name}"]) == 0
    text = capsys.readouterr().out
    listed = re.findall(r"(?m)^  --data\.(\w+)", text)
    assert sorted(listed) == sorted(arguments_of(getattr(datamodules, name))["defaults"])
    assert "--data.batch_size (default: " in text.partition("\nBatches:\n")[2].partition("\n\n")[0]


def test_the_help_is_short_and_says_where_the_rest_is(capsys):
    assert main(["fit", "--help"]) == 0
    short = capsys.readouterr().out
    assert len(short.splitlines()) <= 48 and max(map(len, short.splitlines())) <= 80 and "--help-all" in short
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--help-all"])
    whole = capsys.readouterr().out
    assert all(flag in whole for flag in ("--trainer.max_steps", "--resume", "--ckpt_path", "--print_config"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_are_read_as_people_save_them(encoding, capsys):
    Path("mine.yaml").write_text("# Größe\ntrainer:\n  default_root_dir: résumé\n", encoding, newline="\r\n")
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config=digits", "--config=mine.yaml", "--print_config"])
    assert yaml.safe_load(capsys.readouterr().out)["trainer"]["default_root_dir"] == "résumé"


@pytest.mark.slow
def test_configs_are_utf8_in_an_ascii_locale():
    Path("logger.yaml").write_text("class_path: CSVLogger\ninit_args: {save_dir: runs, prefix: 数字}\n", "utf-8")
    command = [
        sys.executable,
        "-m",
        "feedline",
        "fit",
        "-c",
        "digits",
        "--trainer.logger=logger.yaml",
        "--print_config",
    ]
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    printed = subprocess.run(command, env=ascii_locale, capture_output=True, check=True).stdout
    assert yaml.safe_load(printed)["trainer"]["logger"]["init_args"]["prefix"] == "数字"


def test_mistakes_of_a_first_day_get_one_line(capsys, monkeypatch):
    write_digits()
    short = ["--trainer.max_steps=2", "--trainer.logger=false", "--trainer.devices=1", "--resume=first"]
    assert main(["fit", "--config=digits", *short]) == 0
    assert "No validation ran, as training ended at step 2" in capsys.readouterr().out
    assert main(["fit", "--config=digit_cells", *short]) == 1
    assert "'first' trained another model" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["fit", "--config=speech_recognition", "--data.train=x", "--trainer.logger=false"]) == 1
    assert "needs the module 'transformers'" in capsys.readouterr().err
