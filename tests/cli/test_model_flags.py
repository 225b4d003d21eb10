"""Flags for the model win over a checkpoint's, and the checkpoint over a config."""

import sys
from pathlib import Path

import pytest
import torch

from feedline.cli import main
from support.pictures import write_kind

pytestmark = pytest.mark.filterwarnings("ignore:No seed found")
MODELS = """
import torch
from lightning.pytorch import LightningModule

class Base(LightningModule):
    def __init__(self, width: int = 1, scale: float = 1.0, tag: str = "default"):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(width))
    def training_step(self, batch):
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)
    def predict_step(self, batch):
        return type(self).__name__, self.hparams.scale, self.hparams.get("tag"), self.weight.tolist()

class Trained(Base):
    pass

class Other(Base):
    pass

class Untagged(Base):
    def __init__(self, width: int = 1, scale: float = 1.0):
        super().__init__(width, scale)
"""


@pytest.fixture
def predict(monkeypatch):
    Path("flagged.py").write_text(MODELS)
    Path("other.yaml").write_text("{class_path: flagged.Other, init_args: {scale: 5}}")
    monkeypatch.syspath_prepend(Path.cwd())
    source = write_kind("shards", Path("pictures"))
    common = ["--data=ImageDataModule", f"--data.train={source}", f"--data.predict={source}", "--data.resize=8"]
    common += ["--trainer.logger=false", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    model = ["--model=flagged.Trained", "--model.width=2", "--model.scale=3", "--model.tag=stored"]
    assert main(["fit", *model, *common, "--trainer.max_steps=1"]) == 0

    def run(*flags):
        assert main(["predict", *flags, *common, f"--ckpt_path={next(Path().rglob('*.ckpt'))}"]) == 0
        (file,) = Path().rglob("predictions.pt")
        *shown, weights = torch.load(file)[0]
        file.unlink()
        assert weights == [-1, -1]
        return tuple(shown)

    yield run
    del sys.modules["flagged"]


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model", "flagged.Other", "--model.scale=4"], ("Other", 4, "stored")),
        (["--model.class_path=flagged.Other"], ("Other", 3, "stored")),
        (["--model=other.yaml"], ("Other", 5, "stored")),
        (["--model={class_path: flagged.Trained, init_args: {tag: new}}"], ("Trained", 3, "new")),
        (["--model=flagged.Trained", "--model.init_args", "{scale: 1}"], ("Trained", 1, "stored")),
        (["--model=flagged.Trained", "--model.init_args.tag", "default"], ("Trained", 3, "default")),
        (["--config={model: {class_path: flagged.Other, init_args: {scale: 9}}}"], ("Trained", 3, "stored")),
    ],
)
def test_flags_win_and_the_rest_is_the_checkpoints(predict, flags, expected):
    assert predict(*flags) == expected


@pytest.mark.slow
def test_the_stored_class_may_be_gone_and_arguments_that_are_lost_are_named(predict):
    del sys.modules["flagged"].Trained
    with pytest.warns(UserWarning, match="had tag, which flagged.Untagged does not take"):
        assert predict("--model=flagged.Untagged") == ("Untagged", 3, None)
