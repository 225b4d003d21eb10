from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import ConfigError, Draws
from feedline.draws import pick_subset
from feedline.sampling import make_sampler
from feedline.sampling.batchers import FixedBatcher, evaluation_batches
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks

seeds = st.integers(-(2**63), 2**64)


def order(size, batch_size, ranks=(0, 1), seed=0, replacement=False, drop_last=False):
    sampler = make_sampler(size, shuffle=True, replacement=replacement)
    return TrainingOrder(sampler=sampler, batcher=FixedBatcher(batch_size, drop_last), seed=seed, ranks=Ranks(*ranks))


def samples(order, count, position=0):
    """Each step's (index, first draw) pairs."""
    steps = [order.samples(step) for step in islice(order.steps(position), count)]
    return [list(zip(indices.tolist(), draws.uniform(1)[:, 0].tolist(), strict=True)) for indices, draws in steps]


@given(st.integers(1, 3000), seeds, st.integers(0, 10**6))
def test_a_shuffle_is_a_permutation(size, seed, pass_number):
    assert sorted(Draws(seed, pass_number, np.arange(size)).shuffled(size)) == list(range(size))


def test_a_shuffle_of_trillions_stores_nothing():
    picks = Draws(1, 0, np.arange(10_000)).shuffled(10**13)
    assert len(set(picks)) == 10_000
    assert np.histogram(picks, 10, (0, 10**13))[0].min() > 900


def test_every_order_of_four_is_equally_likely():
    counts = Counter(tuple(Draws(0, number, np.arange(4)).shuffled(4)) for number in range(24_000))
    assert len(counts) == 24
    assert sum((count - 1000) ** 2 / 1000 for count in counts.values()) < 50  # chi-square's 99.9% point


def test_neighbours_in_a_shuffle_are_unrelated():
    picks = Draws(0, 0, np.arange(50_000)).shuffled(50_000)
    assert abs(np.corrcoef(picks[:-1], picks[1:])[0, 1]) < 0.02
    assert abs(np.corrcoef(picks, np.arange(50_000))[0, 1]) < 0.02


def test_seed_and_pass_are_separate_inputs():
    slots = np.arange(100)
    assert len({tuple(Draws(seed, number, slots).shuffled(100)) for seed in range(5) for number in range(5)}) == 25


def test_uniform_draws_are_uniform_and_independent():
    values = Draws(3, 1, np.arange(100_000)).uniform(3)
    assert values.min() >= 0 and values.max() < 1
    assert abs(np.histogram(values, 10)[0] - 30_000).max() < 700
    assert abs(np.corrcoef(values.T) - np.eye(3)).max() < 0.015


def test_the_streams_that_stored_checkpoints_count_in_never_change():
    draws = Draws(7, 2, np.arange(6))
    assert draws.shuffled(1000).tolist() == [123, 577, 396, 442, 295, 278]
    assert draws.with_replacement(1000).tolist() == [221, 78, 874, 434, 289, 741]
    assert draws.uniform(2)[5].tolist() == [0.3321348979310238, 0.0033945505625398997]
    assert draws.seeds()[5] == 2470630147335355277
    assert draws.child("crop").seeds()[5] == 5434258425381832854
    assert pick_subset(1000, 4, 7).tolist() == [76, 323, 612, 905]


@given(st.integers(1, 60), st.integers(1, 7), st.integers(1, 5), seeds)
def test_ranks_share_out_the_steps_of_one_process(size, batch_size, world_size, seed):
    whole = order(size, batch_size * world_size, seed=seed)
    length = whole.steps_left_in_pass(0)
    expected = samples(whole, 2 * length)
    shares = [samples(order(size, batch_size, (rank, world_size), seed=seed), 2 * length) for rank in range(world_size)]
    assert sorted(index for step in expected[length:] for index, _ in step) == list(range(size))
    for number, step in enumerate(expected):
        first_of_pass = expected[number - number % length][:1]
        assert [share[number] for share in shares] == [
            step[rank::world_size] or first_of_pass for rank in range(world_size)
        ]


@given(st.integers(8, 60), st.integers(1, 8), st.booleans(), st.booleans(), st.integers(0, 40))
def test_a_stream_continues_from_the_end_of_any_step(size, batch_size, drop_last, replacement, done):
    stream = order(size, batch_size, drop_last=drop_last, replacement=replacement)
    position = next(islice(stream.steps(0), done, None)).end
    assert samples(stream, 20, position) == samples(stream, done + 21)[done + 1 :]


def test_drop_last_drops_other_samples_each_pass():
    steps = samples(order(11, 4, drop_last=True), 40)
    assert {len(step) for step in steps} == {4}
    assert {index for step in steps for index, _ in step} == set(range(11))
    with pytest.raises(ConfigError, match="drop_last=True leaves no batch"):
        order(3, 4, drop_last=True).steps_left_in_pass(0)


def test_replacement_misses_the_expected_share():
    (step,) = samples(order(10_000, 10_000, replacement=True), 1)
    assert len({index for index, _ in step}) / 10_000 == pytest.approx(1 - 1 / np.e, abs=0.015)


@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 6))
def test_evaluation_visits_each_sample_once(size, batch_size, world_size):
    batches = [
        batch for rank in range(world_size) for batch in evaluation_batches(size, batch_size, Ranks(rank, world_size))
    ]
    assert sorted(index for batch in batches for index in batch) == list(range(size))
    assert all(0 < len(batch) <= batch_size for batch in batches)


def test_children_are_independent_of_their_parent_and_of_each_other():
    draws = Draws(3, 1, np.arange(50_000))
    family = [draws, draws.child("crop"), draws.child("noise"), draws.child("crop").child("noise")]
    family += [draws.child("noise").child("crop"), Draws(4, 1, draws.slots).child("crop"), draws.child("")]
    values = np.hstack([each.uniform(2) for each in family])
    assert abs(np.corrcoef(values.T) - np.eye(14)).max() < 0.02


@given(seeds, st.integers(0, 99), st.text(max_size=9), st.lists(st.integers(0, 99), min_size=1, max_size=9))
def test_a_childs_values_depend_on_the_sample_and_not_on_its_batch(seed, pass_number, name, slots):
    whole = Draws(seed, pass_number, np.arange(100)).child(name).uniform(2)
    assert Draws(seed, pass_number, np.array(slots)).child(name).uniform(2).tolist() == whole[slots].tolist()
