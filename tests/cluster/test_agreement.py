"""Ranks that are set up differently."""

from datetime import timedelta
from functools import partial

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback, seed_everything

from feedline import FeedlineError
from feedline.datamodules import LMDBDataModule
from feedline.sampling import agreement
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.lmdbs import random_images, write_datums
from support.ranks import on_two_ranks

TWO = {"devices": 2, "strategy": "ddp"}


class Fails(LMDBDataModule):
    def setup(self, stage=None):
        if self.trainer.global_rank == 1 and self.when == "before":
            raise OSError("no scratch disk")
        super().setup(stage=stage)
        if self.trainer.global_rank == 1:
            raise OSError("no scratch disk")


class LooksAlone(Callback):
    def on_fit_start(self, trainer, model):
        seed_everything(7 + trainer.global_rank, verbose=False)
        if trainer.is_global_zero:
            trainer.datamodule.setup("fit")
            next(iter(trainer.datamodule.train_dataloader()))


def disagreements(databases, other, folder):
    quiet_trainer(max_steps=2, callbacks=[every_step(folder)], **TWO).fit(
        Probe(), LMDBDataModule(train=databases[20], batch_size=2)
    )
    rank, found = torch.distributed.get_rank(), {}
    cases = {
        "missing": {"train": folder / "absent"},
        "shorter": {"train": databases[11]},
        "other": {"train": other},
        "validation": {"val": databases[11]},
        "seed": {"seed": 5},
        "batch": {"batch_size": 3},
        "shuffle": {"shuffle": False},
        "mean": {"mean": 9},
        "epoch": {"steps_per_epoch": 3},
        "checkpoint": {},
        "before": {},
        "after": {},
    }
    for name, changes in cases.items():
        options = {"train": databases[20], "val": databases[5], "batch_size": 2} | (changes if rank else {})
        data, probe = (Fails if name in ("before", "after") else LMDBDataModule)(**options), Probe()
        data.when, checkpoint = name, folder / f"{rank + 1}.ckpt" if name == "checkpoint" else None
        with pytest.raises((FeedlineError, OSError)) as caught:
            quiet_trainer(max_steps=4, **TWO).fit(probe, data, ckpt_path=checkpoint)
        assert not probe.trained
        found[name] = str(caught.value)
    return found


def test_all_ranks_stop_with_a_message_that_names_the_rank_and_the_difference(databases, tmp_path):
    other = write_datums(tmp_path / "other", random_images(20, seed=99))
    first, second = on_two_ranks(partial(disagreements, databases, other), tmp_path)
    differences = {
        "shorter": "the number of 'train' samples is 11 there and 20 on rank 0",
        "other": "the fingerprint of 'train' is",
        "validation": "the number of 'val' samples is 11 there and 5 on rank 0",
        "seed": "seed is 5 there and 0 on rank 0",
        "batch": "batch size is 6 there and 4 on rank 0",
        "shuffle": "shuffle is False there",
        "mean": "mean is",
        "epoch": "steps_per_epoch is 3 there",
        "checkpoint": "the step to resume from is 2 there and 1 on rank 0",
    }
    for name, difference in differences.items():
        assert first[name] == second[name] and first[name].startswith("Rank 1 does not") and difference in first[name]
    for name, cause in {
        "missing": "no file or folder",
        "before": "no scratch disk",
        "after": "no scratch disk",
    }.items():
        assert first[name].startswith("Rank 1 failed in setup") and cause in first[name] and cause in second[name]


def with_own_seeds(train, folder):
    quiet_trainer(max_epochs=1, callbacks=[LooksAlone()], **TWO).fit(
        probe := Probe(), LMDBDataModule(train=train, batch_size=2)
    )
    return [[index for _, index in batch] for batch in probe.trained_ids]


def steps_of_one_rank(train, count, **options):
    loader = LMDBDataModule(train=train, batch_size=4, seed=7, steps_per_epoch=count, **options).train_dataloader()
    return [sorted(batch["index"].tolist()) for batch in loader]


def joined(first, second):
    return [sorted(a + b) for a, b in zip(first, second, strict=True)]


def test_ranks_that_seed_themselves_follow_rank_0(databases, tmp_path):
    assert joined(*on_two_ranks(partial(with_own_seeds, databases[20]), tmp_path)) == steps_of_one_rank(
        databases[20], 5
    )


def under_fabric(databases, folder):
    def loaders(data):
        return fabric.setup_dataloaders(data.train_dataloader(), data.val_dataloader())

    make = partial(LMDBDataModule, train=databases[20], val=databases[11], batch_size=2)
    early = make().val_dataloader()
    (fabric := Fabric(accelerator="cpu", **TWO)).launch()
    fabric.seed_everything(7 + fabric.global_rank, verbose=False)
    (train, val), steps = loaders(data := make()), []
    agreement.SECOND_CHANCE = timedelta(seconds=2)
    if fabric.is_global_zero:
        next(iter(make(batch_size=9).train_dataloader())), next(iter(train))
    for batch in (batch for _ in range(2) for batch in train):
        steps.append(batch["index"].tolist())
        if len(steps) == 7:
            fabric.save(folder / "fabric.ckpt", {"data": data})
            break
    train, _ = loaders(data := make())
    fabric.load(folder / "fabric.ckpt", {"data": data})
    steps += [batch["index"].tolist() for _ in range(2) for batch in train]
    evaluated = [
        torch.cat([batch["index"] for batch in each]).tolist() for each in (val, fabric.setup_dataloaders(early))
    ]
    refusal = None
    try:
        next(iter(make(shuffle=not fabric.global_rank).train_dataloader()))
    except FeedlineError as error:
        refusal = str(error)
    fabric.barrier()
    return steps, evaluated, refusal


def test_fabric_shards_agrees_and_resumes(databases, tmp_path):
    steps, evaluated, errors = zip(*on_two_ranks(partial(under_fabric, databases), tmp_path), strict=True)
    assert joined(*steps) == steps_of_one_rank(databases[20], 15)
    assert joined(*evaluated) == [list(range(11))] * 2
    assert errors[0] is None and "shuffle is False there and True on rank 0" in errors[1]


def test_only_fabric_takes_a_loader_for_a_dataloader(module):
    loader = module().train_dataloader()
    assert not isinstance(loader, torch.utils.data.DataLoader)
    assert plain(list(Fabric(accelerator="cpu").setup_dataloaders(loader))) == plain(list(module().train_dataloader()))
