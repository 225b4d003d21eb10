"""Copies of rows as short as coordinates, on which torch's CPU loops are slow. Each width gets its own kernel."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from feedline.kernels.jit import jit

_KERNEL_TYPES = (torch.int32, torch.int64, torch.float32)
_WIDEST = 8


def suits_kernels(values: Tensor) -> bool:
    narrow = values.ndim == 2 and values.shape[0] > 0 and 0 < values.shape[1] <= _WIDEST
    return narrow and values.is_cpu and values.dtype in _KERNEL_TYPES and not values.requires_grad


def numbered(values: Tensor, counts: Tensor) -> Tensor:
    """Each row with its set's number in front."""
    result = values.new_empty(values.shape[0], 1 + values.shape[1])
    _numbering_kernel(values.shape[1])(values.contiguous().numpy(), counts.numpy(), result.numpy())
    return result


def set_numbers(counts: Tensor, rows: int) -> Tensor:
    """Each number from 0 on, as often as it is counted."""
    if counts.is_cpu and counts.dtype is torch.int64 and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        result = np.empty(rows, np.int64)
        if _repeat_numbers(counts.numpy(), result):
            return torch.from_numpy(result)
    return torch.repeat_interleave(counts, output_size=rows)


def contiguous(values: Tensor) -> Tensor:
    """Quick for views such as `coordinates[:, 1:]`."""
    if not suits_kernels(values) or values.stride(1) != 1 or not values.shape[1] < values.stride(0) <= _WIDEST:
        return values.contiguous()
    (rows, columns), stride = values.shape, values.stride(0)
    source, result = values.as_strided([(rows - 1) * stride + columns], [1]), values.new_empty(rows, columns)
    _copying_kernel(columns, stride)(source.numpy(), result.numpy().ravel())
    return result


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
def _copying_kernel(columns: int, stride: int) -> Callable[..., None]:
    def copy(source: np.ndarray, target: np.ndarray) -> None:
        for row in range(len(target) // columns):
            for column in range(columns):
                target[row * columns + column] = source[row * stride + column]

    return jit(copy, variant=f"_{columns}_{stride}")


@cache
def _numbering_kernel(columns: int) -> Callable[..., None]:
    def fill(values: np.ndarray, counts: np.ndarray, result: np.ndarray) -> None:
        start = 0
        for sample, count in enumerate(counts):
            source, target = values[start : start + count].ravel(), result[start : start + count].ravel()
            for row in range(len(source) // columns):  # flat, so that the strides are constants
                target[row * (columns + 1)] = sample
                for column in range(columns):
                    target[row * (columns + 1) + 1 + column] = source[row * columns + column]
            start += count

    return jit(fill, variant=f"_{columns}")
