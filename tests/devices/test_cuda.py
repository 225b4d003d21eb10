"""Stream order, buffer lifetime and synchronisations, which only a GPU can show."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Callback

from feedline import DataError, Ragged
from feedline.callbacks import ReplayBuffer
from feedline.datamodules import (
    LMDBDataModule,
)
from feedline.testing import plain
from feedline.testing.probe import quiet_trainer
from support.chains import Grower, SetDataModule
from support.gpus import NAMES, gpu_of, gpu_trainer, source, synchronisations
from support.lmdbs import datum, random_images, write_datums, write_entries
from support.training import Recorder, builder_threads

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", [*NAMES, "own dataset", "combined"])
def test_every_source_arrives_unchanged_and_never_waits_for_the_gpu(name, tmp_path):
    kind, options = source(name, tmp_path)
    options |= {"batch_size": 3, "num_workers": 2}
    host, loader = kind(**options).train_dataloader(), kind(**options, device="cuda").train_dataloader()
    batches = list(loader)
    with synchronisations() as waits:
        batches += loader
    assert plain(batches) == plain([*host, *host]) and waits == []
    values = batches[0].values() if isinstance(batches[0], dict) else batches[0]
    tensors = [each for value in values for each in (vars(value).values() if isinstance(value, Ragged) else [value])]
    assert all(tensor.is_cuda for tensor in tensors if not isinstance(tensor, list))


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_gpu_that_lags_behind_still_reads_each_batch_whole(tmp_path, resident, own_stream):
    path = write_datums(tmp_path / "lmdb", random_images(400, (3, 64, 64)))
    options = {"train": path, "batch_size": 10, "mirror": True, "num_workers": 4}
    loader, copies = LMDBDataModule(**options, device="cuda", resident=resident).train_dataloader(), []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for _ in range(2):
            for batch in loader:
                torch.cuda._sleep(5_000_000)  # the host drops this batch long before the GPU reads it
                copies.append(batch["image"].clone())
    torch.cuda.synchronize()
    host = LMDBDataModule(**options).train_dataloader()
    assert plain(copies) == plain([batch["image"] for batch in (*host, *host)])


def test_damage_is_raised_at_its_batchs_turn(tmp_path):
    entries = {b"%08d" % n: datum(image, n) for n, image in enumerate(random_images(200))} | {b"%08d" % 101: b"\xff"}
    data = LMDBDataModule(
        train=write_entries(tmp_path / "lmdb", entries), batch_size=10, shuffle=False, resident=False, device="cuda"
    )
    batches = []
    with pytest.raises(DataError, match="record 101"):
        batches.extend(data.train_dataloader())
    assert len(batches) == 10 and not builder_threads()


def test_resident_data_comes_late_and_goes_with_the_run(tmp_path):
    data = LMDBDataModule(train=write_datums(tmp_path / "lmdb", random_images(20_000)), val_fraction=0.1)
    gc.collect()  # or what an earlier test left could go meanwhile
    before = torch.cuda.memory_allocated()
    data.setup("fit")
    data.train_dataloader()
    assert torch.cuda.memory_allocated() == before
    with gpu_of(1000):
        gpu_trainer(max_steps=6).fit(Recorder(), data)
    assert data.residency.choices["train"] == "resident on cuda:0, in 3.5 MB"
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    assert not [
        block for block in blocks if block["state"] == "active_allocated" and block["requested_size"] == 18_000 * 192
    ]


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_hook_that_expects_host_batches_gets_them(tmp_path, device):
    class Hooked(Recorder):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert batch["image"].is_pinned()
            return batch

    data = LMDBDataModule(train=write_datums(tmp_path / "lmdb", random_images(8)), device=device)
    quiet_trainer(accelerator="cuda", devices=1, max_steps=2).fit(Hooked(), data)
    assert "on_before_batch_transfer" in data.residency.choices["train"]


class Doubler(Grower):
    """Makes no synchronisation of its own."""

    def training_step(self, batch, batch_idx):
        self.seen.append((batch["state"].values, batch["phase"]))
        state = Ragged(batch["state"].values * 2, batch["state"].counts)
        return {"loss": self.weight.square(), "replay": {"state": state, "complete": batch["phase"] > 1}}


def test_replay_lives_on_the_gpu_waits_once_a_step_and_resumes_without_one(tmp_path):
    def fit(accelerator, *callbacks):
        buffer, model = ReplayBuffer(8, settle_steps=0), Doubler()
        trainer = quiet_trainer(accelerator=accelerator, devices=1, max_steps=20, callbacks=[buffer, *callbacks])
        trainer.fit(model, SetDataModule(train=[1, 2, 3] * 5, batch_size=4))
        trainer.save_checkpoint(tmp_path / f"{accelerator}.ckpt")
        return model.seen, buffer.pool.entries[0].fields["state"].device.type

    class Counter(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 5:
                self.counting = synchronisations()
                self.waits = self.counting.__enter__()
            if trainer.global_step == 15:
                self.counting.__exit__(None, None, None)

    (seen, device), (expected, _) = fit("cuda", counter := Counter()), fit("cpu")
    assert plain(seen) == plain(expected) and device == "cuda" and len(counter.waits) == 10, counter.waits
    script = """
from feedline.callbacks import ReplayBuffer
from support.chains import Grower, SetDataModule
from feedline.testing.probe import quiet_trainer
for name in ("cuda", "cpu"):
    trainer = quiet_trainer(max_steps=24, callbacks=[ReplayBuffer(8, settle_steps=0)])
    trainer.fit(model := Grower(), SetDataModule(train=[1, 2, 3] * 5, batch_size=4), ckpt_path=f"{name}.ckpt")
    print(model.seen[0])
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert len(lines := run.stdout.splitlines()) == 2 and lines[0] == lines[1], run.stderr
