"""Failures that users of other loaders report, where no other test file is their home."""

import copy
import resource
import subprocess
import sys

import psutil
import pytest
import torch
from lightning.pytorch import LightningModule

from feedline.callbacks import ReplayBuffer
from feedline.datamodules import DatasetDataModule, LMDBDataModule, SceneDataModule
from feedline.examples.relations import RelationNetwork, mean
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support import children
from support.lmdbs import random_images, write_datums


def test_state_saved_at_an_epochs_end_comes_back_the_same(tmp_path):
    options = {"train": write_datums(tmp_path / "lmdb", random_images(8)), "batch_size": 4}
    quiet_trainer(max_epochs=1, callbacks=[every_step(tmp_path / "run")]).fit(Probe(), LMDBDataModule(**options))
    saved = torch.load(tmp_path / "run/2.ckpt")["LMDBDataModule"]
    (data := LMDBDataModule(**options)).load_state_dict(copy.deepcopy(saved))
    assert data.state_dict() == saved and len(list(data.train_dataloader())) == 2


def test_one_database_serves_two_splits_two_setups_and_forked_workers(tmp_path):
    path = write_datums(tmp_path / "lmdb", images := random_images(8))
    (tmp_path / "link").symlink_to(path)
    data = LMDBDataModule(train=path, val=tmp_path / "link", dtype="uint8")
    data.setup("fit")
    data.setup("fit")
    assert data.dataset("train")[3]["image"].tolist() == images[3].tolist()
    loader = torch.utils.data.DataLoader(data.dataset("val"), 4, num_workers=2, multiprocessing_context="fork")
    assert torch.cat([batch["image"] for batch in loader]).tolist() == images.tolist()


def private_growth(path):
    for workers in (1, 1, 16):
        data = LMDBDataModule(train=path, num_workers=workers, batch_size=8)
        for _ in data.train_dataloader():
            pass
        memory = psutil.Process().memory_info()
        yield memory.rss - memory.shared


@pytest.mark.slow
def test_more_threads_take_little_more_memory(tmp_path):
    _, one, many = children.results(private_growth, write_datums(tmp_path / "lmdb", random_images(50_000, (1, 2, 2))))
    assert many - one < 16 * 1e6


def forked_growth(path):
    class Watched(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, _):
            before = psutil.Process().memory_full_info().uss
            for index in range(0, len(samples), 16):
                samples.dataset.records.main.keys.raw(index)
            return psutil.Process().memory_full_info().uss - before

    samples = LMDBDataModule(train=path).dataset("train")
    yield torch.cat(
        list(torch.utils.data.DataLoader(Watched(), num_workers=2, multiprocessing_context="fork"))
    ).tolist()


@pytest.mark.slow
def test_forked_workers_share_one_index(tmp_path):
    path = write_datums(tmp_path / "lmdb", random_images(200_000, (1, 1, 1)))
    [growths] = children.results(forked_growth, path)
    assert max(growths) < 2e6  # counting references to a list of keys would copy its 10 MB into each


def scenes_with_empty_sets():
    counts = torch.tensor([0, 9, 1, 0, 2, 0])
    owners = torch.repeat_interleave(counts)
    return counts, (torch.ones(12, 10) * owners[:, None], owners, torch.ones(1, 10), [5], [0, 1] * 3)


@pytest.mark.filterwarnings("ignore:Trying to infer the `batch_size`")  # which is what this tests
def test_lightning_weights_an_epochs_mean_by_samples_and_not_by_objects():
    class Counter(LightningModule):
        def validation_step(self, batch, batch_idx):
            self.log("objects", batch["targets"].counts.float().mean())

    counts, source = scenes_with_empty_sets()
    [scores] = quiet_trainer().validate(Counter(), SceneDataModule(val=source, batch_size=4), verbose=False)
    assert scores["objects"] == pytest.approx(counts.sum() / 6)


def test_empty_sets_keep_their_place_in_pooled_output():
    batch = SceneDataModule(train=scenes_with_empty_sets()[1]).batch("train", range(6))
    assert mean(batch["targets"])[:, 0].tolist() == [0, 1, 2, 0, 4, 0]
    assert RelationNetwork()(batch["targets"], batch["refs"]).isfinite().tolist() == [[True, True]] * 6


def fill_a_buffer_from_processes():
    class Keeper(Probe):
        def training_step(self, batch, batch_idx):
            return {"loss": self.weight.square(), "replay": {}}

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    samples = [{"state": torch.full((2,), number)} for number in range(5000)]
    data = DatasetDataModule(train=samples, batch_size=8, num_workers=2, multiprocessing_context="fork")
    quiet_trainer(max_steps=1, callbacks=[buffer := ReplayBuffer(5000, max_phase=9)]).fit(Keeper(), data)
    yield sorted(int(entry.fields["state"][0, 0]) for entry in buffer.pool.entries)


def test_5000_replay_entries_from_worker_processes_need_few_open_files():
    assert children.results(fill_a_buffer_from_processes) == [list(range(5000))]


WITHOUT_WANDB = """
import sys
sys.modules["wandb"] = None
from feedline.callbacks import VisualizeEvery
from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import Probe, quiet_trainer
quiet_trainer(max_steps=1, logger=True, callbacks=[VisualizeEvery(1)]).fit(Probe(), LMDBDataModule(train="lmdb"))
"""


@pytest.mark.slow
def test_previews_need_no_wandb(tmp_path):
    write_datums(tmp_path / "lmdb", random_images(4))
    subprocess.run([sys.executable, "-c", WITHOUT_WANDB], cwd=tmp_path, check=True, capture_output=True)
    assert len(list(tmp_path.rglob("*.png"))) == 2
