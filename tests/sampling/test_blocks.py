"""Shuffling storage that is read in blocks."""

import re
import shutil
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import ConfigError, Draws
from feedline.datamodule import ordering
from feedline.datamodules import CombinedDataModule, ImageDataModule
from feedline.sampling.batchers import FixedBatcher
from feedline.sampling.blocks import BlockShuffled
from feedline.sampling.bucketing import BucketBatcher, BudgetBatcher, padding_share
from feedline.sampling.mixed import LaneShuffled
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.sampling.samplers import Shuffled, WithReplacement
from feedline.sampling.weighted import Weighted
from feedline.storage.containers import tables
from feedline.storage.fetching import blocks, read_ahead
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.pictures import encoded, picture, write_kind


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


def mixed(blocks, lanes, chooser=None):
    chooser = chooser or Shuffled(len(blocks))
    return LaneShuffled.of(chooser, np.asarray(blocks), lanes, chooser)


def epoch_of(sampler, seed=0, number=0):
    return sampler.pick(Draws(seed, number, np.arange(sampler.size)))


def most_open_at_once(blocks):
    slots = np.arange(len(blocks))
    begun, ended = (np.array([edge(slots[blocks == n]) for n in set(blocks)]) for edge in (min, max))
    return max(((begun <= slot) & (slot <= ended)).sum() for slot in begun)


@given(st.integers(0, 2**32), st.lists(st.integers(1, 40), min_size=1, max_size=80), st.sampled_from([8, 24]))
def test_mixing_keeps_the_samples_that_were_chosen_and_few_blocks_open(seed, sizes, lanes):
    draws = np.random.default_rng(seed)
    numbers = draws.permutation(np.repeat(3 * np.arange(len(sizes)), sizes))
    size = len(numbers)
    for chooser in Shuffled(size), WithReplacement(size), Weighted.of(draws.random(size) ** 3, replacement=False):
        picks = epoch_of(mixed(numbers, lanes, chooser), seed)
        assert sorted(picks) == sorted(epoch_of(chooser, seed))
        assert most_open_at_once(numbers[picks]) < 2 * lanes  # each lane may share a block with the next
        some = draws.choice(size, 5)
        assert mixed(numbers, lanes, chooser).pick(Draws(seed, 0, some)).tolist() == picks[some].tolist()


def test_the_mixed_order_differs_by_pass_and_is_fixed_for_good():
    first, second = (epoch_of(mixed(np.arange(400) // 10, 16), 3, number)[:10].tolist() for number in (0, 1))
    assert first != second and first == [124, 22, 65, 279, 354, 265, 374, 116, 211, 163]


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_batches_of_data_that_is_stored_by_class_are_as_mixed_as_under_a_global_shuffle(classes):
    labels = np.arange(64_000) * classes // 64_000
    samplers = mixed(np.arange(64_000) // 18, 256), Shuffled(64_000)
    ours, usual = (labels[epoch_of(each)].reshape(-1, 64) for each in samplers)
    for measure in (lambda batch: len(set(batch)), lambda batch: 64 - np.bincount(batch).max()):
        assert np.mean(list(map(measure, ours))) >= 0.98 * np.mean(list(map(measure, usual)))


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_ranks_mostly_keep_to_their_own_mixed_blocks(world_size):
    blocks = epoch_of(mixed(np.arange(24_003) // 100, 16)) // 100
    assert sum(len(set(blocks[rank::world_size])) for rank in range(world_size)) < 241 + 16


@pytest.mark.parametrize("budget", [None, 3000])
def test_bucketing_leaves_samples_near_their_blocks(budget):
    lengths = np.random.default_rng(0).integers(50, 400, 40_000)
    common = {"lengths": lengths, "shuffle": True}
    batcher = BudgetBatcher(budget=budget, **common) if budget else BucketBatcher(fixed=FixedBatcher(8), **common)
    order = TrainingOrder(sampler=mixed(np.arange(40_000) // 200, 8), batcher=batcher, seed=0, ranks=Ranks())
    batches = [order.samples(step)[0] for step in islice(order.steps(0), order.steps_left_in_pass(0))]
    assert sorted(np.concatenate(batches)) == list(range(40_000))
    assert max(len(batch) * lengths[batch].max() for batch in batches) <= (budget or 3200)
    assert padding_share(order, lengths) < 0.08
    first_reads = np.sort(np.unique(np.concatenate(batches) // 200, return_index=True)[1])
    waiting = 200 * np.arange(1, 201) - first_reads
    assert waiting.max() < 16 * 200


@pytest.fixture
def large_groups(tmp_path, monkeypatch):
    """Parquet of 100 row groups, of which the memory for them holds 12."""
    images = [encoded(picture(n, (20, 20))) for n in range(800)]
    pq.write_table(pa.table({"image": images, "label": np.arange(800) // 600}), tmp_path / "a.parquet", 8)
    monkeypatch.setattr(tables, "IN_MEMORY_BYTES", (tmp_path / "a.parquet").stat().st_size // 6)
    monkeypatch.setattr(blocks, "_WINDOW_BYTES", 1)
    return tmp_path


def reads_of_row_groups(monkeypatch):
    """A function that counts the row groups that any process has read from now on."""

    def noted(*arguments):
        with open("reads", "a") as notes:
            notes.write(".")
        return usual(*arguments)

    usual = tables.Tables._row_group
    monkeypatch.setattr(tables.Tables, "_row_group", noted)
    return lambda: len(Path("reads").read_text())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2, "batch_size": 1}, {"balance": "label"}, {"replacement": True}], ids=str
)
def test_a_large_set_is_read_about_once_with_no_setting(large_groups, monkeypatch, options):
    with warnings.catch_warnings(action="error"):
        loader = ImageDataModule(train=large_groups, **{"num_workers": 0, "batch_size": 8} | options).train_dataloader()
    reads = reads_of_row_groups(monkeypatch)
    monkeypatch.setattr(read_ahead, "MOST_BATCHES", 1)  # in proportion to the memory
    rare = np.concatenate([batch["label"] for batch in loader]).reshape(-1, 8).sum(1)
    assert 80 <= reads() <= 120
    assert min(rare) > 0 and np.mean(rare) == pytest.approx(4 if "balance" in options else 2, abs=0.3)


def test_reading_ahead_pushes_out_no_block_that_is_still_needed(tmp_path, monkeypatch):
    images = [encoded(picture(number, (20, 20))) for number in range(1920)]
    pq.write_table(pa.table({"image": images}), tmp_path / "a.parquet", 80, use_dictionary=False)
    group_bytes = (tmp_path / "a.parquet").stat().st_size // 24
    # The limits stand to a row group as the real ones do to one of 100 MB.
    monkeypatch.setattr(tables, "IN_MEMORY_BYTES", 12 * group_bytes)
    monkeypatch.setattr(blocks, "_WINDOW_BYTES", 3 * group_bytes)
    monkeypatch.setattr(read_ahead, "MOST_BYTES", 3 * group_bytes)
    data = ImageDataModule(train=tmp_path / "a.parquet", shuffle="blocks", batch_size=8, num_workers=0)
    batches = data.train_dataloader()
    reads = reads_of_row_groups(monkeypatch)
    assert sum(len(batch["index"]) for batch in batches) == 1920
    assert reads() <= 24


def test_a_small_set_is_shuffled_as_a_whole(large_groups, monkeypatch):
    monkeypatch.setattr(tables, "IN_MEMORY_BYTES", 2**30)
    batch = next(iter(ImageDataModule(train=large_groups, seed=1, num_workers=0).train_dataloader()))
    assert batch["index"].tolist() == Draws(1, 0, np.arange(32)).shuffled(800).tolist()


@pytest.mark.parametrize("mode", [None, "concatenate", "merge"])
@pytest.mark.parametrize("began_mixed", [True, False])
@pytest.mark.sampled(3)
def test_a_resume_keeps_the_order_that_the_run_began_in(large_groups, monkeypatch, mode, began_mixed):
    def make(**options):
        options |= {"batch_size": 6, "val_fraction": 0.2, "num_workers": 0}
        if mode is None:
            return ImageDataModule(train=large_groups / "a.parquet", **options)
        modules = [ImageDataModule(train=each) for each in (large_groups / "a.parquet", copy)]
        return CombinedDataModule(modules=modules, mode=mode, **options)

    copy = shutil.copy(large_groups / "a.parquet", "copy.parquet")
    with monkeypatch.context() as patches:
        if not began_mixed:
            patches.setattr(ordering, "MOST_TIMES_READ", 10**9)
        quiet_trainer(max_steps=12, callbacks=[every_step("run")]).fit(unbroken := Probe(), make())
    quiet_trainer(max_steps=12, callbacks=[every_step("again")]).fit(resumed := Probe(), make(), ckpt_path="run/5.ckpt")
    quiet_trainer(max_steps=12).fit(twice := Probe(), make(), ckpt_path="again/9.ckpt")
    assert (resumed.trained, twice.trained) == (unbroken.trained[5:], unbroken.trained[9:])
    quiet_trainer(max_steps=12).fit(fresh := Probe(), make())
    assert (fresh.trained == unbroken.trained) == began_mixed
    with pytest.raises(ConfigError, match="shuffle was True"):
        quiet_trainer(max_steps=12).fit(Probe(), make(shuffle=False), ckpt_path="run/5.ckpt")


def test_a_run_that_keeps_a_slow_order_is_told_so_once(large_groups, monkeypatch):
    def resumed_with_warnings(state):
        data = ImageDataModule(train=large_groups, num_workers=0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            data.load_state_dict(state)
            list(islice(data.train_dataloader(), 2))
        return sum("many times an epoch" in str(each.message) for each in caught), data.state_dict()

    def begun():
        data = ImageDataModule(train=large_groups, num_workers=0)
        next(iter(data.train_dataloader()))
        return data.state_dict()

    with monkeypatch.context() as patches:
        patches.setattr(ordering, "MOST_TIMES_READ", 10**9)
        older = begun()
        assert resumed_with_warnings(older)[0] == 0
    assert resumed_with_warnings(older)[0] == 1
    assert resumed_with_warnings(begun())[0] == 0


@pytest.mark.parametrize("options", [{}, {"balance": "label"}], ids=str)
def test_blocks_with_replacement_keep_the_samples_that_were_drawn(large_groups, options):
    data = ImageDataModule(train=large_groups, shuffle="blocks", replacement=True, **options)
    picks = epoch_of(data.training_order().sampler)
    assert len(set(picks)) < 600 and most_open_at_once(picks // 8) < 16


@pytest.mark.parametrize("is_sorted", [True, False])
def test_batches_that_are_poor_in_classes_are_named(large_groups, is_sorted):
    labels = np.arange(800) // 8 if is_sorted else np.random.default_rng(0).integers(100, size=800)
    file = large_groups / "a.parquet"
    pq.write_table(pq.read_table(file).set_column(1, "label", pa.array(labels)), file, 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        ImageDataModule(train=file, batch_size=64).setup()
    said = " ".join(str(each.message) for each in caught)
    assert bool(re.search(r"batch of 64 has about 1\d classes.* would give [45]\d\.", said)) == is_sorted


@pytest.mark.parametrize("columns", [{}, {"label": None}], ids=str)
def test_batches_from_a_handful_of_blocks_are_named_once(large_groups, columns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        (data := ImageDataModule(train=large_groups, batch_size=64, columns=columns)).setup()
        data.train_dataloader()
    (said,) = (str(each.message) for each in caught if "A training batch" in str(each.message))
    assert re.search(r"from about 1\d of the set's 100 blocks.*write_batch_size=8", said)


def test_files_in_a_folder_are_shuffled_as_usual(tmp_path):
    options = {"train": write_kind("class folders", tmp_path), "resize": 4}
    first, second = (
        plain(list(ImageDataModule(**options, shuffle=each).train_dataloader())) for each in ("blocks", True)
    )
    assert first == second
