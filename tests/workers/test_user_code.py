"""Users' code runs in worker processes wherever that gives what the training process would."""

import itertools
import os
import sys
from functools import partial

import albumentations as A
import pytest
import torch
from torchvision.transforms import v2

from feedline.datamodules import CombinedDataModule
from feedline.testing import plain
from support.marking import marked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")


@pytest.mark.parametrize("kind", ["a list", "a counter", "a rare event"])
def test_what_a_transform_notes_is_never_lost(module, kind):
    seen, counter = [], itertools.count()

    def noting(batch, generator):
        if kind != "a rare event" or 7 in batch["index"]:
            seen.append(batch["index"].tolist())
        return batch

    def counting(batch, generator):
        return marked(batch, next(counter))

    loader = module(transform=counting if kind == "a counter" else noting, num_workers=2).train_dataloader()
    batches = [*loader, *loader]
    if kind == "a counter":
        assert [batch["value"] for batch in batches] == list(range(12))
    else:
        assert seen == [batch["index"].tolist() for batch in batches if kind == "a list" or 7 in batch["index"]]


def test_what_fails_only_in_a_worker_or_cannot_be_sent_runs_in_the_loop(module):
    parent = os.getpid()

    def only_here(batch):
        if os.getpid() != parent:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return batch

    expected = [batch["index"].tolist() for batch in module().train_dataloader()]
    for transform in (only_here, lambda batch: batch | {"later": lambda: 1}):
        loader = module(transform=transform, num_workers=2).train_dataloader()
        assert [batch["index"].tolist() for batch in loader] == expected


def test_an_error_of_the_users_comes_with_its_own_frames(module):
    def fails_later(batch):
        if batch["index"][0] == 12:
            raise LookupError("mine")
        return batch

    batches = []
    with pytest.raises(LookupError, match="mine") as caught:
        batches.extend(module(transform=fails_later, num_workers=2, shuffle=False).train_dataloader())
    assert len(batches) == 3 and caught.traceback[-1].name == "fails_later"


def test_a_sum_is_rounded_alike_in_the_loop_and_in_a_worker(module, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    options = {"transform": lambda batch: {"sum": torch.rand(10**6).sum()}}
    first, second = (plain(list(module(**options, num_workers=n).train_dataloader())) for n in (0, 1))
    assert first == second and torch.get_num_threads() == 3


def test_without_fork_threads_build_the_same_batches(module, monkeypatch):
    options = {"transform": v2.RandomVerticalFlip(), "resize": 12, "num_workers": 2}
    expected = plain(list(module(**options).train_dataloader()))
    monkeypatch.setattr("feedline.delivery.builders.CAN_FORK", False)
    monkeypatch.delattr(os, "fork")
    assert plain(list(module(**options).train_dataloader())) == expected


def test_a_mixture_takes_modules_whose_augment_threads_could_not_share(module):
    def epoch(workers):
        modules = [module(augment=A.Compose([A.GaussNoise(p=1)])), module()]
        return plain(list(CombinedDataModule(modules=modules, batch_size=8, num_workers=workers).train_dataloader()))

    assert epoch(0) == epoch(2)


def test_the_loops_modes_reach_no_transform(module):
    loader = module(transform=lambda _: {"product": torch.eye(2) @ torch.eye(2)}, num_workers=1).train_dataloader()
    with torch.autocast("cpu"), torch.inference_mode():
        products = [batch["product"] for batch in loader]
    assert {(each.dtype, each.is_inference()) for each in products} == {(torch.float32, False)}


def test_the_views_of_a_mixture_are_transformed_apart(module):
    modules = [module(views=2, dtype="uint8"), module(views=2, dtype="uint8")]
    data = CombinedDataModule(modules=modules, transform=v2.ColorJitter(0.9), batch_size=8)
    assert not any(torch.equal(*views) for views in next(iter(data.train_dataloader()))["image"])
