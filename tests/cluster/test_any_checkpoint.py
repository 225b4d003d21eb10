"""With no callback added, every checkpoint leads to the unbroken run. This pins `lightning_internals.fit_loop`."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from feedline.callbacks import GracefulStop, RandomState, ValidateEvery
from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import quiet_trainer
from support import children
from support.plateaus import Touchy, outcome
from support.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:ReduceLROnPlateau conditioned")

RUNS = {
    "validation inside accumulation": lambda: {"val_check_interval": 3, "accumulate_grad_batches": 2},
    "defaults": lambda: {},
    "steps": lambda: {"max_epochs": -1, "max_steps": 12},
    "a scheduler of steps": lambda: {"val_check_interval": 2, "interval": "step"},
    "every other epoch": lambda: {"check_val_every_n_epoch": 2, "accumulate_grad_batches": 3, "max_steps": 99},
    "a cadence": lambda: {"callbacks": [ValidateEvery(2)], "accumulate_grad_batches": 2},
    "undone validation": lambda: {"callbacks": [ValidateEvery(3), RandomState()]},
    "early stopping": lambda: {"callbacks": [EarlyStopping("val", min_delta=99, patience=1)]},
    "short epochs": lambda: {"limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1},
    "a plain bar": lambda: {"callbacks": [TQDMProgressBar()], "enable_progress_bar": True, "max_epochs": 2},
    "a rich bar": lambda: {"callbacks": [RichProgressBar()], "enable_progress_bar": True, "max_epochs": 2},
}


class Everywhere(ModelCheckpoint):
    """Saves in each hook in which a `ModelCheckpoint` may."""

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.files.append(f"{self.dirpath}/{len(self.files)}.ckpt")
            trainer.save_checkpoint(self.files[-1])

    def on_train_start(self, *_):
        self.files = []

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def fit(databases, *callbacks, checkpoint=None, interval="epoch", kind=Touchy, **options):
    trainer = quiet_trainer(**{"max_epochs": 3} | options)
    trainer.callbacks += callbacks
    seed_everything(0 if checkpoint is None else 1, verbose=False)
    model = kind(interval)
    torch.manual_seed(torch.initial_seed() + trainer.global_rank)
    batch_size = 4 // trainer.world_size
    data = LMDBDataModule(train=databases[20], val=databases[5], batch_size=batch_size, std=255, num_workers=0)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return trainer


def resume_from_each(databases, name, folder, **more):
    saver = Everywhere(folder / name)
    expected = outcome(fit(databases, saver, **RUNS[name](), **more))
    for file in saver.files:
        assert outcome(fit(databases, checkpoint=file, **RUNS[name](), **more)) == expected, file
    return len(saver.files)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.sampled(11)
def test_on_one_rank(databases, name, tmp_path):
    if "rich" in name:
        pytest.importorskip("rich")
    assert resume_from_each(databases, name, tmp_path) >= 14


@pytest.mark.slow
def test_on_two_ranks(databases, tmp_path):
    run = partial(resume_from_each, databases, "validation inside accumulation", devices=2, strategy="ddp")
    assert on_two_ranks(run, tmp_path) == [21, 21]
    on_one = fit(databases, checkpoint=tmp_path / "validation inside accumulation/3.ckpt", accumulate_grad_batches=2)
    assert on_one.global_step == 9


def test_an_epoch_that_max_steps_has_cut_is_finished(databases):
    class NoEpochEnd(Touchy):
        def on_train_epoch_end(self):
            """Lightning calls it at the cut too."""

    def run(checkpoint=None, **limit):
        seed_everything(0)
        trainer = quiet_trainer(enable_checkpointing="max_steps" in limit, **limit)
        trainer.fit(NoEpochEnd(), LMDBDataModule(train=databases[20], batch_size=4, std=255), ckpt_path=checkpoint)
        return trainer

    cut = run(max_steps=3)
    cut.save_checkpoint("after_fit.ckpt")
    ends = [
        outcome(run(file, max_epochs=1)) for file in (None, cut.checkpoint_callback.best_model_path, "after_fit.ckpt")
    ]
    assert ends[0] == ends[1] == ends[2]


def test_a_resumed_run_may_freeze_other_parts(databases, module):
    fit(databases, max_epochs=1).save_checkpoint("a.ckpt")
    model = Touchy()
    model.net[1].requires_grad_(False)
    quiet_trainer(max_epochs=2).fit(model, module(mean=None, std=255, pad=0, mirror=False), ckpt_path="a.ckpt")
    assert torch.equal(model.net[1].weight, torch.load("a.ckpt")["state_dict"]["net.1.weight"])


@pytest.mark.parametrize("switch", ["eval", "freeze"])
def test_a_mode_that_is_set_after_training_is_not_resumed(databases, switch):
    trainer = fit(databases, max_epochs=1)
    getattr(trainer.lightning_module, switch)()
    trainer.save_checkpoint("a.ckpt")
    resumed = fit(databases, checkpoint="a.ckpt", max_epochs=2).lightning_module
    assert resumed.net.training and all(each.requires_grad for each in resumed.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_a_mode_that_is_set_only_for_the_save_is_not_resumed(databases, hook):
    def save(trainer, model, *_):
        if trainer.current_epoch == 0:
            model.net.eval().requires_grad_(False)
            trainer.save_checkpoint("a.ckpt")
            model.net.train().requires_grad_(True)

    saver = Callback()
    setattr(saver, hook, save)
    fit(databases, saver, max_epochs=1)
    resumed = fit(databases, checkpoint="a.ckpt", max_epochs=2).lightning_module
    assert resumed.net.training and all(each.requires_grad for each in resumed.parameters())


class Freezing(Touchy):
    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.net[1].bias.requires_grad_(False)

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.net[1].weight.requires_grad_(False)


@pytest.mark.slow
def test_what_a_hook_freezes_just_before_a_save_stays_frozen(databases, tmp_path):
    assert resume_from_each(databases, "defaults", tmp_path, kind=Freezing) == 21


class Stacking(Touchy):
    """Scores an epoch from a list, which no checkpoint holds."""

    def on_fit_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("mean", self.mean_loss())
        self.losses.clear()

    def mean_loss(self):
        return torch.stack(self.losses).mean()


class Averaging(Stacking):
    def mean_loss(self):
        return np.mean(self.losses)  # NaN for none, at which EarlyStopping would stop


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [Stacking, pytest.param(Averaging, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "saving", [{"every_n_train_steps": 5}, pytest.param({"save_on_train_epoch_end": False}, marks=pytest.mark.slow)]
)
def test_an_epochs_end_that_lacks_its_outputs_does_not_end_the_run(databases, kind, saving):
    def run(*callbacks, **options):
        stopper = EarlyStopping("mean", patience=9, check_on_train_epoch_end=True)
        return outcome(fit(databases, stopper, *callbacks, kind=kind, max_epochs=2, **options))

    expected = run(ModelCheckpoint("all", "{step}", save_top_k=-1, **saving))
    with pytest.warns(UserWarning, match="on_train_epoch_end is left out for epoch 0"):
        assert run(checkpoint="all/step=5.ckpt") == expected


class StackingAtTheEnd(Stacking):
    def on_train_epoch_end(self):
        pass

    def on_train_end(self):
        self.mean_loss()


@pytest.mark.slow
def test_a_finished_run_can_be_started_again_without_its_outputs(databases):
    run = partial(fit, databases, kind=StackingAtTheEnd, max_steps=3)
    expected = outcome(run(ModelCheckpoint("all", "{step}", every_n_train_steps=3)))
    with pytest.warns(UserWarning, match="on_train_end is left out"):
        assert outcome(run(checkpoint="all/step=3.ckpt")) == expected


class StackingOnFirstRank(Stacking):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.mean_loss()
        self.losses.clear()


def resume_with_savers(databases, folder):
    def run(**options):
        savers = [ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1), ModelCheckpoint(folder)]
        return outcome(fit(databases, *savers, kind=StackingOnFirstRank, devices=2, strategy="ddp", **options))

    return run() == run(checkpoint=folder / "step=5.ckpt")


@pytest.mark.slow
def test_all_ranks_leave_out_an_epochs_end_that_fails_on_one(databases, tmp_path):
    assert on_two_ranks(partial(resume_with_savers, databases), tmp_path) == [True, True]


@pytest.mark.slow
def test_default_checkpoints_come_after_the_epochs_end(databases):
    expected = outcome(fit(databases, ModelCheckpoint("all", "{step}", save_top_k=-1), kind=Stacking))
    assert outcome(fit(databases, kind=Stacking, checkpoint="all/step=5.ckpt")) == expected


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]], ids=["at once", "in the background"])
def test_a_checkpoint_gets_its_name_only_once_it_is_whole(databases, plugins):
    found = []

    class Spy:
        def __reduce__(self):
            found.append(os.listdir("checkpoints"))
            return int, ()

    trainer = fit(databases, max_steps=1, plugins=plugins())
    trainer.lightning_module.on_save_checkpoint = lambda checkpoint: checkpoint.update(spy=Spy())
    trainer.save_checkpoint("checkpoints/a.ckpt")
    trainer.strategy.checkpoint_io.teardown()
    assert found == [[".a.ckpt.part"]] and os.listdir("checkpoints") == ["a.ckpt"]


def save_after_forked_ranks(databases, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.set_num_threads(1)
    os.chdir(folder)
    trainer = fit(databases, RandomState(), GracefulStop(), max_steps=2, devices=2, strategy="ddp_fork")
    trainer.save_checkpoint("a.ckpt")
    yield Path("a.ckpt").exists()


@pytest.mark.slow
def test_the_parent_of_forked_ranks_can_save(databases, tmp_path):
    assert children.results(save_after_forked_ranks, databases, tmp_path) == [True]
