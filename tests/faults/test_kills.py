"""SIGKILL at random moments, some within a checkpoint's write."""

import signal
import time

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from feedline.callbacks import RandomState, ReplayBuffer, ValidateEvery
from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support import children
from support.lmdbs import random_images, write_datums

KILLS, STEPS = 20, 150


class Restless(Probe):
    """Draws random numbers, follows a one-cycle schedule, and feeds a replay buffer."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * torch.rand(())
        return {"loss": loss, "replay": {"image": batch["image"] + self.weight.detach()}}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(source, folder, replayed, workers, started=None):
    class Signal(Callback):
        def on_train_start(self, *_):
            started and started.set()

    torch.manual_seed(0)
    data = LMDBDataModule(train=source, val_fraction=0.2, pad=2, mirror=True, batch_size=4, num_workers=workers)
    buffer = [ReplayBuffer(8, "image", max_phase=2)] * replayed
    callbacks = [Signal(), RandomState(), ValidateEvery(7), *buffer, every_step(folder)]
    latest = max(folder.glob("*.ckpt"), key=lambda file: int(file.stem), default=None)
    quiet_trainer(max_steps=STEPS, callbacks=callbacks, num_sanity_val_steps=0).fit(Restless(), data, ckpt_path=latest)
    yield from ()


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_on_the_unbroken_weights(tmp_path, replayed):
    source, random = write_datums(tmp_path / "lmdb", random_images(30)), np.random.default_rng(0)
    children.results(fit, source, tmp_path / "unbroken", replayed, 0)
    for kill in range(KILLS):
        process, _ = children.start(
            fit, source, tmp_path / "killed", replayed, kill % 3, started := children.CONTEXT.Event()
        )
        assert started.wait(60)
        goal = min(len(list(tmp_path.glob("killed/*.ckpt"))) + random.integers(4), STEPS)
        while process.is_alive() and len(list(tmp_path.glob("killed/*.ckpt"))) < goal:
            time.sleep(0.001)
        time.sleep(random.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert any(tmp_path.glob("killed/*.ckpt"))
    children.results(fit, source, tmp_path / "killed", replayed, 2)
    unbroken, killed = (torch.load(tmp_path / name / f"{STEPS}.ckpt") for name in ("unbroken", "killed"))
    torch.testing.assert_close(killed["state_dict"], unbroken["state_dict"], rtol=0, atol=0)
