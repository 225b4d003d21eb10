"""`resident="auto"` never costs a run its memory."""

import logging

import numpy as np
import pytest
import torch

from feedline import Draws
from feedline.datamodules import EpisodeDataModule, LMDBDataModule
from feedline.datamodules.images.batches.on_device import ImageBuilder
from feedline.delivery.tensors import map_tensors
from feedline.testing import plain
from feedline.testing.probe import Probe
from support.episodes import write_root
from support.gpus import gpu_of, gpu_trainer
from support.lmdbs import random_images, write_datums

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """24.6 MB of pixels."""
    return write_datums(tmp_path_factory.mktemp("data") / "lmdb", random_images(8000, (3, 32, 32)))


class Hungry(Probe):
    """Needs `mebibytes(step)` during each step."""

    def __init__(self, mebibytes):
        super().__init__()
        self.mebibytes, self.choices = mebibytes, []

    def training_step(self, batch, batch_idx):
        torch.empty(self.mebibytes(self.global_step) << 20, dtype=torch.uint8, device="cuda")
        self.choices.append({name: text.split()[0] for name, text in self.trainer.datamodule.residency.choices.items()})
        return super().training_step(batch, batch_idx)


def fit(images, size, mebibytes, steps=12, trainer=(), **options):
    data = LMDBDataModule(**{"train": images, "mean": 3, "pad": 2, "num_workers": 0} | options)
    with gpu_of(size):
        gpu_trainer(max_steps=steps, **dict(trainer)).fit(model := Hungry(mebibytes), data)
    return model, data.residency.choices


def test_a_model_that_needs_nearly_all_of_the_gpu_trains(images):
    model, choices = fit(images, 400, lambda _: 330)
    assert len(model.trained) == 12 and "that the model leaves" in choices["train"]


@pytest.mark.parametrize(("size", "need"), [(64, 1), (128, 1), (128, 60), (400, 200), (400, 280), (1000, 330)])
@pytest.mark.sampled(3)
def test_whatever_is_chosen_the_run_ends_on_the_streamed_batches(images, size, need):
    model, choices = fit(images, size, lambda _: need, steps=30, batch_size=64)
    assert model.trained == fit(images, size, lambda _: need, steps=30, batch_size=64, resident=False)[0].trained
    assert choices["train"].startswith("resident" if size - need > 110 else "streamed")
    assert torch.cuda.max_memory_reserved() < size << 20


@pytest.mark.parametrize("accumulation", [1, 5])
def test_it_streams_until_the_optimizer_has_stepped(images, accumulation):
    model, _ = fit(images, 1000, lambda _: 1, trainer={"accumulate_grad_batches": accumulation})
    routes = [choices["train"] for choices in model.choices]
    assert set(routes[: 4 * accumulation]) == {"streamed"} and routes[-1] == "resident"


def test_a_peak_that_shows_only_after_the_first_update_is_respected(images):
    _, choices = fit(images, 400, lambda step: 330 if step else 1, trainer={"accumulate_grad_batches": 6}, steps=7)
    assert choices["train"].startswith("streamed")


@pytest.mark.parametrize(("size", "validation"), [(110, "streamed"), (1000, "resident")])
def test_training_gets_the_budget_before_validation(images, size, validation):
    checks = {"val_check_interval": 3, "limit_val_batches": 6, "num_sanity_val_steps": 6}
    model, _ = fit(images, size, lambda _: 1, val=images, trainer=checks)
    assert model.choices[3] == {"val": "streamed", "train": "streamed"}
    assert model.choices[-1] == {"val": validation, "train": "resident"}


def test_a_later_error_says_what_feedline_holds_and_how_to_release_it(images):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        fit(images, 400, lambda step: 380 if step > 8 else 1)
    [note] = raised.value.__notes__
    assert "to keep 'train' on cuda:0" in note and "resident=False" in note
    assert 24.6 < float(note.split()[4]) < 200
    del raised
    assert len(fit(images, 400, lambda step: 380 if step > 8 else 1, resident=False)[0].trained) == 12


def test_a_plain_loop_is_told_the_same(images, caplog):
    data = LMDBDataModule(train=images, device="cuda", steps_per_epoch=6)
    with gpu_of(400), caplog.at_level(logging.WARNING, "feedline"):
        assert sum(1 for _ in data.train_dataloader()) == 6
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(390 << 20, dtype=torch.uint8, device="cuda")
        assert "Feedline holds up to" in caplog.text and "teardown()" in caplog.text
        data.teardown()
        assert torch.empty(390 << 20, dtype=torch.uint8, device="cuda").numel()


def test_memory_that_runs_out_while_building_makes_it_stream(images, monkeypatch):
    usual = ImageBuilder.finish

    def greedy(self, parts):
        if "picks" in parts:
            torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
        return usual(self, parts)

    monkeypatch.setattr(ImageBuilder, "finish", greedy)
    options = {"train": images, "steps_per_epoch": 9}
    with gpu_of(400):
        batches = list((data := LMDBDataModule(**options, device="cuda")).train_dataloader())
    assert plain(batches) == plain(list(LMDBDataModule(**options).train_dataloader()))
    assert "memory ran out" in data.residency.choices["train"] and data.residency.advice() is None


@pytest.mark.standin
def test_a_limit_on_the_processs_share_counts(images):
    with gpu_of(1000):
        torch.cuda.set_per_process_memory_fraction(0.4)
        data = LMDBDataModule(train=images)
        gpu_trainer(max_steps=12).fit(Hungry(lambda _: 330), data)
    assert data.residency.choices["train"].startswith("streamed")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad": 4, "crop": 20, "mean": "mean.npy", "channels_last": True},
        {"dtype": "uint8", "pad": 1, "channels_last": True},
        {"dtype": "bfloat16", "crop": 30},
        {"unit_rgb": True, "trajectories": True},
        {"ragged": True, "gripper_map": False},
    ],
    ids=str,
)
def test_builders_stay_within_the_working_memory_that_they_state(options, images, tmp_path):
    np.save("mean.npy", np.ones((3, 32, 32)))
    write_root(tmp_path, [3] * 4, size=(16, 16))
    is_episodes = {"unit_rgb", "ragged"} & options.keys()
    data = EpisodeDataModule(train=tmp_path, **options) if is_episodes else LMDBDataModule(train=images, **options)
    split, indices = data.dataset("train"), np.arange(64) % 4
    (builder := split.dataset.device_builder(split, torch.device("cuda", 0), training=True)).load(0)
    parts = builder.prepare(indices, Draws(0, 0, np.arange(64)))
    builder.finish(map_tensors(torch.Tensor.cuda, parts))  # which sends the constants
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    builder.finish(map_tensors(torch.Tensor.cuda, parts))
    used = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert used <= 64 * builder.working_bytes() <= 4 * used


def test_steps_are_watched_across_reloaded_loaders(images):
    trainer = {"reload_dataloaders_every_n_epochs": 1}
    assert fit(images, 1000, lambda _: 1, trainer=trainer, steps_per_epoch=3)[1]["train"].startswith("resident")
