"""`samples_per_class`."""

from collections import Counter
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pytest

from feedline import ConfigError
from feedline.datamodules import CombinedDataModule, LMDBDataModule, SequenceDataModule
from feedline.sampling.ranks import Ranks
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.lmdbs import random_images, write_datums

LABELS = np.random.default_rng(0).permutation(np.repeat(range(6), [3, 4, 6, 7, 12, 28])).tolist()


@pytest.fixture
def make(tmp_path):
    path = write_datums(tmp_path / "lmdb", random_images(len(LABELS)), LABELS)
    usual = {"train": path, "balance": "label", "samples_per_class": 3, "batch_size": 12, "pad": 1, "num_workers": 0}
    return lambda **options: LMDBDataModule(**usual | options)


def test_a_batch_has_k_different_samples_of_each_of_its_classes(make):
    data = make()
    batches = list(chain(*[data.train_dataloader()] * 30))
    for batch in batches:
        assert batch["label"].tolist() == [LABELS[index] for index in batch["index"]]
        runs = batch["label"].view(4, 3)
        assert (runs == runs[:, :1]).all() and len(set(runs[:, 0].tolist())) == 4
        assert len(set(batch["index"].tolist())) == 12
    assert set(Counter(label for batch in batches for label in batch["label"].tolist()).values()) == {300}
    assert {index for batch in batches for index in batch["index"].tolist()} == set(range(60))
    assert data.passes == 30


@pytest.mark.parametrize("world_size", [2, 3])
def test_so_has_each_ranks_batch_where_the_job_has_more_runs_than_classes(make, world_size):
    for rank in range(world_size):
        order = replace(make().training_order(), ranks=Ranks(rank, world_size))
        for step in islice(order.steps(0), 20):
            indices, draws = order.samples(step)
            assert set(Counter(LABELS[index] for index in indices).values()) == {3}
            assert len(set(draws.slots)) == len(indices)


def test_it_resumes_exactly_and_not_with_another_k(make, tmp_path):
    quiet_trainer(max_steps=8, callbacks=[every_step(tmp_path / "run")]).fit(unbroken := Probe(), make())
    quiet_trainer(max_steps=8).fit(probe := Probe(), make(num_workers=2), ckpt_path=tmp_path / "run/3.ckpt")
    assert probe.trained == unbroken.trained[3:]
    with pytest.raises(ConfigError, match="samples_per_class was 3"):
        quiet_trainer(max_steps=8).fit(Probe(), make(samples_per_class=2), ckpt_path=tmp_path / "run/3.ckpt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": None}, "balance='speaker'"),
        ({"batch_size": 10}, "must be a multiple"),
        ({"samples_per_class": 4}, "1 of the 6 have fewer: 0. The fewest are 3"),
        ({"batch_size": 21}, "has 7 values of 'label', and there are 6"),
        ({"replacement": True}, "replacement"),
        ({"bucket": True}, "by length"),
    ],
)
def test_what_cannot_be_kept_is_refused(make, options, message):
    with pytest.raises(ConfigError, match=message):
        make(**options).setup()


def test_real_speakers(real_data):
    options = {"labels": r"_(\w+)_", "balance": "label", "samples_per_class": 4, "batch_size": 16, "crop": 2000}
    for batch in SequenceDataModule(train=real_data / "speech/fsdd/recordings", **options).train_dataloader():
        speakers = Counter(name.split("_")[1] for name in set(batch["name"]))
        assert set(speakers.values()) == {4}


def test_classes_meet_all_others_on_many_ranks(make):
    order = replace(make(batch_size=6).training_order(), ranks=Ranks(0, 4))
    met = {frozenset(LABELS[index] for index in order.samples(step)[0]) for step in islice(order.steps(0), 300)}
    assert len({pair for pair in met if len(pair) == 2}) == 15


def test_numbered_identities_of_two_corpora_are_paired_only_if_they_are_said_to_be_the_same(tmp_path):
    def mixture(first, second, **options):
        modules = [
            LMDBDataModule(train=path, classes=names) for path, names in zip(paths, (first, second), strict=True)
        ]
        return CombinedDataModule(modules=modules, balance="label", samples_per_class=2, batch_size=4, **options)

    paths = [write_datums(tmp_path / str(count), random_images(count), [0, 1] * (count // 2)) for count in (8, 10)]
    for names in (None, ["19", "26"]):
        with pytest.raises(ConfigError, match="Both module 0 and module 1 have the label (0|19)"):
            mixture(names, names).train_dataloader()
    assert len(mixture(["19", "26"], ["19", "26"], classes=["19", "26"]).train_dataloader())
    for batch in mixture(["a19", "a26"], ["b19", "b26"]).train_dataloader():
        assert batch["source"][::2].tolist() == batch["source"][1::2].tolist()
