"""What release 0.2 (commit 1318474) stored, through `record.py`, still opens and goes on as it did."""

import gzip
import json
import tarfile
from itertools import chain, islice
from pathlib import Path

import pytest
import torch

from feedline import datamodules
from feedline.cli import main
from feedline.testing.probe import quiet_trainer
from support.released import LAST_STEP, SAVED_STEP, Keeper
from support.released_v2 import COMMANDS, RUNS, as_json, evaluation_of

RELEASE = Path(__file__).parent / "v2"
UNSAVED = {
    "clouds_augmented": ["transform"],
    "dataset": ["train", "fields"],
}
"""The arguments that a checkpoint cannot hold."""

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:feedline", "error:The checkpoint")


@pytest.fixture(scope="module")
def recorded():
    return json.loads(gzip.decompress((RELEASE / "batches.json.gz").read_bytes()))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(RELEASE / "data.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def beside_the_data(isolated, unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


def checkpoint_of(run):
    return RELEASE / f"checkpoints/{run}.ckpt"


def following_batches(data):
    epochs = [data.train_dataloader()] * LAST_STEP
    return as_json(list(islice(chain(*epochs), LAST_STEP - SAVED_STEP)))


@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_resumes_to_the_same_batches_classes_and_validation(run, recorded):
    data = RUNS[run]()
    data.load_state_dict(torch.load(checkpoint_of(run), weights_only=True)[type(data).__name__])
    assert {"train": following_batches(data)} | evaluation_of(data) == recorded[run]


@pytest.mark.sampled(12)
@pytest.mark.parametrize("run", RUNS)
def test_a_trainer_resumes_to_the_same_batches(run, recorded):
    model = Keeper()
    quiet_trainer(max_steps=LAST_STEP).fit(model, RUNS[run](), ckpt_path=checkpoint_of(run))
    assert as_json(model.batches) == recorded[run]["train"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("run", [run for run in RUNS if run not in ("concatenated", "merged")])
def test_a_checkpoints_arguments_rebuild_its_module(run, recorded):
    unsaved = {name: RUNS[run].keywords[name] for name in UNSAVED.get(run, [])}
    data = RUNS[run].func.load_from_checkpoint(checkpoint_of(run), **unsaved)
    assert {"train": following_batches(data)} | evaluation_of(data) == recorded[run]


def test_every_datamodule_of_the_release_has_a_checkpoint():
    later = {"DetectionDataModule", "TextDataModule", "VideoDataModule"}
    stored = {key for run in RUNS for key in torch.load(checkpoint_of(run), weights_only=True)}
    assert {name for name in datamodules.__all__ if name.endswith("DataModule")} - stored == later


def test_statistics_come_from_a_checkpoint_whose_data_is_absent(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    data = datamodules.TrajectoryDataModule.load_from_checkpoint(checkpoint_of("trajectories_lerobot"))
    ends = data.denormalize("action", torch.tensor([[-1.0, 0, 0], [1.0, 0, 0]]))
    assert ends[:, 0].tolist() == [0, 23]  # the first number of an action counts the frames


@pytest.mark.parametrize("name", COMMANDS)
def test_a_saved_config_resumes_to_the_same_weights(name, tmp_path):
    saved = RELEASE / "commands" / name
    resume = [f"--config={saved}/config.yaml", f"--ckpt_path={saved}/step={SAVED_STEP}.ckpt"]
    folders = [f"--trainer.default_root_dir={tmp_path}", f"--trainer.callbacks.dirpath={tmp_path}/saved"]
    assert main(["fit", *resume, *folders]) == 0
    resumed, unbroken = (torch.load(folder / f"step={LAST_STEP}.ckpt") for folder in (tmp_path / "saved", saved))
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"])
