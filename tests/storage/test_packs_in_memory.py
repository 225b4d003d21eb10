import pickle

import numpy as np

from feedline.errors import DataError
from feedline.storage.cache.packs import pack_in_memory


def test_a_pack_in_memory_holds_each_samples_rows():
    points = np.arange(15, dtype=np.float32).reshape(5, 3)
    samples = [
        {"points": points[:2], "none": np.empty((0, 2), np.int8)},
        DataError("cut"),
        {"points": points[2:], "label": np.array([7])},
    ]
    pack = pickle.loads(pickle.dumps(pack_in_memory(iter(samples))))
    assert (pack.size, pack.damaged) == (3, {1: "cut"})
    assert [pack.columns["label"].of(sample).tolist() for sample in range(3)] == [[], [], [7]]
    assert pack.columns["none"].rows.shape == (0, 2)
    assert np.array_equal(pack.columns["points"].of(2), points[2:])
    assert pack_in_memory(samples).columns["points"].take(np.array([2, 0])).values[:, 0].tolist() == [6, 9, 12, 0, 3]
    assert pack_in_memory([]).size == 0
