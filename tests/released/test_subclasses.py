"""A user's subclass may use, for its own ends, a name that Feedline has come to use too."""

import os
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from feedline import DataModule
from feedline.cli import main
from feedline.datamodules import CombinedDataModule, LMDBDataModule, SceneDataModule, SequenceDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.chains import SetDataModule

DATA = Path(__file__).parent / "v1/data"
NAMES = [
    "classes",
    "subset",
    "fold",
    "weights",
    "field",
]
BASES = {
    SetDataModule: {"train": [1, 2, 3] * 3},
    LMDBDataModule: {"train": str(DATA / "converted")},
    SceneDataModule: {"train": str(DATA / "scenes.txt"), "task": "object"},
    SequenceDataModule: {"train": str(DATA / "audio"), "labels": r"^(\w)"},
}
SUBCLASSES = """
class Argument(Base):
    def __init__(self, *, NAME: int, **common):
        super().__init__(**common)
        self.NAME = NAME

class SetFirst(Base):
    def __init__(self, *, NAME: int, **common):
        self.NAME = NAME
        super().__init__(**common)

class Constant(Base):
    NAME = 3

class Property(Base):
    NAME = property(lambda self: 3)
"""


def subclass(base, name, form):
    exec(SUBCLASSES.replace("NAME", name), scope := {"Base": base, "__name__": __name__})
    own = {name: 3} if form in ("Argument", "SetFirst") else {}
    return scope[form], BASES[base] | {"batch_size": 4, "num_workers": 0}, own


def shown(data):
    return [item.caption for item in data.preview(data.batch("train", [0, 1])).values()]


@pytest.mark.parametrize("form", ["Argument", "SetFirst", "Constant", "Property"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("base", BASES)
def test_the_value_stays_the_users_and_changes_nothing(base, name, form):
    kind, common, own = subclass(base, name, form)
    data, usual = kind(**common, **own), base(**common)
    assert plain(list(data.train_dataloader())) == plain(list(usual.train_dataloader()))
    assert data.describe_stream() == usual.describe_stream() and shown(data) == shown(usual)
    assert getattr(data, name) == 3 and own.items() <= data.hparams.items()
    assert len(CombinedDataModule(modules=[data, usual]).dataset("train")) == 2 * len(usual.dataset("train"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("base", BASES)
def test_the_argument_comes_back_from_a_checkpoint(base, name, tmp_path):
    kind, common, own = subclass(base, name, "Argument")
    quiet_trainer(max_steps=2, callbacks=[every_step(tmp_path)]).fit(unbroken := Probe(), kind(**common, **own))
    data = kind.load_from_checkpoint(tmp_path / "1.ckpt")
    quiet_trainer(max_steps=2).fit(resumed := Probe(), data, ckpt_path=tmp_path / "1.ckpt")
    assert getattr(data, name) == 3 and resumed.trained == unbroken.trained[1:]


@pytest.mark.parametrize("name", NAMES)
def test_a_models_hyperparameter_of_that_name_meets_none_of_ours(name, tmp_path):
    class Logged(LMDBDataModule):
        def __init__(self, **common):
            super().__init__(**common)
            self.save_hyperparameters()

    (model := Probe()).save_hyperparameters({name: 10})
    quiet_trainer(max_steps=1, logger=(logger := CSVLogger(tmp_path))).fit(model, Logged(**BASES[LMDBDataModule]))
    assert f"{name}: 10" in Path(logger.log_dir, "hparams.yaml").read_text()


@pytest.mark.parametrize("name", NAMES)
def test_the_command_line_gives_the_argument_to_the_subclass(name, monkeypatch):
    source = "from feedline.datamodules import LMDBDataModule as Base\n" + SUBCLASSES.replace("NAME", name)
    Path(f"own_{name}.py").write_text(source)
    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])
    model = ["--model=feedline.testing.probe.Probe", "--trainer.max_steps=1", "--trainer.logger=false"]
    data = [f"--data=own_{name}.Argument", f"--data.{name}=3", f"--data.train={DATA / 'raw'}"]
    assert (
        main(
            [
                "fit",
                *model,
                *data,
                "--seed_everything=0",
                "--trainer.accelerator=cpu",
                "--trainer.enable_progress_bar=false",
            ]
        )
        == 0
    )
    saved = torch.load(next(Path().glob("checkpoints/*.ckpt")), weights_only=True)
    assert saved[DataModule.CHECKPOINT_HYPER_PARAMS_KEY][name] == 3


@pytest.mark.parametrize("form", ["Argument", "SetFirst", "Property"])
@pytest.mark.parametrize("name", ["sample_rate", "crop", "tokenizer", "max_length", "pack", "characters", "splits"])
def test_the_later_names_of_speech_stay_the_users_too(name, form):
    test_the_value_stays_the_users_and_changes_nothing(SequenceDataModule, name, form)
