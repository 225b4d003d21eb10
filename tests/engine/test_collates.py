import pickle
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from feedline import DataError, Ragged, merge_batches, pad_collate, ragged_collate

Pair = namedtuple("Pair", "first second")

# A structure is a function from (sample number, length) to a sample.
LEAVES = [
    lambda n, size: torch.arange(size * 2.0).reshape(size, 2) + n,
    lambda n, size: torch.arange(size * 2, dtype=torch.int16).reshape(2, size).T + n,
    lambda n, size: np.arange(size, dtype=np.uint8) + n,
    lambda n, size: torch.ones(size, dtype=torch.bool),
    lambda n, size: torch.tensor(n, dtype=torch.bfloat16),
    lambda n, size: np.float32(n),
    lambda n, size: n,
    lambda n, size: n / 2,
    lambda n, size: n > 1,
    lambda n, size: f"name {n}",
    lambda n, size: [],
]


def nest(kind, parts):
    return lambda n, size: kind([part(n, size) for part in parts])


def structures(*kinds):
    return st.recursive(
        st.sampled_from(LEAVES),
        lambda parts: st.builds(nest, st.sampled_from(kinds), st.tuples(parts, parts)),
        max_leaves=6,
    )


def as_dict(values):
    return dict(zip("ab", values, strict=True))


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, Ragged):
        return plain(value.values), plain(value.counts)
    if isinstance(value, dict):
        return type(value), {key: plain(item) for key, item in value.items()}
    return (type(value), list(map(plain, value))) if isinstance(value, list | tuple) else value


@given(
    structures(list, tuple, Pair._make, as_dict, lambda v: OrderedDict(as_dict(v))),
    st.integers(1, 4),
    st.integers(0, 3),
)
def test_equal_lengths_collate_as_by_default(structure, count, size):
    samples = [structure(number, size) for number in range(count)]
    assert plain(pad_collate(samples)) == plain(default_collate(samples))


# A list in a dict means one item a sample, so sequences by position appear only outside dicts.
@given(
    structures(list, tuple, Pair._make) | structures(Pair._make, as_dict),
    st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=3), min_size=1, max_size=3),
    st.booleans(),
)
def test_merging_collated_parts_equals_collating_the_whole(structure, sizes, ragged):
    collate = ragged_collate if ragged else partial(pad_collate, pad_value=7)
    parts = [[structure(number, size) for number, size in enumerate(part)] for part in sizes]
    whole = collate([sample for part in parts for sample in part])
    assert plain(merge_batches([collate(part) for part in parts], 7)) == plain(whole)


@given(st.sampled_from(LEAVES[:3]), st.lists(st.integers(0, 5), min_size=1, max_size=5))
def test_padding_equals_pad_sequence(leaf, sizes):
    samples = [leaf(number, size) for number, size in enumerate(sizes)]
    batch, lengths = pad_collate([{"x": sample, "name": "a"} for sample in samples], 9, lengths=True)
    assert plain(batch["x"]) == plain(pad_sequence(list(map(torch.as_tensor, samples)), True, 9))
    assert lengths["x"].tolist() == sizes and lengths["name"] is None


@dataclass(frozen=True)
class Clip:
    samples: object
    rate: int


@pytest.mark.filterwarnings("error")
def test_dataclasses_memory_maps_gradients_and_mixed_types(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3, dtype=">f4"))
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    batch = pad_collate([Clip(np.load(tmp_path / "a.npy", mmap_mode="r")[::-1], 8), Clip(weight * 5, 16)])
    assert batch.samples.tolist() == [[2, 1, 0], [5, 0, 0]] and batch.rate.tolist() == [8, 16]
    batch.samples.sum().backward()
    assert weight.grad == 5


def collate_and_tell(samples):
    batch = pad_collate(samples, -1)
    return batch, batch.is_shared()


def test_a_worker_builds_in_shared_memory():
    ((batch, shared),) = DataLoader([torch.ones(1), torch.ones(2)], 2, collate_fn=collate_and_tell, num_workers=1)
    assert shared and batch.tolist() == [[1, -1], [1, 1]] and pickle.loads(pickle.dumps(pad_collate)) is pad_collate


def test_frame_ids_pad_with_minus_one():
    merged = merge_batches([{"frame_id": torch.tensor([[0]])}, {"frame_id": torch.tensor([[0, 1]])}], 5)
    assert merged["frame_id"].tolist() == [[0, -1], [0, 1]]


@pytest.mark.parametrize(
    ("join", "items", "message"),
    [
        (pad_collate, [{"mel": torch.ones(2, 80)}, {"mel": torch.ones(3, 81)}], r"'mel'.*\(2, 80\) and \(3, 81\)"),
        (pad_collate, [torch.ones(()), torch.ones(2)], r"\(\) in one sample and \(2,\)"),
        (pad_collate, [{"ids": [1]}, {"ids": [1, 2]}], "'ids'.*Make it a tensor"),
        (pad_collate, [{"a": 1}, {"a": 1, "b": 2}], "keys"),
        (merge_batches, [[torch.ones(1, 2, 3)], [torch.ones(1, 2, 4)]], r"batch.0 has the shapes"),
        (partial(pad_collate, pad_value=-0.5), [np.arange(1), np.arange(2)], "cannot hold"),
        (merge_batches, [{"loss": torch.ones(())}] * 2, "no sample axis"),
    ],
)
def test_errors_name_the_field(join, items, message):
    with pytest.raises(DataError, match=message):
        join(items)
