"""Named modules with shares, through the Trainer and the command line."""

import csv
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, WandbLogger

from feedline import ConfigError
from feedline.callbacks import SummarizeEvery, ValidateEvery
from feedline.datamodules import CombinedDataModule, LMDBDataModule, SequenceDataModule
from feedline.testing.probe import Probe, every_step, quiet_trainer, sample_ids
from support.lmdbs import random_images, write_datums
from support.ranks import on_two_ranks
from support.speech import clips, real_corpora
from support.wandb_runs import history


@pytest.fixture
def make(databases):
    def make(own=None, **options):
        sizes = {"large": 20, "middle": 11, "small": 5}
        own = own or {}
        modules = {name: LMDBDataModule(train=databases[n], pad=1, **own.get(name, {})) for name, n in sizes.items()}
        return CombinedDataModule(modules=modules, **{"batch_size": 4, "num_workers": 0} | options)

    return make


def drawn(data, steps):
    return [each for batch in islice(data.fresh_batches(), steps) for each in sample_ids(batch)]


def shares_in(ids):
    return (np.bincount([source for source, _ in ids]) / len(ids)).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mix": {"small": 5, "large": 2, "middle": 3}}, [2, 3, 5]),
        ({"mix": [1, 1, 6], "replacement": True}, [1, 1, 6]),
        ({"temperature": 2}, np.sqrt([20, 11, 5])),
        ({"temperature": float("inf"), "shuffle": False}, [1, 1, 1]),
        ({}, [20, 11, 5]),
        ({"mode": "merge"}, [1, 1, 1]),
        ({"mix": [1, 1, 2], "val_fraction": 0.2}, [1, 1, 2]),
    ],
)
def test_the_shares_are_those_asked_for(make, options, expected):
    data = make(**options)
    expected = (np.array(expected) / sum(expected)).tolist()
    ids = drawn(data, 252)
    assert shares_in(ids) == pytest.approx(expected, abs=0.004)
    assert data.shares == pytest.approx(dict(zip(data.modules, expected, strict=True)))
    sizes = np.bincount(data.field("train", "source"))
    assert list(data.module_passes.values()) == pytest.approx(np.array(shares_in(ids)) * len(ids) / sizes, rel=0.02)
    if "val_fraction" in options:
        assert not set(ids) & {each for batch in data.val_dataloader() for each in sample_ids(batch)}


def test_a_modules_own_weights_apply_within_its_share(make):
    ids = drawn(make({"small": {"weights": [3, 1, 0, 0, 0]}}, mix=[1, 1, 2]), 100)
    counts = Counter(index for source, index in ids if source == 2)
    assert dict(counts) == pytest.approx({0: 150, 1: 50}, abs=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"mix": {"large": 1, "middle": 1, "smal": 1}},
            "'smal', which is no module. They are 'large', 'middle', 'small'",
        ),
        ({"mix": {"large": 1, "middle": 1}}, "no share for 'small'"),
        *[({"mix": [1, 1, bad]}, "'small' in mix must be a positive") for bad in (0, -1, np.nan, np.inf, "1", True)],
        ({"mix": [1, 1]}, "each of 3 modules"),
        ({"mix": [1, 1, 1], "temperature": 2}, "Set one"),
        ({"temperature": 0}, "positive"),
        ({"temperature": 2, "balance": "source"}, "both give the modules' shares"),
        ({"temperature": 2, "mode": "merge"}, "the same share"),
        ({"temperature": 2, "subset": [0, 1, 21]}, "module 'small' has none left"),
        ({"own": {"small": {"balance": "label"}}}, "the balance of module 'small' would be ignored"),
        ({"own": {"small": {"mean": "compute"}}, "val_fraction": 0.2}, "Give val_fraction to the modules"),
        ({"bucket": True}, "for module 'large', needs the field 'length'"),
    ],
)
def test_bad_input(make, options, message):
    with pytest.raises(ConfigError, match=message):
        make(**options).setup()


def test_a_resume_at_another_batch_size_keeps_the_stream_and_one_with_other_shares_is_refused(make, tmp_path):
    mix = [1, 1, 3]
    quiet_trainer(max_steps=30, callbacks=[every_step(tmp_path)]).fit(unbroken := Probe(), make(mix=mix))
    quiet_trainer(max_steps=30).fit(probe := Probe(), make(mix=mix, num_workers=2), ckpt_path=tmp_path / "11.ckpt")
    assert probe.trained == unbroken.trained[11:]
    quiet_trainer(max_steps=16).fit(probe := Probe(), make(mix=mix, batch_size=12), ckpt_path=tmp_path / "12.ckpt")
    resumed = list(chain(*probe.trained_ids))
    assert resumed == list(chain(*unbroken.trained_ids[12:]))[: len(resumed)]
    with pytest.raises(ConfigError, match="shares was"):
        quiet_trainer(max_steps=30).fit(Probe(), make(mix=[1, 1, 1]), ckpt_path=tmp_path / "11.ckpt")


class Scorer(Probe):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("source", batch["source"].float().mean(), batch_size=len(batch["index"]))

    test_step = validation_step


@pytest.mark.parametrize("kind", [CSVLogger, pytest.param(WandbLogger, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cadence", [True, False])
def test_evaluation_and_summaries_go_by_the_modules_names(make, tmp_path, kind, cadence):
    other = write_datums(tmp_path / "other", random_images(3, seed=1))
    data = make({"large": {"val": other}, "small": {"val": {"near": other, "far": other}}}, mix=[2, 1, 1])
    logger = kind(save_dir=tmp_path)
    callbacks = [SummarizeEvery(5), ValidateEvery(5)] if cadence else [SummarizeEvery(5)]
    quiet_trainer(max_steps=5, val_check_interval=5, logger=logger, callbacks=callbacks).fit(Scorer(), data)
    if kind is WandbLogger:
        logger.experiment.finish()
        rows = history(tmp_path)
    else:
        rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    logged = {key: float(value) for row in rows for key, value in row.items() if value != ""}
    assert [logged[f"source/{name}"] for name in ("large", "small/near", "small/far")] == [0, 2, 2]
    assert [logged[f"summary/share/{name}"] for name in data.modules] == [0.5, 0.25, 0.25]
    assert [logged[f"summary/passes/{name}"] for name in data.modules] == pytest.approx([10 / 20, 5 / 11, 1])


def speech_mixture(folder, **options):
    modules = {name: SequenceDataModule(train=folder / name) for name in "abc"}
    return CombinedDataModule(modules=modules, mix=[1, 1, 1], num_workers=0, **options)


def on_two(folder):
    runs = []
    for name, options in (("bucket", {"bucket": True, "batch_size": 2}), ("budget", {"max_batch_steps": 300})):
        trainer = quiet_trainer(devices=2, strategy="ddp", max_epochs=1)
        trainer.fit(probe := Probe(), speech_mixture(folder, **options), ckpt_path=folder / name / "3.ckpt")
        runs.append(probe.trained_ids)
    return runs


@pytest.mark.slow
def test_a_bucketed_mixture_goes_on_with_its_epoch_on_two_ranks(tmp_path):
    for name, count in (("a", 30), ("b", 12), ("c", 6)):
        clips(tmp_path / name, count, name)
    alone = []
    for name, options in (("bucket", {"bucket": True, "batch_size": 4}), ("budget", {"max_batch_steps": 300})):
        trainer = quiet_trainer(max_epochs=1, callbacks=[every_step(tmp_path / name)])
        trainer.fit(probe := Probe(), speech_mixture(tmp_path, **options))
        alone.append(probe.trained_ids[3:])
    buckets, budgets = (list(map(list.__add__, *each)) for each in zip(*on_two_ranks(on_two, tmp_path), strict=True))
    assert list(map(sorted, buckets)) == list(map(sorted, alone[0]))
    assert sorted(chain(*budgets)) == sorted(chain(*alone[1]))


def padding_in(batches):
    masks = torch.cat([batch["input_mask"].flatten() for batch in batches])
    return 1 - masks.float().mean().item()


@pytest.mark.parametrize(
    "options", [{"temperature": 1, "bucket": True, "batch_size": 8}, {"temperature": 1.5, "max_batch_seconds": 10}]
)
def test_three_real_corpora_pad_little(real_data, options):
    """Only 13 utterances are long, so larger batches of different samples must put short ones beside them."""
    modules = {name: SequenceDataModule(**own) for name, own in real_corpora(real_data).items()}
    batches = list(CombinedDataModule(modules=modules, **options).train_dataloader())
    assert padding_in(batches) < 0.1
    assert all(len(set(batch["name"])) == len(batch["name"]) for batch in batches)
    assert all(batch["input_mask"].numel() <= 10 * 8000 for batch in batches if "max_batch_seconds" in options)
