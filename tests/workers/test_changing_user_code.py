"""A change to a user's code, such as by a schedule, reaches the very next batch."""

import itertools
import multiprocessing
import os
import sys
import weakref
from argparse import Namespace
from functools import partial
from types import ModuleType, SimpleNamespace

import albumentations as A
import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch import Callback
from torchvision.transforms import v2

from feedline import BatchDataset, DataModule
from feedline.datamodules import DatasetDataModule, LMDBDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support.lmdbs import write_entries
from support.marking import marked
from support.pictures import encoded, picture
from support.training import Recorder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")

STRENGTH = 0


def in_workers(batches):
    return sum(batch["process"] != os.getpid() for batch in batches)


def by_global():
    return lambda batch: marked(batch, STRENGTH), lambda value: globals().update(STRENGTH=value)


def by_closure():
    strength = 0

    def change(value):
        nonlocal strength
        strength = value

    return lambda batch: marked(batch, strength), change


def by_attribute():
    class Noise(torch.nn.Module):
        strength = 0

        def forward(self, batch):
            return marked(batch, self.strength)

    noise = Noise()
    return noise, partial(setattr, noise, "strength")


def by_class_attribute():
    class Base:
        __slots__ = ()
        strength = 0

    class Noise(Base):
        def apply(self, batch):
            return marked(batch, self.strength)

    return Noise().apply, partial(setattr, Base, "strength")


def by_module():
    config = ModuleType("my_config")
    config.settings = SimpleNamespace(levels={"noise": [0]})
    config.unused = itertools.count()
    levels = config.settings.levels["noise"]
    return lambda batch: marked(batch, config.settings.levels["noise"][0]), partial(levels.__setitem__, 0)


def by_array(array):
    def apply(batch, table):
        return marked(batch, table[-1])

    return partial(apply, table=array), partial(array.__setitem__, -1)


def by_import():
    def apply(batch):
        import my_settings

        return marked(batch, my_settings.strength)

    return apply, partial(setattr, sys.modules.setdefault("my_settings", ModuleType("my_settings")), "strength")


def by_weak_reference():
    settings = Namespace()
    reference = weakref.ref(settings)
    return lambda batch: marked(batch, reference().strength), partial(setattr, settings, "strength")


def by_method_of_a_dict():
    settings = {}
    get = settings.get
    return lambda batch: marked(batch, get("strength")), partial(settings.__setitem__, "strength")


def by_read_only_view():
    array = np.zeros(1)
    return by_array(np.broadcast_to(array, 5))[0], array.fill


def by_array_of_a_tensor():
    array = np.zeros(10**6)
    return by_array(torch.from_numpy(array))[0], array.fill


CHANGING = {
    "an import": by_import,
    "a weak reference": by_weak_reference,
    "a method of a dict": by_method_of_a_dict,
    "a read-only view": by_read_only_view,
    "a global": by_global,
    "a closure": by_closure,
    "an attribute": by_attribute,
    "a class attribute": by_class_attribute,
    "a module": by_module,
    "an array": lambda: by_array(np.zeros(9)),
    "a tensor": lambda: by_array(torch.zeros(9)),
    "a large tensor": lambda: by_array(torch.zeros(10**6)),
}


@pytest.mark.parametrize("name", CHANGING)
@pytest.mark.sampled(2)
def test_a_change_reaches_the_very_next_batch_and_the_work_stays_in_workers(module, name):
    transform, change = CHANGING[name]()
    change(0)
    loader, batches = module(transform=transform, num_workers=2).train_dataloader(), []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 3:
            change(1)
    change(2)
    batches += loader
    assert [batch["value"] for batch in batches] == [0] * 3 + [1] * 3 + [2] * 6 and in_workers(batches) == 11


@pytest.mark.parametrize("make", [by_closure, lambda: by_array(np.zeros(10**6)), by_array_of_a_tensor])
def test_what_changes_at_every_step_or_cannot_be_watched_runs_in_the_loop(module, make):
    transform, change = make()
    batches = []
    for batch in module(transform=transform, num_workers=2, steps_per_epoch=20).train_dataloader():
        batches.append(batch)
        change(len(batches))
    assert [batch["value"] for batch in batches] == list(range(20)) and not in_workers(batches[6:])


def test_a_transform_that_reads_the_trainer_is_current(module):
    class Check(Callback):
        def on_train_batch_start(self, trainer, model, batch, number):
            assert batch["value"] == trainer.global_step

    trainer = quiet_trainer(max_steps=9, callbacks=[Check()])
    trainer.fit(Recorder(), module(transform=lambda batch: marked(batch, trainer.global_step), num_workers=2))
    assert trainer.global_step == 9


def test_a_method_of_the_datamodule_runs_in_workers_and_follows_its_attributes(databases):
    class Mine(LMDBDataModule):
        def __init__(self):
            super().__init__(train=databases[20], batch_size=4, transform=self.noisy, num_workers=1)
            self.strength = 1

        def noisy(self, batch):
            return marked(batch, self.strength * self.hparams.batch_size)

    loader = (data := Mine()).train_dataloader()
    batches = list(loader)
    data.strength = 2
    batches += loader
    assert [batch["value"] for batch in batches] == [4] * 5 + [8] * 5 and in_workers(batches) == 9


def test_torchvision_runs_in_workers_and_follows_a_schedule(module):
    def epochs(workers):
        flip = v2.RandomVerticalFlip(0.0)
        loader = module(transform=[v2.Compose([flip]), marked], num_workers=workers).train_dataloader()
        batches = list(loader)
        flip.p = 1.0
        return [*batches, *loader]

    ours, expected = epochs(2), epochs(0)
    assert in_workers(ours) == 11 and plain([each["image"] for each in ours]) == plain([e["image"] for e in expected])


def test_a_dataset_of_the_users_own_is_kept_current(module):
    class Numbers(BatchDataset):
        scale = 1

        def __len__(self):
            return 8

        def build(self, indices, draws):
            return marked({"index": torch.from_numpy(indices)}, self.scale)

    class Mine(DataModule):
        def open_dataset(self, source):
            return Numbers()

    loader = (data := Mine(train="any", batch_size=2, num_workers=2)).train_dataloader()
    batches = list(loader)
    data.dataset("train").dataset.scale = 3
    batches += loader
    assert [batch["value"] for batch in batches] == [1] * 4 + [3] * 4 and in_workers(batches) == 7


def test_albumentations_stays_in_its_workers_while_the_loop_makes_previews_and_follows_a_schedule(module):
    flip = A.VerticalFlip(p=0)
    augment = [A.Compose([flip, A.OneOf([A.ColorJitter(), A.GaussNoise()]), A.Affine(), A.CoarseDropout()])]

    def epoch(workers):
        flip.p, batches = 0, []
        data = module(augment=augment, transform=marked, num_workers=workers, steps_per_epoch=12)
        for batch in data.train_dataloader():
            batches.append(batch)
            data.batch("train", [0, 1], augment=True, pass_number=len(batches))
            if len(batches) == 6:
                flip.p = 1
        return batches

    ours, expected = epoch(1), epoch(0)
    assert plain([batch["image"] for batch in ours]) == plain([batch["image"] for batch in expected])
    assert in_workers(ours) == 11 and len({batch["process"] for batch in ours}) == 3


@pytest.mark.parametrize("holder", ["the Trainer", "a shared value", "W&B's config"])
def test_an_augment_follows_each_step(module, holder):
    class Schedule(Callback):
        def on_train_batch_start(self, trainer, model, batch, number):
            levels.append(batch["image"].max().item())

        def on_train_batch_end(self, trainer, *_):
            shared.value = trainer.global_step
            wandb.config.update({"level": trainer.global_step}, allow_val_change=True)

    levels, shared = [], multiprocessing.RawValue("i", 0)
    trainer = quiet_trainer(max_steps=9, callbacks=[Schedule()])
    level = {
        "the Trainer": lambda: trainer.global_step,
        "a shared value": lambda: shared.value,
        "W&B's config": lambda: wandb.config.level,
    }[holder]
    with wandb.init(config={"level": 0}, mode="offline" if holder == "W&B's config" else "disabled"):
        trainer.fit(Probe(), module(augment=lambda image: image.point([level()] * 768), dtype="uint8", num_workers=2))
    assert levels == list(range(9))


@pytest.mark.parametrize("stop", [3, 6, 8])
def test_a_schedule_by_epochs_goes_on_after_a_resume(module, stop):
    def fit(steps, checkpoint=None):
        class Schedule(Callback):
            def on_train_epoch_start(self, trainer, model):
                invert.p = float(trainer.current_epoch % 2 == 0)

            def on_train_epoch_end(self, trainer, model):
                if trainer.is_last_batch:
                    change(trainer.current_epoch + 1)

            def on_train_batch_start(self, trainer, model, batch, number):
                seen.append((batch["value"], batch["image"].sum().item()))

        seen, invert, (transform, change) = [], v2.RandomInvert(0.5), by_closure()
        trainer = quiet_trainer(max_steps=steps, callbacks=[Schedule()])
        trainer.fit(Probe(), module(augment=v2.Compose([invert]), transform=transform), ckpt_path=checkpoint)
        trainer.save_checkpoint("run.ckpt")
        return seen

    assert fit(14) == fit(stop) + fit(14, "run.ckpt")


def test_a_wrapped_dataset_that_reads_the_trainer_follows_each_epoch():
    class Epochs:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"index": index, "epoch": trainer.current_epoch}

    class Note(Callback):
        def on_train_batch_start(self, trainer, model, batch, number):
            seen.append(batch["epoch"].item())

    seen, trainer = [], quiet_trainer(max_epochs=3, callbacks=[Note()])
    trainer.fit(Probe(), DatasetDataModule(train=Epochs(), batch_size=1, num_workers=2))
    assert seen == [0, 0, 1, 1, 2, 2]


def test_read_record_is_kept_current(tmp_path):
    label, path = 0, write_entries(tmp_path / "db", {b"%d" % number: encoded(picture(0)) for number in range(8)})
    data = LMDBDataModule(train=path, read_record=lambda _, value: {"image": value, "label": label}, batch_size=2)
    loader = data.train_dataloader()
    assert [batch["label"][0] for batch in loader] == [0] * 4
    label = 1
    assert [batch["label"][0] for batch in loader] == [1] * 4
