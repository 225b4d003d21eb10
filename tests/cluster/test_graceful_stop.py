"""Where a stop is saved, and what becomes of the program's own signal handlers."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from feedline import ConfigError
from feedline.callbacks import GracefulStop
from feedline.testing.probe import Probe, quiet_trainer
from support.signals import SIGNALS, SignalIn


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


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [([GracefulStop(), GracefulStop()], "more than one"), ([GracefulStop(".")], "is a folder")],
)
def test_mistakes_are_refused_before_training(module, callbacks, message):
    with pytest.raises(ConfigError, match=message):
        quiet_trainer(max_steps=1, callbacks=callbacks).fit(Probe(), module())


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
