"""The one pass from stored bytes to a finished batch: gather, reorder, normalise, pad, crop, mirror.

numba's loop vectoriser gives up on short, reversed or strided rows, so the innermost step is written
as LLVM vector operations, which compile to whatever instructions the processor has. They share this
file with their caller because numba's cache notices changes to one file only.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feedline.jit import jit

LANES = 16

_BYTE, _INDEX, _FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()
_ELEMENT_OF_SIZE = {1: _BYTE, 4: _FLOAT}


class Variant(NamedTuple):
    """What is fixed at compile time."""

    source_size: int
    """Bytes a value: 1 for uint8 or 4 for float32."""
    source_step: int
    """Values from one pixel to the next: 1 for planes, or the channel count where they interleave."""
    target_size: int
    target_step: int
    per_pixel: int
    """1 if `mean` and `factor` are [C, rows, columns] like the images, 0 if they are [C, 1, LANES]."""
    lanes: int
    """Pixels converted at once. Every window must show at least this many columns of its image, or none."""

    @property
    def name(self) -> str:
        return "_".join(map(str, self))

    @classmethod
    def named(cls, name: str) -> "Variant":
        return cls(*map(int, name.split("_")))


@cache
def compile_kernel(variant: Variant) -> Callable[..., None]:
    source_size, source_step, target_size, target_step, per_pixel, lanes = variant
    source_pixel, target_pixel = source_size * source_step, target_size * target_step
    name = variant.name

    def fill(
        batch: int,
        shape: tuple[int, int, int, int],
        images: np.ndarray,
        windows: np.ndarray,
        channel_order: np.ndarray,
        mean: np.ndarray,
        factor: np.ndarray,
        pad_value: float,
    ) -> None:
        """Write `shape` = (B, C, H, W) values at the address `batch`. No argument is checked.

        `images[n]` is an image's address, rows and columns, and `windows[n]` its top, left and mirror.
        """
        count, channels, height, width = shape
        means, factors = np.int64(mean.ctypes.data), np.int64(factor.ctypes.data)
        padding = np.float32(pad_value)

        for n in range(count):
            image, rows, columns = images[n, 0], images[n, 1], images[n, 2]
            top, left, mirror = windows[n, 0], windows[n, 1], windows[n, 2]
            # The window shows `length` columns from `first` on, which land at `start` in the result.
            first = max(left, 0)
            length = max(min(left + width, columns) - first, 0)
            start = min(first - left, width)
            start = width - length - start if mirror else start
            # Records are scattered over memory, so the next one is fetched while this one is converted.
            to_next = images[min(n + 1, count - 1), 0] - image

            for channel in range(channels):
                stored = channel_order[channel]
                source = image + (stored * rows * columns * source_size if source_step == 1 else 0)
                target = batch + n * channels * height * width * target_size
                target += channel * (height * width if target_step == 1 else 1) * target_size
                table = channel * mean.shape[1] * mean.shape[2]

                for y in range(height):
                    shown = length if 0 <= top + y < rows else 0
                    origin = (top + y) * columns + first
                    line = target + y * width * target_pixel
                    _prefetch(source + origin * source_pixel + to_next)
                    # A last run steps back to stay inside its row. Pixels then overwrite any spill of padding.
                    for x in range(0, start, lanes):
                        _pad(name, line + min(x, width - lanes) * target_pixel, padding)
                    for x in range(start + shown, width, lanes):
                        _pad(name, line + min(x, width - lanes) * target_pixel, padding)
                    for run in range(0, shown, lanes):
                        x = min(run, shown - lanes)
                        entry = 4 * (table + origin + x if per_pixel else table)
                        read = source + (origin + x) * source_pixel
                        write = line + (start + (shown - lanes - x if mirror else x)) * target_pixel
                        _convert(name, read, stored, means + entry, factors + entry, mirror, write)

    return jit(fill, nogil=True, variant=f"_{name}")


@intrinsic(prefer_literal=True)
def _convert(_: Any, name: Any, read: Any, stored: Any, mean: Any, factor: Any, mirror: Any, write: Any) -> Any:
    """One run of pixels. Floats become `(pixel - mean) * factor`, rounded after each operation."""
    variant = Variant.named(name.literal_value)
    lanes, step = variant.lanes, variant.source_step

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _, read, stored, mean, factor, mirror, write = arguments
        pixels = _load(builder, read, _ELEMENT_OF_SIZE[variant.source_size], lanes * step)
        if step > 1:
            interleaved, pixels = pixels, _pick(builder, pixels, range(0, lanes * step, step))
            for channel in range(1, step):
                plane = _pick(builder, interleaved, range(channel, lanes * step, step))
                pixels = builder.select(builder.icmp_signed("==", stored, stored.type(channel)), plane, pixels)
        if variant.target_size == 4:
            if variant.source_size == 1:
                pixels = builder.uitofp(pixels, ir.VectorType(_FLOAT, lanes))
            pixels = builder.fsub(pixels, _load(builder, mean, _FLOAT, lanes))
            pixels = builder.fmul(pixels, _load(builder, factor, _FLOAT, lanes))
        with builder.if_else(cgutils.is_true(builder, mirror)) as (mirrored, straight):
            with mirrored:
                _store(builder, _pick(builder, pixels, range(lanes)[::-1]), write, variant.target_step)
            with straight:
                _store(builder, pixels, write, variant.target_step)

    return types.void(name, *[types.int64] * 6), generate


@intrinsic(prefer_literal=True)
def _pad(_: Any, name: Any, write: Any, value: Any) -> Any:
    """One run of padding."""
    variant = Variant.named(name.literal_value)

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _, write, value = arguments
        value = builder.fptoui(value, _BYTE) if variant.target_size == 1 else value
        single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _INDEX(0))
        _store(builder, _pick(builder, single, [0] * variant.lanes), write, variant.target_step)

    return types.void(name, types.int64, types.float32), generate


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """A hint to the cache. It never faults, whatever the address."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], _BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INDEX, _INDEX, _INDEX])
        for_reading, keep_close, data_cache = _INDEX(0), _INDEX(3), _INDEX(1)
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(prefetch, [pointer, for_reading, keep_close, data_cache])

    return types.void(types.int64), generate


def _load(builder: Any, address: Any, element: Any, count: int) -> Any:
    vector = ir.VectorType(element, count)
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1, typ=vector)


def _pick(builder: Any, vector: Any, lanes: range | list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, len(lanes))(list(lanes)))


def _store(builder: Any, vector: Any, address: Any, step: int) -> None:
    if step == 1:
        builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)
        return
    pointer = builder.inttoptr(address, vector.type.element.as_pointer())
    for lane in range(vector.type.count):
        builder.store(builder.extract_element(vector, _INDEX(lane)), builder.gep(pointer, [_INDEX(lane * step)]))
