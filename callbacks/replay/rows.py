"""Copying runs of rows from one tensor to another, in a fixed number of operations on any device."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from feedline.delivery.device import device_at
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import jit
from feedline.kernels.narrow_rows import contiguous

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""torch's indexed copies lack some types, such as uint16."""


def end_to_end(counts: np.ndarray) -> np.ndarray:
    """The starts of runs that follow one another."""
    return counts.cumsum() - counts


def gathered(source: Tensor, starts: np.ndarray, counts: np.ndarray) -> Tensor:
    """These runs of a contiguous tensor, end to end in a new one."""
    if not source.is_cpu:
        return _as_bits(source).index_select(0, _row_numbers(starts, counts, source.device)).view(source.dtype)
    result = source.new_empty((int(counts.sum()), *source.shape[1:]))
    _copy_on_host(source, starts, result, end_to_end(counts), counts)
    return result


def copy_runs(source: Tensor, starts: np.ndarray, target: Tensor, places: np.ndarray, counts: np.ndarray) -> None:
    """Put the runs at `starts` at `places` of a contiguous `target`, whose rows have the same shape."""
    source = device_at(target.device).upload(source.detach()).to(target.dtype).resolve_conj().resolve_neg()
    if target.is_cpu:
        return _copy_on_host(contiguous(source), starts, target, places, counts)
    if counts.sum() != len(source) or not np.array_equal(starts, end_to_end(counts)):
        source = gathered(source, starts, counts)
    _as_bits(target).index_copy_(0, _row_numbers(places, counts, target.device), _as_bits(source))


def on_device(values: np.ndarray, device: torch.device) -> Tensor:
    return device_at(device).upload(torch.from_numpy(values))


def _as_bits(rows: Tensor) -> Tensor:
    return rows.view(_SAME_WIDTH.get(rows.element_size(), rows.dtype))


def _row_numbers(starts: np.ndarray, counts: np.ndarray, device: torch.device) -> Tensor:
    """Worked out on the device, so that the host's work goes by the runs and not by their rows."""
    if (counts == 1).all():
        return on_device(starts, device)
    shifts, repeats = on_device(np.stack([starts - end_to_end(counts), counts]), device)
    total = int(counts.sum())
    return shifts.repeat_interleave(repeats, output_size=total) + torch.arange(total, device=device)


def _copy_on_host(source: Tensor, starts: np.ndarray, target: Tensor, places: np.ndarray, counts: np.ndarray) -> None:
    width = prod(target.shape[1:]) * target.element_size()
    if not _copy(source.data_ptr(), source.nbytes, starts, target.data_ptr(), target.nbytes, places, counts, width):
        raise IndexError(f"A run of rows lies outside {tuple(source.shape)} or {tuple(target.shape)}.")


@jit
def _copy(
    source: int,
    source_size: int,
    starts: np.ndarray,
    target: int,
    target_size: int,
    places: np.ndarray,
    counts: np.ndarray,
    width: int,
) -> bool:
    """Whether every run was within both blocks of memory."""
    for run in range(len(counts)):
        start, place, size = starts[run] * width, places[run] * width, counts[run] * width
        if min(start, place, size) < 0 or start + size > source_size or place + size > target_size:
            return False
        copy_bytes(target + place, source + start, size)
    return True
