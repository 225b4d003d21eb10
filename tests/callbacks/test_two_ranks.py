import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from feedline.callbacks import RandomState, SummarizeEvery, TestEvery, ValidateEvery, VisualizeEvery
from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import quiet_trainer
from support.lmdbs import random_images, write_datums
from support.models import MemoryLogger, Noisy
from support.ranks import on_two_ranks


class Scored(Noisy):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        super().test_step(batch, batch_idx, dataloader_idx)
        self.log("test_output", self.net(batch["image"]).mean())


def module(folder):
    return LMDBDataModule(
        train=folder / "20", val=folder / "11", test=folder / "11", batch_size=2, mean=128, std=64, seed=0
    )


def scenarios(folder):
    def run(callbacks, seed=0, checkpoint=None):
        model, logger = Scored(), MemoryLogger()
        callbacks = [ValidateEvery(4, start=5), RandomState(), *callbacks]
        trainer = quiet_trainer(devices=2, strategy="ddp", max_steps=12, callbacks=callbacks, logger=logger)
        seed_everything(seed + trainer.global_rank)
        trainer.fit(model, module(folder), ckpt_path=checkpoint)
        return {"calls": model.calls, "weights": dict(model.named_parameters()), "rows": logger.rows}

    saver = ModelCheckpoint(folder, "{step}", monitor="test_step", save_top_k=-1)
    watchers = [TestEvery(3), VisualizeEvery(6, kind="blank"), SummarizeEvery(10), saver]
    samples = module(folder).dataset("test")
    plain = {"shuffled": DataLoader(samples, 4, shuffle=True), "one batch": DataLoader(samples, 11)}
    return {
        "watched": run(watchers),
        "alone": run([]),
        "resumed": run([TestEvery(3)], seed=50, checkpoint=folder / "step=6.ckpt"),
        "plain": run([TestEvery(12, dataloaders=plain)]),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for count in (20, 11):
        write_datums(folder / str(count), random_images(count))
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return on_two_ranks(scenarios, folder)


def series(run, key):
    return {step: row[key] for step, row in run["rows"] if key in row}


def test_firing_steps(ranks):
    for rank in ranks:
        assert (rank["watched"]["calls"]["validation"], rank["watched"]["calls"]["test"]) == ([8, 12], [3, 6, 9, 12])
        assert (rank["resumed"]["calls"]["validation"], rank["resumed"]["calls"]["test"]) == ([8, 12], [9, 12])
    assert [{step for step, _ in rank["watched"]["calls"]["visualize"]} for rank in ranks] == [{0, 6, 12}, {0}]
    assert series(ranks[0]["watched"], "summary/passes") == {9: 2} and not series(ranks[1]["watched"], "test_step")


def test_metrics_are_exact_over_uneven_shares(ranks, folder):
    for metric in ("test_label", "test_metric"):
        assert series(ranks[0]["watched"], metric) == dict.fromkeys([2, 5, 8, 11], 5)
        for name in ("shuffled", "one batch"):
            assert series(ranks[0]["plain"], f"{metric}/{name}") == pytest.approx({11: 5})
    (alone,) = quiet_trainer().test(Scored(), module(folder), ckpt_path=folder / "step=9.ckpt", verbose=False)
    assert series(ranks[0]["watched"], "test_output")[8] == pytest.approx(alone["test_output"], abs=1e-6)


@pytest.mark.parametrize("run", ["watched", "resumed"])
def test_weights_are_those_of_an_unwatched_unbroken_run(ranks, run):
    torch.testing.assert_close(ranks[0][run]["weights"], ranks[0]["alone"]["weights"], rtol=0, atol=0)


def test_random_state_from_another_number_of_ranks_warns(ranks, folder):
    with pytest.warns(UserWarning, match="random state of 2 rank"):
        quiet_trainer(max_steps=12, callbacks=[RandomState()]).fit(
            Scored(), module(folder), ckpt_path=folder / "step=9.ckpt"
        )
