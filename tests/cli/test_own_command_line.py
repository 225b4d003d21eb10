"""No key is written down by a user's own `LightningCLI`, or by a subclass of a DataModule."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import wandb
import yaml
from lightning.pytorch.cli import LightningCLI

from feedline.datamodules import CombinedDataModule, ImageDataModule
from feedline.testing.probe import Probe
from support.pictures import write_kind

pytestmark = pytest.mark.filterwarnings("ignore:No seed found")
TOKEN = "hush-hush-token"
OPTIONS = {"headers": {"Authorization": f"Bearer {TOKEN}"}}


class Model(Probe):
    def __init__(self, note: str = "so that there is something to log"):
        super().__init__()
        self.save_hyperparameters()


class WithToken(ImageDataModule):
    def __init__(self, source: str, token: str, spare: str, size: int = 8):
        super().__init__(train=source, resize=size, storage_options={"headers": {"Authorization": f"Bearer {token}"}})
        self.save_hyperparameters()


class Mixture(CombinedDataModule):
    def __init__(self, modules):
        super().__init__(modules=modules)
        self.save_hyperparameters()


def spec(kind, **arguments):
    return {"class_path": f"{kind.__module__}.{kind.__name__}", "init_args": arguments}


def files_with_keys():
    return [file for file in Path().rglob("*") if file.is_file() and b"hush" in file.read_bytes()]


@pytest.mark.parametrize("logger", ["CSVLogger", pytest.param("WandbLogger", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["nested", "plain", "subclass"])
def test_nothing_that_a_run_writes_holds_a_key(kind, logger, monkeypatch):
    source = str(write_kind("shards", Path("pictures")))
    unused = "http://me:p@hush/ hush@127.0.0.1:1/a.tar?sig=hush"
    plain = spec(ImageDataModule, train=source, predict=unused, resize=8, storage_options=OPTIONS)
    data = {
        "plain": plain,
        "nested": spec(CombinedDataModule, modules=[plain, plain]),
        "subclass": spec(WithToken, source=source, token=TOKEN, spare=unused),
    }[kind]
    loggers = {"class_path": logger, "init_args": {"save_dir": "logs"}}
    trainer = {"max_steps": 1, "accelerator": "cpu", "logger": loggers, "enable_progress_bar": False}
    Path("logs").mkdir()
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", f"--data={data}", f"--trainer={trainer}"])
    with patch.dict(os.environ):
        os.environ.pop("WANDB_X_DISABLE_META", None)
        cli = LightningCLI(Model)
        wandb.finish()
        wandb.teardown()

    written = {file.name for file in Path().rglob("*")} | {file.suffix for file in Path().rglob("*")}
    assert {".ckpt", "hparams.yaml" if logger == "CSVLogger" else ".wandb"} <= written
    assert files_with_keys() == []
    saved = next(Path("logs").rglob("config.yaml")).read_text()
    assert "http://127.0.0.1:1/a.tar" in saved and yaml.safe_load(saved)["trainer"]["max_steps"] == 1
    assert TOKEN in str(cli.config)


def test_a_subclass_that_saves_its_arguments_keeps_all_but_the_keys():
    data = WithToken("http://me:hush@127.0.0.1:1/a.tar", TOKEN, "spare")
    for arguments in (data.hparams, data.hparams_initial):
        assert "hush" not in repr(arguments)
        assert (arguments["source"], arguments["spare"], arguments["size"]) == ("http://127.0.0.1:1/a.tar", "spare", 8)
    assert "modules" not in Mixture([data]).hparams
