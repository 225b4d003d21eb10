"""Copies of rows as short as coordinates, on which torch's CPU loops are slow. Each width gets its own kernel."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from feedline.kernels.intrinsics import PREFETCH_DISTANCE, copy_bytes, prefetch
from feedline.kernels.jit import jit

_KERNEL_TYPES = (torch.int32, torch.int64, torch.float32)
_WIDEST = 8


def suits_kernels(values: Tensor) -> bool:
    shape = values.shape
    narrow = len(shape) == 2 and shape[0] > 0 and 0 < shape[1] <= _WIDEST
    return narrow and values.is_cpu and values.dtype in _KERNEL_TYPES and not values.requires_grad


def numbered(values: Tensor, counts: Tensor) -> Tensor:
    """Each row with its set's number in front."""
    rows, columns = values.shape
    result, kernel = values.new_empty(rows, 1 + columns), _numbering_kernel(columns, values.element_size())
    kernel(values.contiguous().numpy(), counts.numpy(), result.numpy())
    return result


def set_numbers(counts: Tensor, rows: int) -> Tensor:
    """Each number from 0 on, as often as it is counted."""
    if counts.is_cpu and counts.dtype is torch.int64 and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        result = np.empty(rows, np.int64)
        if _repeat_numbers(counts.numpy(), result):
            return torch.from_numpy(result)
    return torch.repeat_interleave(counts, output_size=rows)


@jit
def _repeat_numbers(counts: np.ndarray, result: np.ndarray) -> bool:
    """Whether the counts fill `result` exactly."""
    start = 0
    for number, count in enumerate(counts):
        if not 0 <= count <= len(result) - start:
            return False
        result[start : start + count] = number
        start += count
    return start == len(result)


@cache
def _numbering_kernel(columns: int, size: int) -> Callable[..., None]:
    def fill(values: np.ndarray, counts: np.ndarray, result: np.ndarray) -> None:
        sources, targets, flat, start = np.int64(values.ctypes.data), np.int64(result.ctypes.data), result.ravel(), 0
        for sample, count in enumerate(counts):
            end = min(start + max(count, 0), len(values))
            for row in range(start, end):
                source, target = sources + row * columns * size, targets + row * (columns + 1) * size
                if row % 4 == 0:
                    prefetch(source + PREFETCH_DISTANCE)
                    prefetch(target + PREFETCH_DISTANCE)
                if row:  # with the value before it, which makes three coordinates one vector
                    copy_bytes(target, source - size, (columns + 1) * size)
                else:
                    copy_bytes(target + size, source, columns * size)
                flat[np.uint64(row * (columns + 1))] = sample
            start = end

    return jit(fill, variant=f"_{columns}_{size}")
