"""How often `balance` and `weights` draw each sample."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import DataError, Draws
from feedline.datamodules import LMDBDataModule, SequenceDataModule
from feedline.sampling.bucketing import BudgetBatcher
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.sampling.weighted import Weighted
from feedline.testing import plain
from support.lmdbs import datum, random_images, write_entries
from support.selections import SEEDS, numbers


def drawn(data, passes=1):
    order = data.training_order()
    steps = order.steps(0)
    return np.concatenate([order.samples(next(steps))[0] for _ in range(passes * order.steps_left_in_pass(0))])


@given(seed=SEEDS, options=st.sampled_from([{}, {"replacement": True}, {"bucket": True}, {"max_batch_steps": 900}]))
def test_balance_draws_each_class_of_a_95_to_5_set_half_of_the_time(speech, seed, options):
    data = SequenceDataModule(**speech, **options, balance="label", seed=seed)
    picks = drawn(data, passes=40)
    assert len(picks) == 4000 and len(set(picks)) == 100
    assert data.field("train", "label")[picks].mean() == pytest.approx(0.5, abs=0.035)


@given(seed=SEEDS, weights=st.lists(st.sampled_from([0, 0, 1e-9, 0.3, 1, 7, 1e3]), min_size=1, max_size=80).filter(any))
def test_a_pass_holds_each_sample_as_often_as_its_weight_says(seed, weights):
    counts = np.bincount(drawn(numbers(len(weights), weights=weights, seed=seed)), minlength=len(weights))
    expected = np.array(weights) / sum(weights) * len(weights)
    assert counts.sum() == len(weights) and (np.abs(counts - expected) < 2).all() and not counts[expected == 0].any()


@pytest.mark.parametrize("replacement", [False, True])
def test_weighted_draws_have_the_right_frequencies_and_values_that_are_fixed_for_good(replacement):
    weights = np.array([1e300, 0, 3e300, 5e299, 1e298, 2e300, 0])
    counts = np.bincount(drawn(numbers(7, weights=weights, replacement=replacement), passes=3000), minlength=7)
    assert counts / counts.sum() == pytest.approx(weights / weights.sum(), abs=0.01)
    picks = Weighted.of(np.arange(100.0), replacement=replacement).pick(Draws(7, 2, np.arange(4)))
    assert picks.tolist() == [[42, 82, 82, 49], [46, 88, 86, 58]][replacement]


@given(seed=SEEDS, size=st.integers(1, 120), budget=st.integers(50, 600), world_size=st.integers(1, 3))
def test_weighted_passes_keep_to_the_budget(seed, size, budget, world_size):
    random = np.random.default_rng(seed)
    lengths, weights = random.integers(1, 50, size), random.random(size) ** 8
    batcher = BudgetBatcher(lengths=lengths, shuffle=True, budget=budget)
    sampler = Weighted.of(weights, replacement=False)
    for rank in range(world_size):
        order = TrainingOrder(sampler=sampler, batcher=batcher, seed=seed, ranks=Ranks(rank, world_size))
        steps = order.steps(0)
        for _ in range(3 * order.steps_left_in_pass(0)):
            batch = lengths[order.samples(step := next(steps))[0]]
            assert len(batch) * batch.max() <= budget
        assert step.end == 3 * size


def test_labels_are_read_without_decoding_and_skipped_records_are_left_out(tmp_path):
    entries = {b"%02d" % number: datum(image, number % 2) for number, image in enumerate(random_images(12))}
    path = write_entries(tmp_path / "lmdb", entries | {b"12": datum(b"\xff\xd8\xff no picture", 7), b"13": b"\x08"})
    with pytest.raises(DataError, match="record 13"):
        LMDBDataModule(train=path, balance="label").setup()
    assert LMDBDataModule(train=path, subset=[12, 3]).field("train", "label").tolist() == [7, 1]
    with pytest.warns(UserWarning, match="2 "):
        data = LMDBDataModule(train=path, on_error="skip", stratify="label", val_fraction=0.5, balance="label")
        assert sorted(data.field("val", "label")) == [0, 0, 0, 1, 1, 1] and len(drawn(data)) == 6


def test_ranks_and_resident_data_get_the_same_weighted_steps(databases):
    options = {"train": databases[20], "weights": np.arange(20), "batch_size": 6, "pad": 1, "subset": 18}
    assert plain(list(LMDBDataModule(**options, resident=True).train_dataloader())) == plain(
        list(LMDBDataModule(**options).train_dataloader())
    )
    order = LMDBDataModule(**options | {"batch_size": 3}).training_order()
    shares = [order.samples(next(replace(order, ranks=Ranks(rank, 2)).steps(6)))[0] for rank in range(2)]
    assert np.stack(shares, 1).ravel().tolist() == drawn(LMDBDataModule(**options))[6:12].tolist()


@given(seed=SEEDS, size=st.integers(1, 300))
def test_a_weighted_pick_does_not_depend_on_what_was_picked_before(seed, size):
    weights = np.random.default_rng(seed).random(size) ** 9
    whole = Weighted.of(weights.copy(), replacement=False).pick(Draws(seed, 3, np.arange(size)))
    alone = Weighted.of(weights.copy(), replacement=False)
    assert [alone.pick(Draws(seed, 3, np.array([slot])))[0] for slot in range(size)] == whole.tolist()
    draws = Draws(seed, 3, Draws(seed, 3, np.arange(size)).shuffled(size))
    assert (
        whole == np.searchsorted(weights.cumsum() * size / weights.sum(), draws.slots + draws.offsets(), "right")
    ).all()
