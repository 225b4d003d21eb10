import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.utilities import move_data_to_device

from feedline import Ragged
from feedline.storage.columns import Column


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=6), st.sampled_from([torch.int32, torch.float32, torch.float16])
)
def test_every_view_agrees_with_the_sets(counts, dtype):
    sets = [
        (torch.arange(count * 4).reshape(count, 4) + 20 * number).to(dtype)[:, 1:]
        for number, count in enumerate(counts)
    ]
    ragged = pickle.loads(pickle.dumps(Ragged.from_sets(sets)))
    assert len(ragged) == len(sets) and all(map(torch.equal, ragged, sets))
    assert ragged.batch.tolist() == [number for number, count in enumerate(counts) for _ in range(count)]
    assert ragged.offsets.tolist() == [sum(counts[:stop]) for stop in range(len(counts) + 1)]
    assert torch.equal(ragged.padded(-1), torch.nn.utils.rnn.pad_sequence(sets, True, -1))
    numbered = ragged.with_batch_column()
    assert numbered.dtype == dtype
    assert numbered.tolist() == [[number, *row] for number, rows in enumerate(sets) for row in rows.tolist()]


def test_a_batch_column_is_never_rounded():
    with pytest.raises(ValueError, match="cannot number 300"):
        Ragged(torch.ones(300, 1, dtype=torch.bfloat16), torch.ones(300, dtype=torch.int64)).with_batch_column()


def test_gradients_pass_through():
    values = torch.ones(3, 2, requires_grad=True)
    ragged = Ragged(values, torch.tensor([1, 0, 2]))
    (ragged.with_batch_column().sum() + ragged.padded().sum()).backward()
    assert values.grad.tolist() == [[2, 2]] * 3


def test_lightning_casts_and_moves_it():
    batch = DoublePrecision().convert_input({"sets": Ragged(torch.ones(3, 2), torch.tensor([1, 2]))})
    moved = move_data_to_device(batch, torch.device("meta"))["sets"]
    assert (moved.values.dtype, moved.counts.dtype) == (torch.float64, torch.int64)
    assert moved.values.is_meta and moved.counts.is_meta


@pytest.mark.parametrize("counts", [[1, 1], [4, -1]])
def test_counts_must_fit(counts):
    with pytest.raises(ValueError, match="do not add up"):
        Ragged(torch.ones(3), torch.tensor(counts))


@pytest.mark.parametrize("shape", [(), (3,), (2, 5), (0,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float64])
def test_a_column_gives_its_samples_rows_and_no_others(shape, dtype):
    draws = np.random.default_rng(0)
    counts, samples = draws.integers(0, 90, 30), draws.integers(0, 30, 50)
    column = Column.of_counts(draws.integers(0, 99, (counts.sum(), *shape)).astype(dtype), counts)
    taken = column.take(samples)
    assert np.array_equal(taken.values, np.concatenate([column.of(sample) for sample in samples]))
    assert taken.batch.tolist() == np.arange(50).repeat(counts[samples]).tolist()
    for outside in (-1, 30):
        with pytest.raises(IndexError):
            column.take(np.array([outside]))
