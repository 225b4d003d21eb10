"""The buffer's rules, against a plain account of what should be in it."""

import gc
import itertools
import tracemalloc
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feedline import ConfigError, Ragged
from feedline.callbacks import ReplayBuffer
from feedline.testing import plain


def fresh(size_of, batch_size=3):
    """Chain n starts as rows of n."""
    for start in itertools.count(0, batch_size):
        chains = range(start, start + batch_size)
        sets = [torch.full((size_of(chain), 1), chain) for chain in chains]
        yield {"index": torch.tensor(chains), "state": Ragged.from_sets(sets), "name": [f"#{n}" for n in chains]}


def optional(least, most):
    return st.none() | st.integers(least, most)


@given(
    st.integers(1, 5),
    st.integers(0, 6),
    optional(1, 6),
    optional(5, 8),
    optional(0, 6),
    optional(0, 4),
    st.integers(0, 99),
)
def test_against_a_plain_reference(batch_size, spare, mean_size, max_size, max_phase, settle_steps, seed):
    limits = {"mean_size": mean_size, "max_size": max_size, "max_phase": max_phase, "settle_steps": settle_steps}
    pool, random = ReplayBuffer(batch_size + spare, **limits).pool, np.random.default_rng(seed)
    first_sizes, completes_on = random.integers(0, 10, 2000), random.integers(1, 9, 2000)
    stream, arrivals = fresh(first_sizes.__getitem__), itertools.count()
    alive, trained, retired, dropped = {}, Counter(), [], 0

    def fits(size):
        return 0 < size <= (max_size or 99)

    for _ in range(60):
        while len(alive) < batch_size + spare:
            if fits(first_sizes[chain := next(arrivals)]):
                alive[chain] = [chain] * first_sizes[chain]
            else:
                dropped += 1
        pool.top_up(stream, 100)
        assert sorted(int(entry.fields["index"]) for entry in pool.entries) == sorted(alive) and pool.dropped == dropped

        batch = pool.draw(batch_size, seed)
        chains = batch["index"].tolist()
        assert 1 <= len(chains) == len(set(chains)) <= batch_size and batch["name"] == [f"#{n}" for n in chains]
        assert [rows[:, 0].tolist() for rows in batch["state"]] == [alive[chain] for chain in chains]
        assert batch["phase"].tolist() == [trained[chain] for chain in chains]
        room = (mean_size or 99) * batch_size - len(batch["state"].values)
        assert room >= 0 or len(chains) == 1
        assert len(chains) == batch_size or any(len(alive[other]) > room for other in alive if other not in chains)

        trained.update(chains)
        states = [random.integers(0, 99, random.choice([0, 9, *[1, 2, 3, 4, 5] * 4])).tolist() for _ in chains]
        done = (random.random(len(chains)) < 0.03).tolist()
        # Marks come and go after the first, which alone counts.
        complete = [trained[n] >= completes_on[n] and (trained[n] - completes_on[n]) % 2 == 0 for n in chains]
        state = Ragged.from_sets([torch.tensor(rows, dtype=torch.int32).reshape(-1, 1) for rows in states])
        pool.push({"replay": {"state": state, "complete": np.array(complete), "done": done}})
        for chain, rows, is_done in zip(chains, states, done, strict=True):
            lifetime = min(
                np.inf if max_phase is None else max_phase + 1,
                np.inf if settle_steps is None else completes_on[chain] + settle_steps,
            )
            alive[chain] = rows
            if trained[chain] == lifetime or is_done or not fits(len(rows)):
                dropped += not (trained[chain] == lifetime or is_done)
                retired.append(alive.pop(chain))
    assert len(pool.entries) == len(alive)


@pytest.mark.parametrize(("completes_on", "steps"), [(4, 24), (None, 31)])
def test_the_published_limits_give_the_published_lifetimes(completes_on, steps):
    pool, stream, chains = ReplayBuffer(1, max_phase=30, settle_steps=20).pool, fresh(lambda _: 1), []
    for _ in range(70):
        pool.top_up(stream, 1)
        batch = pool.draw(1, 0)
        chains.append(int(batch["index"]))
        pool.push({"replay": {"complete": batch["phase"] + 1 == completes_on}})
    assert chains.count(0) == chains.count(1) == steps


def test_draws_are_uniform_over_entries_and_pairs():
    pool = ReplayBuffer(6).pool
    pool.top_up(fresh(lambda chain: 1 + chain), 1)
    pairs = Counter()
    for _ in range(6000):
        pairs[tuple(pool.draw(2, seed=1)["index"].tolist())] += 1
        pool.push({"replay": {}})
    assert len(pairs) == 30 and sum((count - 200) ** 2 / 200 for count in pairs.values()) < 58.3  # the 99.9% point


def test_entries_keep_no_graph_and_no_whole_batch():
    pool = ReplayBuffer(4).pool
    pool.top_up(iter([{"state": Ragged(torch.ones(8, 5), torch.tensor([2] * 4)), "dense": torch.ones(4, 7)}]), 1)
    batch = pool.draw(4, 0)
    batch["dense"].zero_()
    values = batch["state"].values * torch.tensor(2.0, requires_grad=True)
    watched = weakref.ref(values)
    pool.push({"replay": {"state": Ragged(values, batch["state"].counts)}})
    del values
    assert watched() is None
    for entry in pool.entries:
        assert entry.fields["state"].tolist() == [[2] * 5] * 2 and entry.fields["dense"].tolist() == [[1] * 7]
        assert all(
            not piece.requires_grad and piece.untyped_storage().nbytes() == piece.nbytes
            for piece in entry.fields.values()
        )


@pytest.mark.slow
def test_memory_is_flat_over_5000_steps():
    pool, stream = ReplayBuffer(32, max_phase=3).pool, fresh(lambda _: 50)

    def run(steps):
        for _ in range(steps):
            pool.top_up(stream, 1)
            state = pool.draw(4, 0)["state"]
            pool.push({"replay": {"state": Ragged(state.values + 1, state.counts)}})
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return tracemalloc.get_traced_memory()[0], sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    tracemalloc.start()
    try:
        early, late = run(200), run(5000)
    finally:
        tracemalloc.stop()
    assert late[0] - early[0] < 100_000 and late[1] - early[1] < 5_000


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float64, torch.complex128], ids=str)
def test_states_that_grow_and_shrink_keep_their_rows_in_bounded_memory(dtype):
    random, pool = np.random.default_rng(0), ReplayBuffer(20).pool

    def rows(count):
        return torch.from_numpy(random.integers(0, 2, (count, 2, 3))).to(dtype)

    states = [rows(random.integers(1, 300)) for _ in range(20)]
    pool.top_up(iter([{"index": torch.arange(20), "state": Ragged.from_sets(states)}]), 1)
    peak = sum(map(len, states))
    for step in range(300):
        batch = pool.draw(5, 0)
        chains = batch["index"].tolist()
        assert plain(list(batch["state"])) == plain([states[chain] for chain in chains])
        for chain in chains:
            states[chain] = rows(max(len(states[chain]) + random.integers(-40, 60 if step < 150 else 20), 1))
        pool.push({"replay": {"state": Ragged.from_sets([states[chain] for chain in chains])}})
        peak = max(sum(map(len, states)), peak)
        assert len(pool.store.stores["state"].rows) < 1.5 * peak


@given(st.integers(1, 9), st.integers(0, 3), st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.float64]))
def test_columns_of_a_wider_tensor_are_stored_as_they_are(columns, others, dtype):
    counts, pool = torch.tensor([1, 40, 2, 17]), ReplayBuffer(4).pool
    wide = torch.arange(60 * (columns + others)).view(60, -1).to(dtype)
    for rows in (wide[:, others:], wide[:, :columns], wide.T.contiguous().T[:, :columns]):
        pool.top_up(iter([{"state": (state := Ragged(rows, counts))}]), 1)
        assert sorted(map(plain, pool.draw(4, 0)["state"])) == sorted(map(plain, state))
        pool.push({"replay": {"done": True}})


def test_a_wider_type_and_a_longer_batch_leave_earlier_entries_as_they_were():
    batches = [{"state": torch.full((size, size), size / 2).to(kind)} for size, kind in ((2, int), (3, torch.float32))]
    (pool := ReplayBuffer(5).pool).top_up(iter(batches), 1)
    (restored := ReplayBuffer(5).pool).load_state_dict(pool.state_dict(contents=True))
    for each in (pool, restored):
        assert sorted(each.draw(5, 0)["state"].tolist()) == [[1, 1, 0]] * 2 + [[1.5] * 3] * 3


def test_rows_may_change_their_shape_only_once_the_buffer_is_empty():
    stream = ({"state": torch.ones(2, 1, side)} for side in itertools.count(1))
    pool = ReplayBuffer(2, max_phase=0).pool
    for side in (1, 2):
        pool.top_up(stream, 1)
        assert pool.draw(2, 0)["state"].shape == (2, 1, side)
        pool.push({"replay": {}})
    with pytest.raises(ConfigError, match=r"rows of torch.float32 \(1, 4\), but .* \(1, 3\)"):
        ReplayBuffer(3).pool.top_up(stream, 1)


def test_a_capacity_beyond_the_memory_is_refused_at_once():
    with pytest.raises(ConfigError, match="capacity=100,000,000 needs"):
        ReplayBuffer(10**8).pool.top_up(iter([{"state": torch.ones(2, 10_000)}]), 1)


def test_a_restart_sets_the_phase_back_and_forgets_completion():
    pool, phases = ReplayBuffer(1, max_phase=2, settle_steps=2).pool, []
    stream = fresh(lambda _: 1)
    for step in range(7):
        pool.top_up(stream, 1)
        batch = pool.draw(1, 0)
        phases.append((int(batch["index"]), int(batch["phase"])))
        pool.push({"replay": {"restart": step == 2, "complete": step == 0}})
    assert phases == [(0, 0), (0, 1), (0, 2), (0, 0), (0, 1), (0, 2), (1, 0)]


def test_restart_and_priority_stay_ordinary_fields_where_batches_have_them():
    pool = ReplayBuffer(1).pool
    pool.top_up(iter([{"state": torch.ones(1), "restart": torch.tensor([False]), "priority": torch.zeros(1)}]), 1)
    pool.draw(1, 0)
    pool.push({"replay": {"restart": torch.tensor([True]), "priority": -torch.ones(1)}})
    assert [pool.draw(1, 0)[key].item() for key in ("restart", "priority", "phase")] == [True, -1, 1]


def test_batches_padded_to_other_lengths_share_a_draw():
    pool = ReplayBuffer(2, "input").pool
    batches = [{"input": torch.ones(1, size), "input_mask": torch.ones(1, size, dtype=torch.bool)} for size in (1, 3)]
    pool.top_up(iter(batches), 1)
    batch = pool.draw(2, 0)
    assert sorted(batch["input"].tolist()) == [[1, 0, 0], [1, 1, 1]] and torch.equal(
        batch["input_mask"], batch["input"] == 1
    )


ROWS = Ragged(torch.zeros(4, 1, dtype=torch.int64), torch.tensor([2, 2]))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"loss": 0}, "must return"),
        (None, "must return"),
        ({"replay": {"hidden": ROWS}}, "fresh batches have only"),
        ({"replay": {"state": Ragged.from_sets([ROWS.values])}}, "has 1 samples, but the batch has 2"),
        ({"replay": {"state": ROWS.values}}, "is a tensor, but in the batch it is a Ragged"),
        ({"replay": {"state": ROWS.to(torch.float32)}}, "torch.float32"),
        ({"replay": {"state": Ragged(ROWS.with_batch_column(), ROWS.counts)}}, r"\(2,\), but"),
        ({"replay": {"state": Ragged(ROWS.values, torch.tensor([1, 3]))}}, "kept 'state_feat'"),
        ({"replay": {"state_feat": Ragged(ROWS.values, torch.tensor([1, 3]))}}, "new 'state_feat'"),
        ({"replay": {"state": Ragged.unchecked(ROWS.values, torch.tensor([2, 3]))}}, "do not add up to its 4 rows"),
        ({"replay": {"priority": torch.ones(2)}}, "Set prioritized=True"),
        ({"replay": {"done": torch.ones(2, 1) > 0}}, "'done'.*shape"),
        ({"replay": {"done": torch.full((2,), 0.01)}}, "must be bool"),
    ],
)
def test_a_wrong_outcome_is_an_error_that_changes_nothing(outputs, message):
    pool = ReplayBuffer(2).pool
    pool.top_up(iter([{"state": ROWS, "state_feat": ROWS}]), 1)
    pool.draw(2, 0)
    with pytest.raises(ConfigError, match=message):
        pool.push(outputs)
    assert [entry.phase for entry in pool.entries] == [0, 0]
