"""Shares, epochs and copies, on samplers alone."""

from collections import Counter
from itertools import islice, pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.draws import Draws
from feedline.sampling.batchers import FixedBatcher
from feedline.sampling.bucketing import BucketBatcher, BudgetBatcher
from feedline.sampling.interleaved import Interleaved
from feedline.sampling.mixed import LaneShuffled
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.sampling.rounds import Rounds
from feedline.sampling.samplers import Shuffled
from feedline.sampling.stream import Cursor
from feedline.sampling.weighted import Weighted

corpora = st.lists(st.tuples(st.integers(1, 80), st.floats(0.05, 1)), min_size=1, max_size=5)
seeds = st.integers(0, 99)
few = settings(max_examples=30)


def mixture(corpora):
    sizes, shares = map(np.array, zip(*corpora, strict=True))
    shares = shares / shares.sum()
    return Interleaved.of([Shuffled(int(size)) for size in sizes], shares), np.repeat(range(len(sizes)), sizes), shares


def ordered(sampler, batcher, seed=0, ranks=(0, 1)):
    return TrainingOrder(sampler=sampler, batcher=batcher, seed=seed, ranks=Ranks(*ranks))


def batches(order, count, position=0):
    return [order.samples(step)[0] for step in islice(order.steps(position), count)]


def stream(sampler, length, seed=0):
    epochs = range(-(-length // sampler.size))
    return np.concatenate([sampler.pick(Draws(seed, n, np.arange(sampler.size))) for n in epochs])[:length]


def test_every_thousand_samples_have_each_share_within_a_hundredth():
    generator = np.random.default_rng(0)
    for count in (2, 3, 10, 100):
        sampler, owners, shares = mixture([(300, share) for share in generator.random(count) ** 3 + 1e-3])
        counted = (owners[stream(sampler, 20_000)][:, None] == np.arange(count)).cumsum(0)
        assert np.abs((counted[1000:] - counted[:-1000]) / 1000 - shares).max() <= 0.005


def test_each_rank_gets_the_shares_too():
    sampler, owners, _ = mixture([(1000, 1), (1000, 1)])
    for rank in range(2):
        served = np.concatenate(batches(ordered(sampler, FixedBatcher(10), ranks=(rank, 2)), 100))
        assert 0.45 < owners[served].mean() < 0.55


@few
@given(corpora, st.integers(1, 24), seeds)
def test_nothing_repeats_before_its_corpus_is_through_or_twice_in_a_step(corpora, batch_size, seed):
    sampler, owners, _ = mixture(corpora)
    served = batches(ordered(sampler, FixedBatcher(batch_size), seed), 60)
    for number, (size, _) in enumerate(corpora):
        own = np.concatenate([batch[owners[batch] == number] for batch in served])
        assert all(len(set(epoch)) == len(epoch) for epoch in np.split(own, range(size, len(own), size)))
        for batch in served:
            of_corpus = batch[owners[batch] == number]
            assert len(set(of_corpus)) == min(len(of_corpus), size)


@few
@given(st.integers(2, 40), st.integers(1, 40), seeds)
def test_rounds_keep_repeats_apart_and_open_anywhere(size, gap, seed):
    picks = Rounds(Shuffled(size), gap).pick(seed, np.arange(30 * size))
    for sample in range(size):
        assert np.diff(np.flatnonzero(picks == sample)).min() >= min(gap, size)
    late = np.arange(17 * size + 1, 19 * size)
    assert np.array_equal(Rounds(Shuffled(size), gap).pick(seed, late), picks[late])


def test_the_rounds_of_few_samples_bring_every_pair_together():
    steps = Rounds(Shuffled(16), 8).pick(0, np.arange(8 * 1000)).reshape(-1, 8)
    is_in_step = (steps[..., None] == np.arange(16)).any(1).astype(int)
    meetings = (is_in_step.T @ is_in_step)[np.triu_indices(16, 1)]
    assert meetings.min() > 0.7 * meetings.mean()


def test_the_order_of_a_mixture_is_pinned():
    sampler, _, _ = mixture([(20, 2), (4, 1)])
    picks = np.concatenate(batches(ordered(sampler, FixedBatcher(4), 7), 3, 24))
    assert picks.tolist() == [1, 20, 17, 9, 22, 11, 21, 8, 6, 18, 23, 7]


def test_a_far_position_needs_no_table_and_keeps_the_shares():
    sampler = Interleaved.of([Shuffled(10**9)] * 3, [0.5, 0.3, 0.2])
    picks = np.concatenate(batches(ordered(sampler, FixedBatcher(100)), 10, position=7 * 10**12))
    assert np.abs(np.bincount(picks // 10**9) - [500, 300, 200]).max() <= 3


def test_a_weighted_corpus_spaces_its_copies_too():
    weighted = Weighted.of(np.where(np.arange(200) < 5, 15.0, 1), replacement=False)
    served = batches(ordered(Interleaved.of([weighted, Shuffled(200)], [1, 1]), FixedBatcher(16)), 200)
    assert all(len(set(batch)) == 16 for batch in served)
    assert 0.9 < np.isin(np.concatenate(served), range(5)).mean() / (0.5 * 75 / 270) < 1.1


def bucketed(sampler, lengths, budget, seed=0, ranks=(0, 1), batch_size=3):
    common = {"lengths": lengths, "shuffle": True, "copies": sampler.most_copies}
    if budget:
        return ordered(sampler, BudgetBatcher(budget=budget, **common), seed, ranks)
    return ordered(sampler, BucketBatcher(fixed=FixedBatcher(batch_size), **common), seed, ranks)


@few
@given(corpora, st.none() | st.integers(1, 400), st.integers(1, 3), st.booleans(), st.booleans(), seeds)
def test_buckets_keep_to_the_budget_and_copies_apart(corpora, budget, world_size, by_weight, by_blocks, seed):
    sampler, owners, shares = mixture(corpora)
    size = len(owners)
    lengths = np.random.default_rng(seed).integers(1, 60, size)
    if by_weight:
        sampler = Weighted.of((shares / np.bincount(owners))[owners], replacement=False)
    if by_blocks:
        sampler = LaneShuffled.of(sampler, np.arange(size) // 4, 8, sampler)
    orders = [bucketed(sampler, lengths, budget, seed, (rank, world_size)) for rank in range(world_size)]
    (count,) = {order.steps_left_in_pass(0) for order in orders}
    seen = np.zeros(size, int)
    for epoch in range(4):
        assert next(islice(orders[0].steps(epoch * size), count - 1, None)).end == (epoch + 1) * size
        for batch in (batch for order in orders for batch in batches(order, count, epoch * size)):
            assert not budget or len(batch) == 1 or len(batch) * lengths[batch].max() <= budget
            assert len(set(batch)) == len(batch) or sampler.most_copies >= count
        if world_size == 1 and not by_weight:
            seen += np.bincount(np.concatenate(batches(orders[0], count, epoch * size)), minlength=size)
            assert all(np.ptp(seen[owners == number]) <= 1 for number in range(len(corpora)))
            assert np.abs(np.bincount(owners, seen) / (epoch + 1) - shares * size).max() <= len(corpora)


def test_the_copies_of_a_bucketed_sample_are_spread_over_the_epoch():
    sampler, owners, _ = mixture([(1800, 1), (200, 1)])
    served = batches(bucketed(sampler, np.random.default_rng(0).integers(50, 500, 2000), None, batch_size=10), 200)
    for sample in np.flatnonzero(owners == 1):
        steps = [number for number, batch in enumerate(served) if sample in batch]
        assert len(steps) == 5
    gaps = [b - a for sample in range(1800, 2000) for a, b in pairwise(n for n in range(200) if sample in served[n])]
    assert np.quantile(gaps, 0.1) > 10  # 40 if they were even, and 4 at random


@few
@given(corpora, st.none() | st.integers(60, 400), st.integers(1, 9), seeds)
def test_the_rest_of_an_epoch_is_laid_out_anew_for_other_ranks(corpora, budget, done, seed):
    sampler, owners, _ = mixture([(size + 30, share) for size, share in corpora])
    size = len(owners)
    lengths = np.random.default_rng(seed).integers(1, 60, size)
    first = bucketed(sampler, lengths, budget, seed)
    whole = np.concatenate(batches(first, first.steps_left_in_pass(0)))
    position = next(islice(first.steps(0), min(done, first.steps_left_in_pass(0) - 1) - 1, None)).end
    cursor = Cursor(position=position, stream=first.describe())
    rest = []
    for rank in range(2):
        order = cursor.continued(bucketed(sampler, lengths, budget, seed, (rank, 2)))
        rest += batches(order, order.steps_left_in_pass(position), position)
    served, left = Counter(np.concatenate(rest)), Counter(whole[position:])
    assert not left - served and (served - left).total() <= 1  # a rank that the last step leaves empty repeats one
    assert not budget or all(len(batch) * lengths[batch].max() <= budget for batch in rest)


def padding_of(served, lengths):
    return 1 - sum(lengths[batch].sum() for batch in served) / sum(
        len(batch) * lengths[batch].max() for batch in served
    )


def test_one_heavy_sample_leaves_the_other_buckets_as_they_are():
    lengths = np.random.default_rng(0).integers(100, 1000, 4000)
    weights = np.where(np.arange(4000) == np.argsort(lengths)[1000], 200.0, 1)
    served = batches(bucketed(Weighted.of(weights, replacement=False), lengths, None, batch_size=16), 250)
    assert all(len(set(batch)) == 16 for batch in served)
    assert padding_of(served, lengths) < 0.1


def test_under_buckets_one_corpus_with_weights_leaves_the_others_epochs_whole():
    weights = np.where(np.arange(300) < 30, 9.0, 1)
    sampler = Interleaved.of([Shuffled(300), Weighted.of(weights.copy(), replacement=False)], [1, 1])
    lengths = np.random.default_rng(0).integers(10, 100, 600)
    for epoch in range(3):
        order = bucketed(sampler, lengths, 400)
        served = batches(order, order.steps_left_in_pass(0), epoch * 600)
        assert all(len(set(batch)) == len(batch) and len(batch) * lengths[batch].max() <= 400 for batch in served)
        counts = np.bincount(np.concatenate(served), minlength=600)
        assert (counts[:300] == 1).all() and np.abs(counts[300:] - weights * 300 / 540).max() <= 1


def test_under_buckets_a_short_stretch_has_the_shares_of_corpora_with_other_lengths():
    sampler, owners, _ = mixture([(5000, 1), (5000, 1)])
    lengths = np.random.default_rng(0).integers(100, 200, 10_000) * (1 + 2 * owners)
    counted = owners[np.concatenate(batches(bucketed(sampler, lengths, None, batch_size=16), 625))].cumsum()
    assert np.abs((counted[1000:] - counted[:-1000]) / 1000 - 0.5).max() < 0.08
