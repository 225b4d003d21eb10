"""Evening out the ranks' evaluation batches, so that all take the same number of steps."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.sampling.batchers import Share, evaluation_batches
from feedline.sampling.bucketing import budgeted_batches
from feedline.sampling.ranks import Ranks


@given(st.lists(st.integers(1, 9), min_size=6, max_size=40), st.integers(1, 30), st.integers(1, 6), st.booleans())
def test_shares_have_equal_steps_and_repeat_only_where_they_must(lengths, limit, world_size, budgeted):
    order = partial(budgeted_batches, np.array(lengths)) if budgeted else partial(evaluation_batches, len(lengths))
    orders = [order(limit, Ranks(rank, world_size)) for rank in range(world_size)]
    shares = [Share.evened_out(orders, rank) for rank in range(world_size)]
    assert Counter(index for share in shares for batch in share.batches for index in batch) == Counter(
        range(len(lengths))
    )
    for given_batches, share in zip(orders, shares, strict=True):
        assert len(share.with_repeats()) == max(map(len, orders))
        assert all(batch and any(set(batch) <= set(whole) for whole in given_batches) for batch in share.batches)
        assert len(share.batches) == share.steps or set(map(len, share.batches)) == {1}
    if world_size == 1:
        assert list(shares[0].with_repeats()) == list(orders[0])


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_vast_set_is_evened_out_without_listing_its_batches(batch_size):
    orders = [evaluation_batches(8 * 10**12 + 1, batch_size, Ranks(rank, 2)) for rank in range(2)]
    assert Share.evened_out(orders, 1).with_repeats()[-1][-1] == 8 * 10**12 - 1
