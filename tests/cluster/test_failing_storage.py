"""A read that fails, or that stalls after a signal, leaves a checkpoint from which the run goes on exactly."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import WeightAveraging

from feedline.callbacks import ReplayBuffer, TestEvery
from feedline.datamodules import LMDBDataModule
from feedline.errors import StorageError
from feedline.resuming import watch
from feedline.testing.probe import quiet_trainer
from support import children
from support.plateaus import Touchy, outcome
from support.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:ReduceLROnPlateau conditioned", "ignore:Checkpoint directory")

STOPPED = "checkpoints/stopped.ckpt"


def fail():
    raise StorageError("The disk has gone.")


def stall_after_signal():
    os.kill(os.getpid(), signal.SIGTERM)
    stall()


def stall():
    threading.Event().wait(200)


def nothing():
    pass


class Replaying(Touchy):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "replay": {"image": batch["image"] * 0.9}}


class Troubled(LMDBDataModule):
    """Runs into `trouble` in place of the nth batch that it builds of a role."""

    role, number, trouble = None, None, None

    def _troubled(self, loader, role):
        deliver, built = loader.delivery.map, iter(range(999))

        def troubled(jobs):
            for batch in deliver(jobs):
                if (role, next(built)) == (self.role, self.number):
                    self.trouble()
                yield batch

        loader.delivery.map = troubled
        return loader

    def train_dataloader(self):
        return self._troubled(super().train_dataloader(), "train")

    def val_dataloader(self):
        return self._troubled(super().val_dataloader(), "val")

    def test_dataloader(self):
        return self._troubled(super().test_dataloader(), "test")


def fit(databases, role=None, number=None, trouble=None, *, callbacks=(), checkpoint=None, ranks=1):
    options = {"devices": 2, "strategy": "ddp"} if ranks == 2 else {}
    trainer = quiet_trainer(
        max_epochs=3,
        accumulate_grad_batches=2,
        num_sanity_val_steps=0,
        enable_checkpointing=True,
        callbacks=[make() for make in callbacks],
        **options,
    )
    seed_everything(0, verbose=False)
    data = Troubled(train=databases[20], val=databases[11], test=databases[11], batch_size=4 // ranks, std=255)
    data.role, data.number, data.trouble = role, number, trouble
    trainer.fit(Replaying(), data, ckpt_path=checkpoint)
    return outcome(trainer)


@pytest.mark.parametrize(
    ("role", "number", "step", "callbacks"),
    [
        ("train", 8, 4, []),
        ("train", 5, 3, []),
        ("val", 4, 6, []),
        ("train", 7, 4, []),
        ("test", 4, 4, [partial(TestEvery, 2)]),
        ("val", 0, 3, [WeightAveraging]),
        ("train", 2, 1, [partial(ReplayBuffer, 8, "image", max_phase=1)]),
    ],
)
@pytest.mark.sampled(2)
def test_a_failed_read_saves_the_steps_so_far(databases, role, number, step, callbacks, capsys):
    with pytest.raises(StorageError, match="The disk has gone"):
        fit(databases, role, number, fail, callbacks=callbacks)
    assert f"Stopped by a failed read at step {step}, and saved" in capsys.readouterr().out
    assert torch.load(STOPPED)["global_step"] == step
    assert fit(databases, callbacks=callbacks, checkpoint=STOPPED) == fit(databases, callbacks=callbacks)


def test_weights_that_are_swapped_for_validation_are_not_saved_as_trainings(databases):
    class Swaps(Callback):
        def on_validation_start(self, trainer, model):
            model.net[1].weight.data.neg_()

    with pytest.raises(StorageError):
        fit(databases, "val", 1, fail, callbacks=[Swaps])
    assert not Path(STOPPED).exists()


def fail_before_a_stall():
    try:
        fail()
    finally:  # as a loader waits for its other reads
        while not Path(STOPPED).exists():
            threading.Event().wait(0.01)


@pytest.mark.parametrize(("trouble", "ending"), [(stall_after_signal, SystemExit), (fail_before_a_stall, StorageError)])
def test_a_stall_does_not_hold_the_checkpoint_up(databases, trouble, ending, monkeypatch):
    monkeypatch.setattr(watch, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(watch, "EXIT_SECONDS", 60)
    with pytest.raises(ending):
        fit(databases, "train", 8, trouble)
    assert fit(databases, checkpoint=STOPPED) == fit(databases)


def stall_in_a_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(stall_after_signal).result()


def fit_in(folder, *arguments):
    os.chdir(folder)
    yield fit(*arguments)


@pytest.mark.slow
def test_a_thread_that_is_stuck_in_a_read_does_not_keep_the_process_alive(databases, tmp_path):
    process, _ = children.start(fit_in, tmp_path, databases, "train", 8, stall_in_a_thread)
    process.join(120)
    process.kill()
    assert process.exitcode == 128 + signal.SIGTERM and torch.load(tmp_path / STOPPED)["global_step"] == 4


def survive_a_slow_batch(databases, folder, number, interactive):
    def slow_in_a_thread():
        with ThreadPoolExecutor() as pool:
            os.kill(os.getpid(), number)
            pool.submit(threading.Event().wait, 3).result()

    os.chdir(folder)
    watch.STALL_SECONDS = watch.EXIT_SECONDS = 0.1
    if interactive:
        sys.ps1 = ">>> "
    try:
        fit(databases, "train", 8, slow_in_a_thread)
    except SystemExit as stop:
        yield stop.code, torch.load(STOPPED)["global_step"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "interactive"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_the_caller_outlives_ctrl_c_and_any_signal_at_a_prompt(databases, tmp_path, number, interactive):
    assert children.results(survive_a_slow_batch, databases, tmp_path, number, interactive) == [(128 + number, 4)]


def troubles_of_one_rank(databases, folder):
    watch.STALL_SECONDS, watch.EXIT_SECONDS = 0.2, 60
    rank, expected = int(os.environ["LOCAL_RANK"]), fit(databases, ranks=2)
    signal_only = partial(signal.raise_signal, signal.SIGTERM)
    cases = [
        ("train", 8, [nothing, fail], StorageError),
        ("train", 5, [fail, nothing], StorageError),
        ("val", 4, [nothing, fail], StorageError),
        ("test", 4, [nothing, fail], StorageError),
        ("train", 8, [signal_only, stall], SystemExit),
        ("val", 4, [stall_after_signal, nothing], SystemExit),
    ]
    for role, number, troubles, ending in cases:
        with pytest.raises(ending):
            fit(databases, role, number, troubles[rank], ranks=2, callbacks=[partial(TestEvery, 2)])
        assert fit(databases, checkpoint=STOPPED, ranks=2) == expected, (role, number)
        if rank == 0:
            os.remove(STOPPED)
    return len(cases)


@pytest.mark.slow
def test_all_ranks_save_when_one_is_in_trouble(databases, tmp_path):
    assert on_two_ranks(partial(troubles_of_one_rank, databases), tmp_path) == [6, 6]
