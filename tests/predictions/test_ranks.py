"""Rows come in the source's order, however the ranks share the samples."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from feedline import ConfigError, DataError
from feedline.datamodules import SequenceDataModule
from feedline.predictions import ordering
from feedline.predictions.ordering import Merger
from support.predictions import column, predict
from support.ranks import on_ranks

LENGTHS = [100 if number % 3 else 900 - number for number in range(17)]


def merged(merger, steps):
    for batches in steps:
        yield from merger.add([[((0, n), {"index": n, "load": bytes(1000)}) for n in batch] for batch in batches])
    yield from merger.rest()


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=40))
def test_any_dealing_is_merged_in_order(dealt):
    shares = [[[]] for _ in range(3)]
    for number, (rank, ends_batch) in enumerate(dealt):
        shares[rank][-1].append(number)
        if ends_batch:
            shares[rank].append([])
    steps = [[own[step] if step < len(own) else [] for own in shares] for step in range(max(map(len, shares)))]
    assert column(merged(Merger(3, Path()), steps), "index") == list(range(len(dealt)))


def test_ranks_that_share_their_samples_give_each_once():
    assert column(merged(Merger(2, Path()), [[[0, 1], [0, 1]], [[2], [2]]]), "index") == [0, 1, 2]


def test_a_rank_that_is_far_ahead_waits_on_disk(monkeypatch):
    monkeypatch.setattr(ordering, "_MOST_BYTES_IN_MEMORY", 10_000)
    ahead, behind = range(0, 4000, 2), range(1, 4000, 2)
    steps = ([ahead[20 * step :][:20], behind[step:][:1]] for step in range(2000))
    tracemalloc.start()
    for number, row in enumerate(merged(Merger(2, Path()), steps)):
        assert row["index"] == number
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert number == 3999 and peak < 300_000  # the waiting rows hold 1.9 MB


def lengths_of(batch):
    return batch["input_length"]


def predict_on_own_disk(folder):
    """Each rank has a working folder of its own."""
    own = Path(f"node{os.environ['LOCAL_RANK']}")
    own.mkdir()
    os.chdir(own)
    ranks = {"devices": 3, "strategy": "ddp"}
    sets = {"all": folder / "clips", "few": folder / "clips/0[0-3].wav"}
    found = []
    for number, options in enumerate([{"batch_size": 1}, {"batch_size": 4}, {"max_batch_steps": 1000}]):
        data = SequenceDataModule(predict=sets, num_workers=0, pack=False, **options)
        found.append(predict(lengths_of, data, f"{number}.parquet", **ranks))
    with pytest.raises(DataError, match="already exists"):
        predict(lengths_of, data, "0.parquet", **ranks)
    with pytest.raises(ConfigError, match="DatasetDataModule"):
        predict(lengths_of, DataLoader(range(6)), "plain.csv", **ranks)
    return found, sorted(os.listdir())


@pytest.mark.slow
def test_three_ranks_without_a_shared_disk(tmp_path):
    (tmp_path / "clips").mkdir()
    for number, length in enumerate(LENGTHS):
        soundfile.write(tmp_path / f"clips/{number:02}.wav", np.zeros(length), 8000)
    (found, files), *others = on_ranks(3, predict_on_own_disk, tmp_path)
    expected = [
        {"index": number, "set": name, "name": f"{number:02}", "prediction": LENGTHS[number]}
        for name, count in (("all", 17), ("few", 4))
        for number in range(count)
    ]
    assert found == [expected] * 3
    assert files == ["0.parquet", "1.parquet", "2.parquet"] and [own for _, own in others] == [[], []]
