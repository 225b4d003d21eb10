"""Prioritised draws and the reservoir, against their formulas."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from feedline import ConfigError, Ragged
from feedline.callbacks import ReplayBuffer

PRIORITIES = torch.tensor([0.5, 1, 0, 2, 8, 3, 0.25])


def numbered(batch_size=7):
    for start in itertools.count(0, batch_size):
        yield {"index": torch.arange(start, start + batch_size), "state": torch.zeros(batch_size)}


def pool_with(priorities, **options):
    pool = ReplayBuffer(len(priorities), prioritized=True, **options).pool
    pool.top_up(numbered(), 1)
    pool.push({"replay": {"priority": priorities[pool.draw(500, 0)["index"]]}})
    return pool


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.6, 0.4), (0, 1), (2, 0)])
def test_frequencies_and_weights_follow_the_priorities(alpha, beta):
    pool, counts = pool_with(PRIORITIES, alpha=alpha), np.zeros(7)
    chances = PRIORITIES.double().numpy() ** alpha
    chances /= chances.sum()
    for _ in range(1000):
        batch = pool.draw(20, 3, beta)
        drawn = batch["index"].numpy()
        counts += np.bincount(drawn, minlength=7)
        weights = (7 * chances[drawn]) ** -beta
        assert batch["weight"].dtype == torch.float32 and np.allclose(batch["weight"], weights / weights.max())
        pool.push({"replay": {"priority": PRIORITIES[drawn]}})
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], 20_000 * chances[chances > 0]).pvalue > 0.001


def test_priorities_that_are_all_zero_draw_uniformly():
    batch = pool_with(torch.zeros(7)).draw(700, 0)
    assert stats.chisquare(batch["index"].bincount()).pvalue > 0.001 and batch["weight"].eq(1).all()


@given(st.integers(1, 9), st.integers(1, 6), st.integers(0, 99))
def test_each_entry_keeps_its_own_priority_and_state_while_others_come_and_go(capacity, batch_size, seed):
    pool, random = ReplayBuffer(capacity, prioritized=True, max_phase=3).pool, np.random.default_rng(seed)
    stream = (batch | {"state": Ragged(torch.zeros(3), [1] * 3)} for batch in numbered(3))
    alive, arrivals, largest = {}, itertools.count(), 1
    for _ in range(25):
        pool.top_up(stream, 1)
        while len(alive) < capacity:
            alive[next(arrivals)] = (largest, 0, [0])
        batch = pool.draw(batch_size, seed)
        chains = batch["index"].tolist()
        priorities, phases, states = zip(*(alive[chain] for chain in chains), strict=True)
        assert np.allclose(batch["weight"], min(priorities) / np.array(priorities))
        assert batch["phase"].tolist() == list(phases) and [rows.tolist() for rows in batch["state"]] == list(states)

        priorities, done = random.integers(1, 40, batch_size) / 4, random.random(batch_size) < 0.2
        sets = [torch.full((int(4 * priority),), priority) for priority in priorities]
        pool.push({"replay": {"priority": priorities, "done": done, "state": Ragged.from_sets(sets)}})
        largest = max(largest, *priorities)
        for chain, row in {chain: row for row, chain in enumerate(chains)}.items():  # the last copy counts
            alive[chain] = priorities[row], phases[row] + 1, sets[row].tolist()
            if done[row] or phases[row] == 3:
                del alive[chain]


@pytest.mark.parametrize(
    ("priority", "message"),
    [
        (torch.tensor([1, -0.5, 1]), "is -0.5 for sample 1"),
        (torch.tensor([1, 1, torch.nan]), "is nan for sample 2"),
        ([np.inf, 1, 1], "is inf for sample 0"),
        (torch.ones(2), r"shape \(2,\), but the batch has 3"),
        (torch.ones(3, 1), r"shape \(3, 1\)"),
        (torch.tensor(1.0), "reduction='none'"),
        (None, "must return replay"),
    ],
)
def test_a_wrong_priority_is_named_and_changes_nothing(priority, message):
    pool = pool_with(PRIORITIES)
    before = pool.draw(3, 0)
    with pytest.raises(ConfigError, match=message):
        pool.push({"replay": {"priority": priority, "state": torch.ones(3)}})
    assert all(torch.equal(before[key], value) for key, value in pool.draw(3, 0).items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0.5}, "Set prioritized=True"),
        ({"prioritized": True, "alpha": -1}, "alpha must be a number from 0"),
        ({"prioritized": True, "beta": np.nan}, "beta must be"),
    ],
)
def test_bad_exponents(options, message):
    with pytest.raises(ConfigError, match=message):
        ReplayBuffer(**options)


def test_a_reservoir_holds_each_sample_so_far_equally_often():
    counts = np.zeros(42)
    for seed in range(400):
        pool, stream = ReplayBuffer(10, reservoir=True).pool, numbered()
        pool.top_up(stream, 1)
        for _ in range(4):
            pool.draw(1, seed)
            pool.push({"replay": {}})
            pool.offer(next(stream), seed)
        held = pool.draw(10, 0)["index"]
        assert len(held.unique()) == 10 == len(pool.store)
        counts[held] += 1
    assert stats.chisquare(counts).pvalue > 0.001
