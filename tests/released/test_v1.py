"""What release 0.1 (commit 4ce4a2e) stored still opens and goes on as it did."""

import pickle
import warnings
from pathlib import Path

import pytest
import torch

from feedline import datamodules
from feedline.testing import plain
from support import released

RELEASE = Path(__file__).parent / "v1"


@pytest.fixture(autouse=True)
def beside_the_data(isolated, monkeypatch):
    monkeypatch.chdir(RELEASE / "data")


@pytest.mark.parametrize("run", released.RUNS)
def test_a_checkpoint_resumes_to_the_batches_that_followed_it(run):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The checkpoint")
        batches = released.fit(run, checkpoint=RELEASE / f"{run}.ckpt")
    assert len(batches) == released.LAST_STEP - released.SAVED_STEP
    assert plain(batches) == plain(torch.load(RELEASE / f"{run}.batches.pt", weights_only=True))


@pytest.mark.parametrize("run", [run for run in released.RUNS if run.startswith("sequences")])
def test_speech_resumes_without_a_pack(run, monkeypatch, tmp_path):
    monkeypatch.setattr(released, "SMALL", released.SMALL | {"pack": False, "cache_dir": tmp_path})
    test_a_checkpoint_resumes_to_the_batches_that_followed_it(run)
    assert list(tmp_path.glob("lengths-*")) and not list(tmp_path.glob("sequences-*"))


@pytest.mark.parametrize("run", ["lmdb_files", "cifar10", "sequences", "scenes", "scene_pairs", "episodes", "voxels"])
def test_a_checkpoints_arguments_rebuild_its_module(run):
    data = type(released.RUNS[run]()).load_from_checkpoint(RELEASE / f"{run}.ckpt")
    expected = torch.load(RELEASE / f"{run}.batches.pt", weights_only=True)[0]
    assert next(iter(data.train_dataloader()))["index"].tolist() == expected["index"].tolist()


def test_every_datamodule_of_the_release_has_a_checkpoint():
    recorded = {type(make()).__name__ for make in released.RUNS.values()}
    assert recorded == {name for name in datamodules.__all__ if name.endswith("DataModule")} - {
        "DetectionDataModule",
        "ImageDataModule",
        "PointCloudDataModule",
        "TextDataModule",
        "TrajectoryDataModule",
        "VideoDataModule",
    }


def test_the_classes_that_convert_noted_are_read():
    data = datamodules.LMDBDataModule(train="converted")
    assert data.preview(data.batch("train", [0, 9]))["image"].caption == "cat, dog"


def test_pickled_objects_load():
    ragged, draws, feature, scenes = pickle.loads((RELEASE / "objects.pickle").read_bytes())
    assert [rows.tolist() for rows in ragged] == [[0], [1, 2]]
    assert draws.shuffled(1000).tolist() == [123, 577, 396, 442, 295, 278]
    assert feature == datamodules.Feature("wav", ".wav", dim=2)
    assert len(datamodules.SceneDataModule(train=scenes).dataset("train")) == 2
