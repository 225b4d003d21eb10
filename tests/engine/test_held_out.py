"""No sample that a checkpoint or another module has trained on is served as held out."""

from pathlib import Path

import pytest
import torch

from feedline import ConfigError
from feedline.datamodules import (
    CombinedDataModule,
    ImageDataModule,
    LMDBDataModule,
)
from feedline.testing.probe import Probe, quiet_trainer
from support.checkpoints import fit, pictures, served
from support.lmdbs import random_images, write_datums
from support.pictures import write_files
from support.records import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks the classes")


def test_a_finished_run_that_is_run_again_on_more_files_tests_the_same_ones():
    def module():
        return ImageDataModule(train="train", test_fraction=0.25)

    pictures("train", *range(10, 50))
    held_out = fit(module()).batch("test", range(10))["name"]
    pictures("train", 0)
    quiet_trainer(max_steps=1).fit(Probe(), data := module(), ckpt_path="run.ckpt")
    assert data.batch("test", range(10))["name"] == held_out


def test_a_mixture_refuses_modules_that_train_on_what_another_evaluates():
    def opened(first, second, **options):
        modules = [ImageDataModule(train="a", **first), ImageDataModule(**second)]
        return len(CombinedDataModule(modules=modules, **options).dataset("train"))

    pictures("a", *range(8)), pictures("b", *range(8))
    for leaky in ({"train": "b", "val": "a"}, {"train": "a", "val_fraction": 0.5}):
        with pytest.raises(ConfigError, match="8 sample.* that module 0 trains on"):
            opened({}, leaky)
    with pytest.raises(ConfigError, match="may be evaluated on"):
        opened({}, {"train": "a"}, val_fraction=0.5)
    assert opened({}, {"train": "a"}) == 16 and opened({"val_fraction": 0.5}, {"train": "a", "val_fraction": 0.5}) == 8


def numbered_files(kind, numbers):
    return write_files(Path("all"), {f"{n:03}{kind.suffix}": kind.content(n) for n in numbers})


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_held_out_samples_are_found_again_or_are_an_error(kind):
    def module(**options):
        return kind.module(train="all", **{"test_fraction": 0.25} | options, **kind.options, num_workers=0)

    numbered_files(kind, range(10, 50))
    held_out = fit(module(val_fraction=0.1, split_seed=3)).batch("test", range(10))["name"]
    numbered_files(kind, [1, 2, 3])
    assert served(module())["name"] == held_out
    assert kind.module.load_from_checkpoint("run.ckpt").batch("test", range(10))["name"] == held_out
    for contradiction in ({"split_seed": 4}, {"test_fraction": 0.5}):
        with pytest.raises(ConfigError, match=f"was trained on, as {next(iter(contradiction))} was"):
            served(module(**contradiction))
    next(Path("all").glob(f"{held_out[0][:3]}.*")).unlink()
    with pytest.raises(ConfigError, match="cannot be found again"):
        served(module())


def test_files_that_are_numbered_anew_are_not_taken_for_the_held_out_ones():
    kind = KINDS["images"]
    fit(ImageDataModule(train=numbered_files(kind, range(10, 50)), test_fraction=0.25))
    write_files(Path("all"), {f"{n:03}.png": kind.content(n - 1) for n in range(10, 51)})
    with pytest.raises(ConfigError, match="cannot be found again"):
        served(ImageDataModule(train="all", test_fraction=0.25))


def test_a_share_that_training_never_held_out_is_refused():
    fit(ImageDataModule(train=pictures("train", *range(8))))
    with pytest.raises(ConfigError, match="test_fraction was None"):
        served(ImageDataModule(train="train", test_fraction=0.25))


def test_a_database_must_be_unchanged_but_a_new_run_may_have_other_data(tmp_path):
    first, second = (write_datums(tmp_path / str(size), random_images(size)) for size in (12, 13))
    held_out = fit(LMDBDataModule(train=first, test_fraction=0.25)).batch("test", range(3))["index"]
    assert torch.equal(served(LMDBDataModule(train=first, test_fraction=0.25))["index"], held_out)
    data = LMDBDataModule.load_from_checkpoint("run.ckpt", train=second)
    with pytest.raises(ConfigError, match="cannot be found again"):
        data.dataset("test")
    assert len(fit(data).dataset("test")) == len(served(LMDBDataModule(train=second, test_fraction=0.25))["index"]) == 3


def test_a_mixtures_modules_keep_their_held_out_samples():
    def mixture():
        return CombinedDataModule(modules=[ImageDataModule(train=each, test_fraction=0.25) for each in "ab"])

    pictures("a", *range(10, 30)), pictures("b", *range(50, 70))
    held_out = fit(mixture()).batch("test", range(10))["name"]
    pictures("a", 0)
    assert served(mixture())["name"] == held_out
