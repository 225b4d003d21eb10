"""The one gather from an episode's stored images to its place in a batch.

Neighbouring pixels of a batch show neighbouring stored ones, so eight at a time are picked from a stretch of sixteen
with the processor's shuffle instructions. A batch is far larger than the cache, so they go straight to memory.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedline.kernels.intrinsics import BYTE, FLOAT, INDEX, finish_stores, prefetch, store_past_cache
from feedline.kernels.jit import jit
from feedline.kernels.memory import CACHE_LINE

_RUN, _STRETCH = 8, 16
_ROWS_AHEAD = 8


@partial(jit, nogil=True)
def gather(stored: np.ndarray, rows: np.ndarray, columns: np.ndarray, to_unit: bool, batch: np.ndarray) -> None:
    """Copies [T, N, 3, H, W] to float32 [L, N, C, H, W], with zeros in the steps and channels beyond.

    Bytes come to lie on -1 to 1, and `to_unit` then moves all values from there to 0 to 1.
    """
    width = len(columns)
    starts, picks = _stretches(columns)
    in_runs = width % _STRETCH == 0 and picks.max() < _STRETCH and batch.ctypes.data % CACHE_LINE == 0
    for step, camera, channel in np.ndindex(batch.shape[:3]):
        target = batch[step, camera, channel]
        if step >= len(stored) or channel >= 3:
            if in_runs:
                for place in range(0, target.size, _RUN):
                    _clear_run(target, place)
            else:
                target[:] = 0
            continue
        source = stored[step, camera, channel]
        for y, row in enumerate(rows):
            if in_runs:
                for byte in range(0, source.strides[0], CACHE_LINE):
                    prefetch(source.ctypes.data + (row + _ROWS_AHEAD) * source.strides[0] + byte)
                for run in range(len(starts)):
                    _copy_run(
                        source, row * width + starts[run], picks, run * _RUN, target, y * width + run * _RUN, to_unit
                    )
                continue
            for x in range(width):
                value = np.float32(source[row, columns[x]])
                value = value / np.float32(127.5) - np.float32(1) if stored.itemsize == 1 else value
                target[y, x] = value * np.float32(0.5) + np.float32(0.5) if to_unit else value
    finish_stores()


@jit
def _stretches(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run's stretch starts, and each column's place in its stretch."""
    starts, picks = np.empty(len(columns) // _RUN, np.int64), columns.astype(np.int32)
    for run in range(len(starts)):
        own = picks[run * _RUN : (run + 1) * _RUN]
        starts[run] = min(own.min(), len(columns) - _STRETCH)
        own -= starts[run]
    return starts, picks


@intrinsic
def _copy_run(
    _: Any, source: Any, start: Any, picks: Any, first_pick: Any, target: Any, place: Any, to_unit: Any
) -> Any:
    """Places count in the flattened arrays, and none is checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def vector(number: int, element: Any, count: int, skip: int = 0) -> Any:
            address = _address(context, builder, signature.args[number], arguments[number], arguments[number + 1], skip)
            kind = ir.VectorType(element, count)
            return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)

        chosen = vector(2, INDEX, _RUN)
        if source.dtype == types.uint8:
            halves = [builder.uitofp(vector(0, BYTE, _RUN, skip), _floats(0).type) for skip in (0, _RUN)]
        else:
            halves = [vector(0, FLOAT, _RUN, skip) for skip in (0, _RUN)]
        in_half = builder.and_(chosen, chosen.type([_RUN - 1] * _RUN))
        low, high = (_shuffle(builder, half, in_half) for half in halves)
        values = builder.select(builder.icmp_signed("<", chosen, chosen.type([_RUN] * _RUN)), low, high)
        if source.dtype == types.uint8:
            values = builder.fsub(builder.fdiv(values, _floats(127.5)), _floats(1))
        unit = builder.fadd(builder.fmul(values, _floats(0.5)), _floats(0.5))
        values = builder.select(arguments[6], unit, values)
        store_past_cache(builder, values, _address(context, builder, signature.args[4], *arguments[4:6]), 4 * _RUN)

    return types.void(source, types.int64, picks, types.int64, target, types.int64, types.boolean), generate


@intrinsic
def _clear_run(_: Any, target: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        store_past_cache(builder, _floats(0), _address(context, builder, signature.args[0], *arguments), 4 * _RUN)

    return types.void(target, types.int64), generate


def _address(context: Any, builder: Any, kind: Any, array: Any, place: Any, skip: int = 0) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [builder.add(place, place.type(skip))])


def _floats(value: float) -> Any:
    return ir.VectorType(FLOAT, _RUN)([value] * _RUN)


def _shuffle(builder: Any, values: Any, lanes: Any) -> Any:
    """LLVM knows this pattern as one instruction, where the processor has it."""
    result = values
    for lane in map(INDEX, range(_RUN)):
        result = builder.insert_element(
            result, builder.extract_element(values, builder.extract_element(lanes, lane)), lane
        )
    return result
