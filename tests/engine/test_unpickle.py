import io
import os
import pickle

import numpy as np
import pytest
import torch

from feedline.codecs.pickled_arrays import load_with_arrays, unwrapped
from feedline.codecs.pickles import load_plain


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def load(value, protocol=4):
    return load_with_arrays(io.BytesIO(pickle.dumps(value, protocol)))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_tensors_keep_their_values(protocol):
    cube = np.arange(24).reshape(2, 3, 4)
    arrays = [cube, cube.T, cube.transpose(1, 0, 2), cube[:, 1:, ::2], cube.astype(">f4"), cube > 3, np.float32(2)]
    tensors = [
        torch.tensor(cube, dtype=dtype)[1:].mT for dtype in (torch.uint8, torch.half, torch.bfloat16, torch.double)
    ]
    tensors += [torch.nn.Parameter(torch.ones(2)), torch.tensor(3), torch.empty(0, 2)]
    loaded = [
        unwrapped(item).tolist() if hasattr(unwrapped(item), "shape") else item
        for item in load(arrays + tensors, protocol)
    ]
    assert loaded == [each.tolist() for each in arrays + tensors]


def test_nothing_off_the_list_runs_even_inside_a_storage(tmp_path):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    for value in (call, np.array([call]), Call(torch.storage._load_from_bytes, pickle.dumps(call))):
        with pytest.raises(ValueError, match=r"names (posix|nt)\.mkdir"):
            load(value)
    assert not (tmp_path / "ran").exists()


def test_a_view_cannot_leave_its_storage():
    rebuild, (storage, _, _, *rest) = torch.zeros(4).__reduce_ex__(4)
    with pytest.raises(ValueError, match="beyond its storage"):
        load(Call(rebuild, storage, 1, (4,), *rest))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x80\x04Nr\xff\xff\xff\xff.", "memo number"),
        (b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".", "cut or damaged"),
        (b"\x80\x04})" + b"\x85" * 10**6 + b"Ns.", "nested beyond"),
        (b"\x80\x04})" + b"2\x86" * 60 + b"Ns.", "nested beyond"),
    ],
    ids=["memo", "length", "depth", "repeats"],
)
def test_a_few_bytes_cannot_take_the_memory_or_the_stack(data, message):
    with pytest.raises(ValueError, match=message):
        load_plain(data)
