"""`shuffle="blocks"`."""

import shutil
import warnings
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import ConfigError, Draws
from feedline.datamodules import CombinedDataModule, ImageDataModule
from feedline.sampling.batchers import FixedBatcher
from feedline.sampling.blocks import BlockShuffled
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.storage.containers import tables
from feedline.storage.fetching import blocks
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.pictures import encoded, picture, table_bytes, write_files, write_kind


@given(st.integers(0, 2**32), st.lists(st.integers(1, 40), min_size=1, max_size=40), st.sampled_from([8, 16]))
def test_a_pass_holds_each_sample_once_and_a_window_of_blocks_at_a_time(seed, sizes, window):
    draws = np.random.default_rng(seed)
    numbers = draws.permutation(np.repeat(3 * np.arange(len(sizes)), sizes))
    sampler, slots = BlockShuffled.of(numbers, window), np.arange(len(numbers))
    picks = sampler.pick(Draws(seed, 1, slots))
    assert sorted(picks) == slots.tolist()
    begun, ended = (np.array([edge(slots[numbers[picks] == n]) for n in set(numbers)]) for edge in (min, max))
    assert max(((begun <= slot) & (slot <= ended)).sum() for slot in slots) <= window
    some = draws.choice(slots, 5)
    assert BlockShuffled.of(numbers, window).pick(Draws(seed, 1, some)).tolist() == picks[some].tolist()


@pytest.mark.parametrize("world_size", [1, 2, 4, 8])
def test_ranks_keep_to_their_own_blocks_and_every_step_draws_on_a_whole_window(world_size):
    sampler, seen = BlockShuffled.of(np.arange(2400) // 100, 8), []
    for rank in range(world_size):
        order = TrainingOrder(
            sampler=sampler, batcher=FixedBatcher(16 // world_size), seed=0, ranks=Ranks(rank, world_size)
        )
        seen.append([order.samples(step)[0] // 100 for step in islice(order.steps(0), 150)])
    assert sum(len(np.unique(own)) for own in seen) == 24
    assert {len(np.unique(step)) for step in zip(*seen, strict=True)} == {8}


def test_the_order_differs_by_pass_and_is_fixed_for_good():
    sampler = BlockShuffled.of(np.arange(200) // 10, 8)
    first, second = (sampler.pick(Draws(3, number, np.arange(10))).tolist() for number in (0, 1))
    assert first != second and first == [177, 19, 8, 129, 108, 99, 86, 139, 176, 11]


@pytest.fixture
def large_groups(tmp_path, monkeypatch):
    """Parquet of 40 row groups, of which the memory for them holds 5."""
    file = table_bytes({"image": [encoded(picture(n, (20, 20))) for n in range(160)], "label": list(range(160))})
    monkeypatch.setattr(tables, "KEPT_BYTES", len(file) // 8)
    monkeypatch.setattr(blocks, "_WINDOW_BYTES", 1)
    return write_files(tmp_path, {"a.parquet": file})


@pytest.mark.parametrize("workers", [0, 3])
def test_each_row_group_is_read_about_once(large_groups, monkeypatch, workers):
    loader = ImageDataModule(train=large_groups, shuffle="blocks", batch_size=4, num_workers=workers).train_dataloader()
    read, usual = [], tables.Tables._row_group
    monkeypatch.setattr(tables.Tables, "_row_group", lambda *arguments: read.append(arguments) or usual(*arguments))
    assert sorted(label for batch in loader for label in batch["label"].tolist()) == list(range(160))
    assert 40 <= len(read) <= 48


def test_setup_says_when_a_random_order_would_read_much_more(large_groups, monkeypatch):
    monkeypatch.setattr(tables, "KEPT_BYTES", 1)
    with pytest.warns(UserWarning, match="would read the training data about 4 times.*shuffle='blocks'"):
        ImageDataModule(train=large_groups).setup()
    with warnings.catch_warnings(action="error"):
        for shuffle in ("blocks", False):
            ImageDataModule(train=large_groups, shuffle=shuffle).setup()


@pytest.mark.parametrize("mode", [None, "concatenate", "merge"])
@pytest.mark.sampled(2)
def test_a_resume_is_exact_and_another_order_is_refused(large_groups, mode):
    def make(shuffle):
        options = {"shuffle": shuffle, "batch_size": 6, "val_fraction": 0.2}
        if mode is None:
            return ImageDataModule(train=large_groups, **options)
        modules = [ImageDataModule(train=each) for each in (large_groups, copy)]
        return CombinedDataModule(modules=modules, mode=mode, **options)

    copy = shutil.copytree(large_groups, "copy")
    quiet_trainer(max_steps=30, callbacks=[every_step("run")]).fit(unbroken := Probe(), make("blocks"))
    quiet_trainer(max_steps=30).fit(resumed := Probe(), make("blocks"), ckpt_path="run/7.ckpt")
    assert resumed.trained == unbroken.trained[7:]
    assert (
        len({index // 4 for batch in islice(make("blocks").train_dataloader(), 3) for index in batch["index"].tolist()})
        <= 16
    )
    with pytest.raises(ConfigError, match="shuffle was 'blocks'"), warnings.catch_warnings(action="ignore"):
        quiet_trainer(max_steps=30).fit(Probe(), make(True), ckpt_path="run/7.ckpt")


def test_files_in_a_folder_are_shuffled_as_usual(tmp_path):
    options = {"train": write_kind("class folders", tmp_path), "resize": 4}
    first, second = (
        plain(list(ImageDataModule(**options, shuffle=each).train_dataloader())) for each in ("blocks", True)
    )
    assert first == second
