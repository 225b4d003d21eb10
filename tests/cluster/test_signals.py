"""Real signals, at seeded moments."""

import os
import random
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from feedline.callbacks import GracefulStop, RandomState, ReplayBuffer, TestEvery, ValidateEvery
from feedline.datamodules import DatasetDataModule, LMDBDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support import children
from support.models import MemoryLogger, Noisy
from support.ranks import on_two_ranks
from support.signals import SIGNALS, SignalIn


class Evolving(Noisy):
    """Also feeds a replay buffer, and has schedulers that count epochs and validations."""

    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "replay": {"image": batch["image"] * 0.9}}

    def configure_optimizers(self):
        optimizer, kinds = torch.optim.SGD(self.parameters(), 0.02, momentum=0.9), torch.optim.lr_scheduler
        plateau = {"scheduler": kinds.ReduceLROnPlateau(optimizer, factor=0.8, patience=1), "monitor": "val_step"}
        return [optimizer], [kinds.StepLR(optimizer, 1, 0.9), plateau | {"strict": False}]


class Alarm(Callback):
    """Signals its own process from another thread, so in the middle of anything. Training waits for it at its end."""

    def __init__(self, number, seconds):
        self.timer = threading.Timer(seconds, os.kill, (os.getpid(), number))

    def on_train_start(self, *_):
        self.timer.start()

    def on_train_end(self, *_):
        self.timer.join()

    def on_exception(self, *_):
        self.timer.cancel()
        self.timer.join()


def fit(databases, seed, ranks, logger, *callbacks, checkpoint=None):
    """One of many kinds of run."""
    choose = random.Random(seed).choice
    options = choose([{"max_steps": 14}, {"max_epochs": 3}]) | {"accumulate_grad_batches": choose([1, 2, 3])}
    own = [
        TestEvery(choose([2, 5])),
        *choose([[], [RandomState()]]),
        *choose([[], [ReplayBuffer(8, "image", max_phase=1)]]),
    ]
    if choose([True, False]):
        own.append(ValidateEvery(choose([1, 3])))
    else:
        options["val_check_interval"] = choose([1.0, 2])
    options |= {"devices": 2, "strategy": "ddp"} if ranks == 2 else {}
    data = LMDBDataModule(
        train=databases[20], val=databases[5], test=databases[11], batch_size=4 // ranks, std=255, pad=1
    )
    trainer = quiet_trainer(logger=logger, log_every_n_steps=1, callbacks=[*callbacks, *own], **options)
    model = Evolving()
    random.seed(seed), torch.manual_seed(seed), np.random.seed(seed)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return plain(list(model.parameters())), trainer.optimizers[0].param_groups[0]["lr"], trainer.global_step


def logged(logger):
    return [
        (step, key, row[key]) for step, row in logger.rows for key in ("loss", "val_step", "test_step") if key in row
    ]


def stop_and_resume(databases, seeds, ranks, folder):
    """Stops each run twice."""
    for seed in seeds:
        started = time.monotonic()
        expected = fit(databases, seed, ranks, unbroken := MemoryLogger())
        seconds, moments = time.monotonic() - started, random.Random(-seed - 1)
        logger, path, checkpoint = MemoryLogger(), Path(folder, f"{seed}.ckpt"), None
        for _ in range(2):
            number, targets = moments.choice(SIGNALS), moments.choice([[0], [1], [0, 1]]) if ranks == 2 else [0]
            delays = {rank: moments.uniform(0, seconds * 0.45) for rank in targets}
            delay = delays.get(int(os.environ.get("LOCAL_RANK", 0)))
            alarms = [] if delay is None else [Alarm(number, delay)]
            try:
                fit(databases, seed, ranks, logger, *alarms, GracefulStop(path), checkpoint=checkpoint)
            except SystemExit as stop:
                assert stop.code == 128 + number and path.exists(), f"seed {seed}"
            else:  # only a run that had finished before it began has no moment to be signalled at
                assert checkpoint and torch.load(path)["global_step"] == expected[-1], f"seed {seed}"
            checkpoint = path
        assert fit(databases, seed, ranks, logger, GracefulStop(path), checkpoint=path) == expected, f"seed {seed}"
        assert logged(logger) == logged(unbroken), f"seed {seed}"
        yield seed


def all_of(function, *arguments):
    return list(function(*arguments))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "seeds", [range(4), *(pytest.param(range(n, n + 14), marks=pytest.mark.slow) for n in range(4, 60, 14))], ids=str
)
@pytest.mark.sampled(2)
def test_signals_at_random_moments_change_neither_weights_nor_logs(databases, seeds, ranks, tmp_path):
    run = partial(stop_and_resume, databases, [2 * seed + ranks for seed in seeds], ranks)
    done = children.results(run, tmp_path) if ranks == 1 else on_two_ranks(partial(all_of, run), tmp_path)[0]
    assert len(done) == len(seeds)


@pytest.mark.filterwarnings("ignore:ReduceLROnPlateau conditioned")
def test_a_scheduler_still_sees_the_score_from_before_the_stop(databases):
    expected = fit(databases, 29, 1, MemoryLogger())
    with pytest.raises(SystemExit):
        fit(databases, 29, 1, MemoryLogger(), SignalIn("on_before_backward", 4), GracefulStop("a.ckpt"))
    assert fit(databases, 29, 1, MemoryLogger(), GracefulStop("a.ckpt"), checkpoint="a.ckpt") == expected


@pytest.mark.filterwarnings("ignore:ReduceLROnPlateau conditioned")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "hook",
    ["on_before_backward", "on_validation_batch_end", "on_train_epoch_end", "on_train_epoch_start", "on_train_end"],
)
@pytest.mark.sampled(4)
def test_a_signal_in_any_hook(databases, hook, seed):
    expected, logger = fit(databases, seed, 1, unbroken := MemoryLogger()), MemoryLogger()
    with pytest.raises(SystemExit, match="143"):
        fit(databases, seed, 1, logger, SignalIn(hook, 3), GracefulStop())
    (path,) = Path().glob("memory/version_0/checkpoints/stopped.ckpt")
    assert fit(databases, seed, 1, logger, GracefulStop(), checkpoint=path) == expected
    assert logged(logger) == logged(unbroken)


def signal_the_whole_job(number):
    class Everyone(Callback):
        def on_before_backward(self, trainer, *_):
            os.killpg(0, number)
            for _ in range(11):  # more than the workers had built ahead
                next(trainer.fit_loop._data_fetcher)

    os.setsid()
    data = DatasetDataModule(
        train=[{"index": n} for n in range(99)], batch_size=2, num_workers=2, multiprocessing_context="fork"
    )
    try:
        quiet_trainer(max_steps=3, accumulate_grad_batches=12, callbacks=[Everyone(), GracefulStop()]).fit(
            Probe(), data
        )
    except SystemExit as stop:
        yield stop.code, torch.load("checkpoints/stopped.ckpt")["DatasetDataModule"]["position"]


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.sampled(3)
def test_worker_processes_outlast_a_signal_to_the_whole_job(number):
    assert children.results(signal_the_whole_job, number) == [(128 + number, 24)]
