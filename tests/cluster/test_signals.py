"""Real signals, at seeded moments."""

import os
import random
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from feedline import ConfigError
from feedline.callbacks import GracefulStop, RandomState, ReplayBuffer, TestEvery, ValidateEvery
from feedline.datamodules import DatasetDataModule, LMDBDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support import children
from support.models import MemoryLogger, Noisy
from support.ranks import on_two_ranks

SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]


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


class SignalIn(Callback):
    """Signals in the first call of a hook from a step on."""

    def __init__(self, hook, step, *numbers):
        self.step, self.numbers = step, list(numbers or [signal.SIGTERM])
        setattr(self, hook, self.send)

    def send(self, trainer, *_, **__):
        while trainer.global_step >= self.step and self.numbers:
            signal.raise_signal(self.numbers.pop())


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


def stopped(module, *callbacks, **options):
    with pytest.raises(SystemExit) as stop:
        quiet_trainer(max_steps=9, callbacks=list(callbacks), **options).fit(Probe(), module())
    return stop.value.code


def test_it_saves_beside_the_other_checkpoints_says_so_and_hands_the_signals_back(module, capsys):
    before = list(map(signal.getsignal, SIGNALS))
    assert stopped(module, SignalIn("on_before_backward", 2), GracefulStop(), ModelCheckpoint("mine")) == 143
    assert torch.load("mine/stopped.ckpt")["global_step"] == 3
    assert "at step 3, and saved" in (printed := capsys.readouterr().out) and "mine/stopped.ckpt" in printed
    assert list(map(signal.getsignal, SIGNALS)) == before


def test_a_second_ctrl_c_stops_at_once(module):
    earlier = signal.getsignal(signal.SIGINT)
    try:
        assert stopped(module, SignalIn("on_before_backward", 2, signal.SIGINT, signal.SIGINT), GracefulStop()) == 1
        assert signal.getsignal(signal.SIGINT) == earlier and not Path("checkpoints").exists()
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_the_programs_own_handler_runs_once_the_checkpoint_is_there(module):
    found = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: found.append(Path("at.ckpt").exists()))
    try:
        stopped(module, SignalIn("on_before_backward", 2), GracefulStop("at.ckpt"))
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert found == [True]


def test_a_save_that_fails_keeps_the_stop_before(module):
    class FullDisk(Callback):
        def on_save_checkpoint(self, *_):
            raise SystemExit("full")

    stopped(module, SignalIn("on_before_backward", 2), GracefulStop("at.ckpt"))
    assert stopped(module, SignalIn("on_before_backward", 4), GracefulStop("at.ckpt"), FullDisk()) == "full"
    assert torch.load("at.ckpt")["global_step"] == 3


@pytest.mark.parametrize(("number", "requeued"), [(signal.SIGUSR1, "requeue 7_2\n"), (signal.SIGTERM, "")])
def test_under_slurm_the_next_fit_resumes_by_itself(module, number, requeued, monkeypatch):
    quiet_trainer(max_steps=9).fit(unbroken := Probe(), module())
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n'), Path("scontrol").chmod(0o755), Path("asked").touch()
    job = {"JOB_ID": "9", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "2", "NTASKS": "1", "JOB_NAME": "j"}
    os.environ.update(
        {f"SLURM_{name}": value for name, value in job.items()}, PATH=f"{Path.cwd()}:{os.environ['PATH']}"
    )
    assert stopped(module, SignalIn("on_before_backward", 2, number), GracefulStop()) == 128 + number
    assert Path("asked").read_text() == requeued and Path("hpc_ckpt_1.ckpt").exists()
    quiet_trainer(max_steps=9).fit(rest := Probe(), module())
    assert rest.trained == unbroken.trained[3:] and rest.weight == unbroken.weight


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


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [([GracefulStop(), GracefulStop()], "more than one"), ([GracefulStop(".")], "is a folder")],
)
def test_mistakes_are_refused_before_training(module, callbacks, message):
    with pytest.raises(ConfigError, match=message):
        quiet_trainer(max_steps=1, callbacks=callbacks).fit(Probe(), module())


class Layered(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4), torch.nn.BatchNorm1d(4))
        self.head, self.dropout = torch.nn.Linear(4, 1), torch.nn.Dropout()

    def training_step(self, batch, batch_idx):
        images = torch.cat([each["image"] for each in batch]) if isinstance(batch, list) else batch["image"]
        return (self.head(self.dropout(self.backbone(images))) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("worse", float(self.global_step), batch_size=1)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # which makes the loaders before the checkpoint is restored
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.05, momentum=0.5)


class Freezes(Callback):
    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            model.backbone.requires_grad_(False), model.dropout.eval()
        model.head.bias.data *= 0.5


BESIDE = {
    "an accumulation schedule": lambda: [stock.GradientAccumulationScheduler({1: 2})],
    "SWA": lambda: [stock.StochasticWeightAveraging(0.01, 2, 2)],
    "fine-tuning": lambda: [stock.BackboneFinetuning(1)],
    "epoch hooks": lambda: [Freezes()],
    "early stopping": lambda: [stock.EarlyStopping("worse", patience=1)],
    "loaders without their DataModule": lambda: [],
}


@pytest.mark.filterwarnings("ignore:.*(SWA|scheduler|params to be frozen)", "ignore:You defined a `validation_step`")
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": 3, "max_steps": 99}], ids=["epochs", "steps"])
@pytest.mark.parametrize("name", BESIDE)
@pytest.mark.sampled(9)
def test_a_stop_at_every_step_beside_what_acts_on_epochs(module, databases, name, limit):
    def run(*callbacks, checkpoint=None):
        data = (
            module()
            if BESIDE[name]()
            else [module().train_dataloader(), module(train=databases[11]).train_dataloader()]
        )
        trainer = quiet_trainer(callbacks=[*callbacks, GracefulStop("at.ckpt"), *BESIDE[name]()], **limit)
        trainer.fit(model := Layered(), data, ckpt_path=checkpoint)
        return plain(model.state_dict()), trainer.global_step, trainer.current_epoch

    expected = run()
    for step in range(1, min(expected[1], 15)):
        with pytest.raises(SystemExit):
            run(SignalIn("on_before_backward", step))
        assert run(checkpoint="at.ckpt") == expected, step


def test_a_save_in_the_background_is_waited_for(module):
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            time.sleep(0.2)
            super().save_checkpoint(*arguments, **options)

    found = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: found.append(Path("at.ckpt").exists()))
    try:
        stopped(module, SignalIn("on_before_backward", 2), GracefulStop("at.ckpt"), plugins=AsyncCheckpointIO(Slow()))
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert found == [True]


@pytest.mark.parametrize("ignored", [False, True])
def test_by_default_a_sigusr1_that_the_program_has_taken_is_left_alone(module, ignored):
    heard = []
    earlier = signal.signal(signal.SIGUSR1, signal.SIG_IGN if ignored else lambda *_: heard.append(trainer.global_step))
    try:
        sender = SignalIn("on_before_backward", 1, signal.SIGUSR1)
        trainer = quiet_trainer(max_steps=3, enable_checkpointing=True, callbacks=[sender])
        trainer.fit(Probe(), module())
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert trainer.global_step == 3 and heard == ([] if ignored else [1])


class StepsUnseen(Layered):
    """Steps its optimizer behind Lightning's back, after every third batch of the run."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx).backward()
        if self.trainer.fit_loop.total_batch_idx % 3 == 2:
            self.trainer.optimizers[0].step()
            self.zero_grad()


@pytest.mark.parametrize("batches", [1, 2], ids=["inside an epoch", "at its end"])
def test_a_signal_is_acted_on_though_the_step_count_stands_still(module, batches):
    class Sender(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.fit_loop.total_batch_idx + 1 == batches:
                signal.raise_signal(signal.SIGTERM)

    def run(*callbacks, checkpoint=None):
        options = {"max_epochs": 3, "limit_train_batches": 2, "limit_val_batches": 0}
        trainer = quiet_trainer(callbacks=[*callbacks, GracefulStop("at.ckpt")], **options)
        trainer.fit(model := StepsUnseen(), module(), ckpt_path=checkpoint)
        return plain(model.state_dict())

    with pytest.raises(SystemExit):
        run(Sender())
    assert torch.load("at.ckpt")["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"] == batches
    assert run(checkpoint="at.ckpt") == run()
