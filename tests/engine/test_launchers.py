"""Two ranks started by the Trainer itself, and by torchrun as two nodes. Everything stays on loopback."""

import os
import subprocess
import sys

import pytest
import torch

from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import Probe, every_step, quiet_trainer
from feedline.testing.ranks import free_port
from support.lmdbs import random_images, write_datums

SCRIPT = """
import sys, torch
from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import Probe, every_step, quiet_trainer

nodes = int(sys.argv[1])
data, probe = LMDBDataModule(train="train", val="val", pad=2, batch_size=3), Probe()
options = {"callbacks": [every_step("resumed")], "num_sanity_val_steps": 0, "max_epochs": 2}
trainer = quiet_trainer(strategy="ddp", num_nodes=nodes, devices=2 // nodes, **options)
trainer.fit(probe, data, ckpt_path="first/2.ckpt")
torch.save((probe.trained_ids, trainer.callback_metrics["mean_index"]), f"rank{trainer.global_rank}.pt")
trainer.strategy.barrier()
"""


def commands(launcher, port):
    if launcher == "trainer":
        return [[sys.executable, "script.py", "1"]]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    meeting = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return [[*torchrun, *meeting, f"--node-rank={node}", "script.py", "2"] for node in range(2)]


@pytest.mark.parametrize("launcher", ["trainer", "torchrun"])
@pytest.mark.slow
def test_one_process_hands_over_to_two_ranks_and_back(launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_datums(tmp_path / "train", random_images(28))
    write_datums(tmp_path / "val", random_images(11))

    def alone(checkpoint=None, **options):
        trainer = quiet_trainer(**{"max_epochs": 2} | options)
        trainer.fit(
            probe := Probe(), LMDBDataModule(train="train", val="val", pad=2, batch_size=6), ckpt_path=checkpoint
        )
        return trainer, probe

    _, unbroken = alone()
    alone(callbacks=[every_step(tmp_path / "first")], max_steps=3)
    (tmp_path / "script.py").write_text(SCRIPT)
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [subprocess.Popen(each, env=os.environ | loopback) for each in commands(launcher, free_port())]
    try:
        assert [process.wait(240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()

    (first, score), (second, same_score) = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == list(map(sorted, unbroken.trained_ids[2:]))
    assert score == same_score == pytest.approx(5)
    assert alone("resumed/7.ckpt")[1].trained == unbroken.trained[7:]
