"""What reaches the GPU, what stays behind, and which threads and processes touch it."""

import gc
import time
import weakref
from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors

import standin
from feedline import Ragged
from feedline.callbacks import SummarizeEvery, VisualizeEvery
from feedline.datamodules import DatasetDataModule, LMDBDataModule
from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.datamodules.images.batches.on_device import ImageBuilder
from feedline.testing import plain
from feedline.testing.probe import Probe
from support import children
from support.chains import SetDataModule
from support.gpus import NAMES, gpu_trainer, source, synchronisations
from support.lmdbs import random_images, write_datums

pytestmark = pytest.mark.cuda


class Weight(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return self.weight.square()

    def validation_step(self, batch, batch_idx):
        pass

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


# Lifetimes


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", ["images", "resident images", "sequences"])
@pytest.mark.parametrize("end", ["exhausted", "counted", "broken off"])
@pytest.mark.sampled(2)
def test_no_batch_outlives_its_use(name, end, tmp_path, no_collector):
    kind, options = source(name, tmp_path)
    data = kind(**options, val_fraction=0.5, batch_size=4, num_workers=2, device="cuda")
    for loader in (data.train_dataloader(), data.val_dataloader()):
        batches, watched = iter(loader), []
        for _ in range(2 if end == "broken off" else len(loader)):  # Lightning, too, stops at the length
            watched.append(weakref.ref(next(batches)["index"]))
        if end == "exhausted":
            assert next(batches, None) is None
        assert [each() for each in watched] == [None] * len(watched)


def test_epochs_leave_no_memory_behind(tmp_path, no_collector):
    kind, options = source("images", tmp_path)
    loader, blocks = kind(**options, batch_size=8, num_workers=2, device="cuda").train_dataloader(), []
    for _ in range(4):
        assert sum(1 for _ in loader) == 5
        blocks.append(torch.cuda.memory_stats()["allocation.all.current"])
    assert len(set(blocks)) == 1


class Collecting(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and index % 8 == 0:
            gc.collect()  # as any dataset that makes enough objects does
        return torch.ones(4) * index


class Litterer(Weight):
    """Leaves its batches in garbage cycles, as a caught exception does."""

    def validation_step(self, batch, batch_idx):
        cycle = [batch]
        cycle.append(cycle)

    test_step = validation_step


@pytest.mark.parametrize("model", [Weight, Litterer])
@pytest.mark.parametrize("options", [{}, {"persistent_workers": False}], ids=str)
@pytest.mark.sampled(3)
def test_forked_workers_free_nothing_on_the_gpu(model, options, no_collector):
    sets = dict.fromkeys(["train", "val", "test"], Collecting())
    data = DatasetDataModule(**sets, batch_size=4, num_workers=1, multiprocessing_context="fork", **options)
    (trainer := gpu_trainer(max_epochs=2)).fit(trained := model(), data)
    trainer.test(trained, data, verbose=False)
    assert trainer.global_step == 8 and not gc.isenabled()


# Batches of any shape

Pair = namedtuple("Pair", ["first", "second"])


@dataclass
class Record:
    values: torch.Tensor
    name: str = "a"


class OwnMove:
    def __init__(self, moved, kept):
        self.moved, self.kept = moved, kept

    def to(self, device):
        return OwnMove(self.moved.to(device), self.kept)


ROWS = torch.arange(6.0).view(2, 3)
BATCHES = {
    "packed": lambda: pack_sequence([torch.ones(1, 2), ROWS.T], enforce_sorted=False),
    "nested": lambda: {"a": [ROWS, (ROWS, "b", None)], "c": Pair(ROWS, [1, 2]), "d": np.ones(2), "e": b"bytes"},
    "dataclass": lambda: [Record(ROWS)],
    "other mappings": lambda: [UserDict(a=ROWS), defaultdict(list, a=[ROWS])],
    "own to": lambda: {"own": OwnMove(ROWS, ROWS)},
    "subclasses": lambda: [tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="xyxy", canvas_size=(4, 4))],
    "views": lambda: [ROWS.T, ROWS[:, 1], ROWS[:1].expand(5, 3), ROWS[:0], ROWS.sum(), ROWS * 1j],
    "large": lambda: torch.arange(2.0**19).view(2, 4, 256, 256).contiguous(memory_format=torch.channels_last),
}


def described(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.device, value.cpu().tolist()
    if isinstance(value, Record | OwnMove | UserDict):
        return type(value), described(vars(value))
    if isinstance(value, dict):
        return type(value), {key: described(item) for key, item in value.items()}
    return (type(value), list(map(described, value))) if isinstance(value, list | tuple) else repr(value)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", BATCHES)
def test_every_batch_that_lightning_can_move_arrives_as_from_lightning(name, workers):
    options = {"collate_fn": lambda _: BATCHES[name](), "multiprocessing_context": "fork", "batch_size": 1}
    data = DatasetDataModule(train=[0, 1, 2], num_workers=workers, device="cuda", **options)
    expected = described(move_data_to_device(BATCHES[name](), torch.device("cuda", 0)))
    assert list(map(described, data.train_dataloader())) == [expected] * 3


def test_a_packed_sequence_reaches_the_model():
    class Reader(Weight):
        def training_step(self, batch, batch_idx):
            self.places = batch.data.device.type, batch.batch_sizes.device.type
            return self.weight * batch.data.sum()

    data = DatasetDataModule(train=[ROWS, ROWS[:1]], collate_fn=pack_sequence, shuffle=False, num_workers=0)
    gpu_trainer(max_steps=1).fit(model := Reader(), data)
    assert model.places == ("cuda", "cpu")


# Streams, threads and contexts


@pytest.mark.parametrize("resident", [False, True])
def test_the_caller_may_change_streams_in_mid_epoch(resident, tmp_path):
    options = {"train": write_datums(tmp_path / "lmdb", random_images(40)), "batch_size": 8}
    batches, copies = iter(LMDBDataModule(**options, device="cuda", resident=resident).train_dataloader()), []
    for number in range(5):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            copies.append(next(batches)["image"].clone())
    torch.cuda.synchronize()
    assert plain(copies) == plain([batch["image"] for batch in LMDBDataModule(**options).train_dataloader()])


@pytest.mark.parametrize("resident", [False, True])
def test_a_builder_may_read_what_the_callers_stream_has_just_queued(resident, tmp_path):
    class Shifting(ImageBuilder):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            torch.cuda._sleep(50_000_000)
            self.shift = torch.ones(1, device=self.device)

        def finish(self, parts):
            return (batch := super().finish(parts)) | {"image": batch["image"] + self.shift}

    class Shifted(ImageDataset):
        device_builder = Shifting

        def build(self, indices, draws):
            return (batch := super().build(indices, draws)) | {"image": batch["image"] + 1}

    class Module(LMDBDataModule):
        def open_records(self, records, split):
            opened = super().open_records(records, split)
            return Shifted(opened.images, opened.geometry, opened.output)

    options = {"train": write_datums(tmp_path / "lmdb", random_images(8)), "batch_size": 4}
    loader, host = (
        Module(**options, **own).train_dataloader() for own in ({"device": "cuda", "resident": resident}, {})
    )
    assert plain([*loader, *loader]) == plain([*host, *host])


def test_ragged_batches_that_lightning_moves_do_not_wait():
    class Hooked(Weight):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    class Counter(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                self.counting = synchronisations()
                self.waits = self.counting.__enter__()
            if trainer.global_step == 6:
                self.counting.__exit__(None, None, None)

    gpu_trainer(max_steps=6, callbacks=[counter := Counter()]).fit(
        Hooked(), SetDataModule(train=[1, 2] * 20, batch_size=4)
    )
    assert counter.waits == []
    with synchronisations() as waits:
        Ragged(ROWS, [2]).to("cuda")  # asked for by hand, it waits as `Tensor.to` does
    assert len(waits) == 2


@pytest.mark.standin
@pytest.mark.parametrize("name", ["images", "episodes", "own dataset", "large"])
def test_only_the_callers_thread_calls_cuda_so_graph_capture_is_safe(name, tmp_path):
    kind, options = (SetDataModule, {"train": [100_000] * 12}) if name == "large" else source(name, tmp_path)
    before = standin.runtime().standin_calls_off_main_thread()
    assert len(list(kind(**options, batch_size=3, num_workers=2, device="cuda").train_dataloader())) > 3
    assert standin.runtime().standin_calls_off_main_thread() == before


def pinned_bytes_for_eight_workers():
    standin.activate()
    for batch in SetDataModule(train=[20_000] * 400, batch_size=4, num_workers=8, device="cuda").train_dataloader():
        size = batch["state"].values.nbytes
        time.sleep(0.002)
        torch.cuda.synchronize()
    yield torch.cuda.host_memory_stats()["allocated_bytes.peak"], size


def test_pinned_memory_is_a_few_batches_for_any_worker_count():
    [(pinned, batch_bytes)] = children.results(pinned_bytes_for_eight_workers)
    assert batch_bytes < pinned < 10 * batch_bytes


def contexts_after_using_the_second_gpu(name, folder):
    standin.activate()
    kind, options = source(name, folder)
    if name == "own dataset":
        options["multiprocessing_context"] = "fork"
    batches = list(kind(**options, batch_size=3, num_workers=2, device="cuda:1").train_dataloader())
    yield len(batches) > 3, list(map(torch._C._cuda_hasPrimaryContext, range(2)))


@pytest.mark.parametrize("name", ["images", "resident images", "own dataset"])
@pytest.mark.sampled(2)
def test_another_gpu_than_the_current_one_gets_the_only_context(name, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    assert children.results(contexts_after_using_the_second_gpu, name, tmp_path) == [(True, [False, True])]


class WithoutFloat64(TorchDispatchMode):
    """As on Apple's MPS."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        on_gpu = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_cuda]
        assert torch.float64 not in {each.dtype for each in on_gpu}, operation
        return result


@pytest.mark.parametrize("name", [*NAMES, "own dataset", "combined"])
@pytest.mark.sampled(3)
def test_previews_ask_no_device_for_float64(name, tmp_path):
    kind, options = source(name, tmp_path)
    callbacks = [VisualizeEvery(1, samples=2), SummarizeEvery(1, verbose=False)]
    model = Weight() if name == "own dataset" else Probe()
    with WithoutFloat64():
        gpu_trainer(max_steps=1, callbacks=callbacks).fit(model, kind(**options, batch_size=2, num_workers=0))
    assert any(Path("media/batch/augmented").rglob("step_*"))


@pytest.mark.parametrize("pin_memory", [None, False])
def test_a_collate_in_the_caller_may_reuse_its_memory(pin_memory):
    memory = torch.zeros(2)
    options = {"batch_size": 2, "shuffle": False, "num_workers": 0, "device": "cuda", "pin_memory": pin_memory}
    data = DatasetDataModule(train=range(8), collate_fn=lambda samples: memory.copy_(torch.tensor(samples)), **options)
    assert [batch.tolist() for batch in data.train_dataloader()] == [[0, 1], [2, 3], [4, 5], [6, 7]]
