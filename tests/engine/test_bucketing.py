from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feedline.sampling import make_sampler
from feedline.sampling.batchers import FixedBatcher
from feedline.sampling.bucketing import BucketBatcher, BudgetBatcher, budgeted_batches
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.sampling.samplers import Sampler

lengths = st.lists(st.integers(1, 60), min_size=6, max_size=50).map(np.array)


def order(lengths, ranks=(0, 1), budget=None, batch_size=2, seed=0, shuffle=True, drop_last=False, sampler=None):
    kind, size = (
        (BudgetBatcher, {"budget": budget})
        if budget
        else (BucketBatcher, {"fixed": FixedBatcher(batch_size, drop_last)})
    )
    sampler = sampler or make_sampler(len(lengths), shuffle=shuffle, replacement=False)
    return TrainingOrder(
        sampler=sampler, batcher=kind(lengths=lengths, shuffle=shuffle, **size), seed=seed, ranks=Ranks(*ranks)
    )


def batches(order, count, position=0):
    return [order.samples(step)[0].tolist() for step in islice(order.steps(position), count)]


@given(lengths, st.none() | st.integers(1, 200), st.integers(1, 3), st.booleans(), st.integers(0, 9))
def test_every_pass_covers_all_samples_in_equal_steps_within_the_budget(lengths, budget, world_size, shuffle, seed):
    orders = [order(lengths, (rank, world_size), budget, shuffle=shuffle, seed=seed) for rank in range(world_size)]
    (count,) = {each.steps_left_in_pass(0) for each in orders}
    for number in range(3):
        shares = [batches(each, count, number * len(lengths)) for each in orders]
        served = [index for share in shares for batch in share for index in batch]
        assert set(served) == set(range(len(lengths))) and len(served) < len(lengths) + world_size
        for batch in (batch for share in shares for batch in share):
            assert len(batch) == 1 or (len(batch) * lengths[batch].max() <= budget if budget else len(batch) == 2)
    assert next(islice(orders[0].steps(0), count - 1, None)).end == len(lengths)


@given(lengths, st.none() | st.integers(1, 200), st.booleans(), st.integers(0, 40))
def test_a_stream_continues_from_the_end_of_any_step(lengths, budget, drop_last, done):
    first, second = (order(lengths, budget=budget, drop_last=drop_last, batch_size=4) for _ in range(2))
    position = next(islice(first.steps(0), done, None)).end
    assert batches(second, 15, position) == batches(first, done + 16)[done + 1 :]
    count = first.steps_left_in_pass(0)
    assert second.steps_left_in_pass(position) == count - (done + 1) % count


def test_the_budget_counts_padding():
    seconds = np.array([1, 1, 20, 1, 1, 1])
    assert sorted(map(sorted, batches(order(seconds, budget=50), 2))) == [[0, 1, 3, 4, 5], [2]]
    assert list(map(list, budgeted_batches(seconds, 50, Ranks()))) == [[0, 1], [2, 3], [4, 5]]
    assert list(map(len, batches(order(np.full(20, 10), budget=100), 2))) == [10, 10]


def test_buckets_hold_what_the_sampler_picks():
    class EvenOnly(Sampler):
        def pick(self, draws):
            return draws.slots // 2 * 2

    steps = batches(order(np.array([90, 1, 10, 1, 50, 1]), sampler=EvenOnly(6)), 3)
    assert sorted(steps) == [[0, 0], [2, 2], [4, 4]]
