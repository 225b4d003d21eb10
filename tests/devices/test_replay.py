"""The replay buffer on a GPU: whole-batch copies, and checkpoints that take none of its memory."""

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

import standin
from feedline import Ragged
from feedline.callbacks import ReplayBuffer
from feedline.callbacks.replay.entries import DrawPadding
from feedline.callbacks.replay.pool import EntryPool
from feedline.callbacks.replay.rules import Rules
from feedline.datamodules import DatasetDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support.chains import Rehearser, SetDataModule
from support.gpus import gpu_trainer, synchronisations
from support.ranks import on_two_ranks

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)


def filled(device, batches, capacity):
    (pool := EntryPool(Rules(capacity=capacity, key="state"), device, DrawPadding(7, {}))).top_up(iter(batches), 1)
    return pool


def uneven(size):
    """Two batches that were padded to different lengths."""
    return [{"state": torch.rand(size // 2, 24), "steps": torch.rand(size // 2, length, 2)} for length in (3, 5)]


@pytest.mark.standin
def test_a_step_queues_equally_many_operations_at_any_batch_size():
    counts = []
    for size in (8, 48):
        batches, before = uneven(size), standin.runtime().standin_operations()
        pool = filled(GPU, batches, size)
        pool.push({"replay": {"state": pool.draw(size, 0)["state"] + 1}})
        counts.append(standin.runtime().standin_operations() - before)
    assert counts[1] <= counts[0] + 2  # cat takes a few dozen tensors in one launch


def test_draws_and_checkpoints_equal_the_hosts():
    batches = [batch | {"large": torch.rand(8, 2**17)} for batch in uneven(16)]
    on_gpu, on_host = (filled(device, batches, 16) for device in (GPU, torch.device("cpu")))
    assert plain(on_gpu.draw(16, 0)) == plain(on_host.draw(16, 0))
    state = on_gpu.state_dict(contents=True)
    assert plain(state) == plain(on_host.state_dict(contents=True))
    (restored := EntryPool(on_gpu.rules, GPU, DrawPadding(7, {}))).load_state_dict(state)
    assert plain(restored.draw(16, 0)) == plain(on_host.draw(16, 0))


def test_every_option_gives_the_hosts_batches_across_tasks_and_a_resume():
    def run(*makers):
        buffer, model = (
            ReplayBuffer(6, max_size=40, fresh=True, prioritized=True, keep=True, reservoir=True),
            Rehearser(),
        )
        for make, steps, checkpoint in zip(makers, (4, 3, 7), (None, None, "saved.ckpt"), strict=True):
            data = SetDataModule(train=[1, 2, 3] * 3, batch_size=3, num_workers=0)
            (trainer := make(max_steps=steps, callbacks=[buffer])).fit(model, data, ckpt_path=checkpoint)
            trainer.save_checkpoint("saved.ckpt")
        return model.seen, buffer.pool.entries[0].fields["state"].is_cuda

    expected, _ = run(quiet_trainer, quiet_trainer, quiet_trainer)
    assert run(quiet_trainer, gpu_trainer, gpu_trainer) == (expected, True)


def test_priorities_flags_and_sizes_take_one_wait():
    pool = EntryPool(Rules(capacity=4, key="state", alpha=1), GPU)
    pool.top_up(iter([{"state": Ragged(torch.rand(8, 2), [2] * 4)}]), 1)
    with synchronisations() as waits:
        batch = pool.draw(4, 0)
        pool.push({"replay": {"state": batch["state"], "priority": batch["weight"] / 3, "restart": batch["phase"] > 0}})
    assert len(waits) == 1 and pool.state_dict(contents=True)["priorities"].min() == np.float32(1 / 3)


class Boxes(Probe):
    def training_step(self, batch, batch_idx):
        replay = {"boxes": [{"corners": each["corners"] + 1} for each in batch["boxes"]]}
        return {"loss": self.weight.square(), "replay": replay}


def with_boxes(samples):
    return {"state": torch.tensor(samples), "boxes": [{"corners": torch.ones(sample, 4)} for sample in samples]}


@pytest.mark.parametrize("on_host", [True, False])
def test_tensors_in_list_fields_lie_with_the_buffer_and_are_saved_on_the_host(on_host):
    def fit(steps, checkpoint=None):
        trainer = gpu_trainer(max_steps=steps, callbacks=[buffer := ReplayBuffer(4, max_phase=9, on_host=on_host)])
        data = DatasetDataModule(train=[1, 2, 3, 4], collate_fn=with_boxes, batch_size=2, num_workers=0)
        trainer.fit(Boxes(), data, ckpt_path=checkpoint)
        trainer.save_checkpoint("saved.ckpt")
        return {entry.fields["boxes"]["corners"].is_cpu for entry in buffer.pool.entries}

    assert fit(1) == fit(2, "saved.ckpt") == {on_host}
    [saved] = torch.load("saved.ckpt", weights_only=True)["feedline_replay_buffer"]["ranks"]
    assert all(each["corners"].is_cpu for each in saved["fields"]["boxes"])


class Still(Probe):
    def training_step(self, batch, batch_idx):
        return {"loss": self.weight.square(), "replay": {}}


def save_and_resume_a_buffer_of_64_megabytes(folder):
    standin.activate()

    def fit(steps, checkpoint=None):
        # As under NCCL, whatever this group sends must be on the GPU.
        strategy = DDPStrategy(process_group_backend="cuda:gloo" if standin.is_loaded() else "nccl")
        trainer = gpu_trainer(devices=2, strategy=strategy, max_steps=steps, callbacks=[buffer])
        trainer.fit(Still(), SetDataModule(train=[125_000] * 200, batch_size=2, num_workers=0), ckpt_path=checkpoint)
        return trainer, buffer.pool.state_dict(contents=True)["fields"]["name"]  # `entries` would copy them on the GPU

    buffer = ReplayBuffer(64, max_phase=9)
    trainer, names = fit(1)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer.save_checkpoint(folder / "saved.ckpt")
    assert names == fit(2, folder / "saved.ckpt")[1]
    return held, torch.cuda.max_memory_allocated() - held, names


@pytest.mark.slow
def test_checkpoints_do_not_gather_on_the_gpu(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    first, second = on_two_ranks(save_and_resume_a_buffer_of_64_megabytes, tmp_path)
    assert first[2] != second[2] and min(first[0], second[0]) > 64e6 and max(first[1], second[1]) < 16e6
