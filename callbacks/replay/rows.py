"""Copying runs of rows from one tensor to another, in a fixed number of operations on any device.

`counts` are the runs' lengths, or None where each is one row.
"""

from math import prod

import numpy as np
import torch
from torch import Tensor

from feedline.delivery.device import device_at
from feedline.kernels.intrinsics import PREFETCH_DISTANCE, copy_bytes, prefetch
from feedline.kernels.jit import jit
from feedline.kernels.memory import CACHE_LINE

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""A type to copy by, for each width in bytes. torch's indexed copies lack some types, such as uint16."""
_RUNS_AHEAD, _PREFETCHED_BYTES, _VECTOR = 4, 512, 16


def end_to_end(counts: np.ndarray) -> np.ndarray:
    """The starts of runs that follow one another."""
    return counts.cumsum() - counts


def empty_rows(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor. Host memory comes from NumPy, whose huge pages make reading at random quicker."""
    if device.type != "cpu" or not all(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def gathered(source: Tensor, starts: np.ndarray, counts: np.ndarray | None) -> Tensor:
    """These runs, end to end in a new tensor."""
    if not source.is_cpu:
        return _as_bits(source).index_select(0, _row_numbers(starts, counts, source.device)).view(source.dtype)
    result = source.new_empty((len(starts) if counts is None else sum(counts.tolist()), *source.shape[1:]))
    _copy_on_host(source, starts, result, None, counts)
    return result


def copy_runs(
    source: Tensor, starts: np.ndarray, target: Tensor, places: np.ndarray, counts: np.ndarray | None
) -> None:
    """Put the runs at `starts` at `places` of a contiguous `target`, whose rows have the same shape."""
    if source.dtype != target.dtype or source.is_conj() or source.is_neg():
        source = source.detach().to(target.dtype).resolve_conj().resolve_neg()
    if source.device != target.device:
        source = device_at(target.device).upload(source.detach())
    if target.is_cpu:
        return _copy_on_host(source, starts, target, places, counts)
    source, lengths = source.detach(), np.ones_like(starts) if counts is None else counts
    if lengths.sum() != len(source) or not np.array_equal(starts, end_to_end(lengths)):
        source = gathered(source, starts, counts)
    _as_bits(target).index_copy_(0, _row_numbers(places, counts, target.device), _as_bits(source))


def on_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else device_at(device).upload(tensor)


def _as_bits(rows: Tensor) -> Tensor:
    return rows.view(_SAME_WIDTH.get(rows.element_size(), rows.dtype))


def _row_numbers(starts: np.ndarray, counts: np.ndarray | None, device: torch.device) -> Tensor:
    """Worked out on the device, so that the host's work goes by the runs and not by their rows."""
    if counts is None:
        return on_device(starts, device)
    shifts, repeats = on_device(np.stack([starts - end_to_end(counts), counts]), device)
    total = int(counts.sum())
    return shifts.repeat_interleave(repeats, output_size=total).add_(torch.arange(total, device=device))


def _copy_on_host(
    source: Tensor, starts: np.ndarray, target: Tensor, places: np.ndarray | None, counts: np.ndarray | None
) -> None:
    """Columns of a wider tensor, such as `coordinates[:, 1:]`, are read where they lie."""
    (rows, *shape), size = source.shape, source.element_size()
    stride = width = prod(shape) * size
    if not source.is_contiguous():
        if len(shape) == 1 and source.stride(1) == 1 and source.stride(0) > shape[0]:
            stride = source.stride(0) * size
        else:
            source = source.detach().contiguous()
    blocks = source.data_ptr(), rows, stride, target.data_ptr(), target.nbytes, width
    if not _copy(blocks, starts, places, counts):
        raise IndexError(f"A run of rows lies outside {tuple(source.shape)} or {tuple(target.shape)}.")


@jit
def _copy(blocks: tuple[int, ...], starts: np.ndarray, places: np.ndarray | None, counts: np.ndarray | None) -> bool:
    """Whether every run was within both tensors. Without `places`, the runs go end to end."""
    source, source_rows, stride, target, target_bytes, width = blocks
    place = 0
    for run in range(len(starts)):
        start, count = starts[run], 1 if counts is None else counts[run]
        if places is not None:
            place = places[run]
        if min(start, place, count) < 0 or start + count > source_rows or (place + count) * width > target_bytes:
            return False
        ahead = source + starts[min(run + _RUNS_AHEAD, len(starts) - 1)] * stride
        for line in range(0, min(count * stride, _PREFETCHED_BYTES), CACHE_LINE):
            prefetch(ahead + line)
        _copy_rows(target + place * width, source + start * stride, count, stride, width)
        place += count
    return True


@jit
def _copy_rows(target: int, source: int, count: int, stride: int, width: int) -> None:
    if stride == width:
        copy_bytes(target, source, count * width)
        return
    # A narrow row goes as one vector, and the next rows overwrite what is too much.
    quick = max(count - _VECTOR // width, 0) if 0 < width <= _VECTOR else 0
    for row in range(quick):
        if row % 4 == 0:
            prefetch(source + row * stride + PREFETCH_DISTANCE)
            prefetch(target + row * width + PREFETCH_DISTANCE)
        copy_bytes(target + row * width, source + row * stride, _VECTOR)
    for row in range(quick, count):
        copy_bytes(target + row * width, source + row * stride, width)
