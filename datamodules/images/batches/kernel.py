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

from feedline.kernels.intrinsics import (
    BYTE,
    FLOAT,
    INDEX,
    copy_bytes,
    finish_stores,
    load_vector,
    pick_lanes,
    prefetch_for_one_use,
    repeated,
    store_past_cache,
)
from feedline.kernels.jit import jit
from feedline.kernels.memory import CACHE_LINE

LANES = 32
"""The most pixels converted at once."""

_ELEMENT_OF_SIZE = {1: BYTE, 4: FLOAT}


class Variant(NamedTuple):
    """What is fixed at compile time."""

    width: int
    """The width of the batch's images."""
    source_size: int
    """The bytes of a value: 1 for uint8 or 4 for float32."""
    source_step: int
    """The number of values from one pixel to the next: 1 for planes, or the channel count where they interleave."""
    target_size: int
    target_step: int
    per_pixel: int
    """1 if `mean` and `factor` are like the images with `margin` on every side, 0 if [C, 1, LANES]."""

    @property
    def lanes(self) -> int:
        return min(self.width, LANES)

    @property
    def bypasses_cache(self) -> bool:
        """Whether rows are whole cache lines, which can go to memory without being read first.

        Batches built ahead would leave the cache before their turn anyway, and evict the model's data.
        """
        return (self.target_size, self.target_step) == (4, 1) and self.width * 4 % CACHE_LINE == 0

    @property
    def name(self) -> str:
        """Intrinsics take the variant in this form, as numba passes only simple constants on."""
        return "_".join(map(str, self))

    @classmethod
    def named(cls, name: str) -> "Variant":
        return cls(*map(int, name.split("_")))


@cache
def compile_kernel(variant: Variant) -> Callable[..., None]:
    width, source_size, source_step, target_size, target_step, per_pixel = variant
    source_pixel, target_pixel = source_size * source_step, target_size * target_step
    name, lanes = variant.name, variant.lanes

    def fill(
        batch: int,
        height: int,
        images: np.ndarray,
        windows: np.ndarray,
        channel_order: np.ndarray,
        mean: np.ndarray,
        factor: np.ndarray,
        margin: int,
        pad_value: float,
    ) -> None:
        """Write a batch at the address `batch`, the start of a cache line. No argument is checked.

        `images[n]` is an image's address, rows and columns, and `windows[n]` its top, left and mirror.
        """
        count, channels = len(images), len(channel_order)
        means, factors = np.int64(mean.ctypes.data), np.int64(factor.ctypes.data)
        padding = np.float32(pad_value)
        slack = (margin + 1) * source_pixel
        spare = np.empty(0, np.uint8)
        for n in range(count):  # each record has a page of its own, and these look-ups overlap
            prefetch_for_one_use(images[n, 0])

        for n in range(count):
            image, rows, columns = images[n, 0], images[n, 1], images[n, 2]
            top, left, mirror = windows[n, 0], windows[n, 1], windows[n, 2]
            first = min(max(-top, 0), height)  # rows `first` to `stop` of the window lie on the image
            stop = max(min(rows - top, height), first)
            # Records are scattered over memory, so the next one is fetched while this one is converted.
            upcoming = images[min(n + 1, count - 1), 0]
            prefetch_for_one_use(upcoming + channels * rows * columns * source_size - 1)

            # Rows are read at full width and masked. Where that would leave the image, read a roomier copy.
            first_read = (top + first) * columns + left
            reads_end = (top + stop - 1) * columns + left + width + (source_step > 1)
            if first_read < 0 or reads_end > rows * columns:
                size = channels * rows * columns * source_size
                if len(spare) < size + 2 * slack:
                    spare = np.zeros(size + 2 * slack, np.uint8)
                copy_bytes(np.int64(spare.ctypes.data) + slack, image, size)
                image = np.int64(spare.ctypes.data) + slack

            for channel in range(channels):
                source = channel_order[channel] * (rows * columns if source_step == 1 else 1) * source_size
                target = batch + n * channels * height * width * target_size
                target += channel * (height * width if target_step == 1 else 1) * target_size
                for y in range(first):
                    prefetch_for_one_use(upcoming + source + y * columns * source_pixel)
                    _pad_row(name, target + y * width * target_pixel, padding)
                for y in range(stop, height):
                    prefetch_for_one_use(upcoming + source + y * columns * source_pixel)
                    _pad_row(name, target + y * width * target_pixel, padding)

                for y in range(first, stop):
                    row = source + ((top + y) * columns + left) * source_pixel
                    table = channel * mean.shape[1] * mean.shape[2]
                    if per_pixel:
                        table += (margin + top + y) * mean.shape[2] + margin + left
                    prefetch_for_one_use(upcoming + source + y * columns * source_pixel)
                    for run in range(0, width, lanes):
                        x = min(run, width - lanes)  # the last run overlaps the one before
                        entry = 4 * (table + x if per_pixel else table)
                        write = target + (y * width + (width - lanes - x if mirror else x)) * target_pixel
                        addresses = (image + row + x * source_pixel, means + entry, factors + entry, write)
                        _convert(name, addresses, left + x, columns, mirror, padding)
        finish_stores()

    return jit(fill, nogil=True, variant=f"_{name}")


@intrinsic(prefer_literal=True)
def _convert(_: Any, name: Any, addresses: Any, column: Any, columns: Any, mirror: Any, padding: Any) -> Any:
    """One run of pixels from `column` on, with `padding` for those outside `range(columns)`.

    A float becomes `(pixel - mean) * factor`, rounded after each operation.
    """
    variant = Variant.named(name.literal_value)
    lanes, step = variant.lanes, variant.source_step

    def emit(builder: Any, arguments: Any, order: range) -> None:
        _, addresses, column, columns, _, padding = arguments
        read, mean, factor, write = cgutils.unpack_tuple(builder, addresses)
        values = load_vector(builder, read, _ELEMENT_OF_SIZE[variant.source_size], lanes * step)
        pixels = pick_lanes(builder, values, [lane * step for lane in order])
        if variant.target_size == 4:
            if variant.source_size == 1:
                pixels = builder.uitofp(pixels, ir.VectorType(FLOAT, lanes))
            entries = order if variant.per_pixel else [0] * lanes
            pixels = builder.fsub(pixels, pick_lanes(builder, load_vector(builder, mean, FLOAT, lanes), entries))
            pixels = builder.fmul(pixels, pick_lanes(builder, load_vector(builder, factor, FLOAT, lanes), entries))
        places = builder.add(repeated(builder, column, lanes), ir.VectorType(INDEX, lanes)(list(order)))
        on_image = builder.icmp_unsigned("<", places, repeated(builder, columns, lanes))  # negatives wrap
        pixels = builder.select(on_image, pixels, _padding(builder, variant, padding, lanes))
        _store(builder, variant, pixels, write)

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        with builder.if_else(arguments[4]) as (mirrored, straight):
            with mirrored:
                emit(builder, arguments, range(lanes)[::-1])
            with straight:
                emit(builder, arguments, range(lanes))

    return types.void(name, addresses, types.int32, types.int32, types.boolean, types.float32), generate


@intrinsic(prefer_literal=True)
def _pad_row(_: Any, name: Any, write: Any, padding: Any) -> Any:
    variant = Variant.named(name.literal_value)
    pixel = variant.target_size * variant.target_step

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _, write, padding = arguments
        run = _padding(builder, variant, padding, variant.lanes)
        for x in range(0, variant.width, variant.lanes):
            offset = write.type(min(x, variant.width - variant.lanes) * pixel)
            _store(builder, variant, run, builder.add(write, offset))

    return types.void(name, types.int64, types.float32), generate


def _padding(builder: Any, variant: Variant, value: Any, count: int) -> Any:
    return repeated(builder, builder.fptoui(value, BYTE) if variant.target_size == 1 else value, count)


def _store(builder: Any, variant: Variant, vector: Any, address: Any) -> None:
    step = variant.target_step
    if step == 1:
        whole = builder.inttoptr(address, vector.type.as_pointer())
        if variant.bypasses_cache:
            store_past_cache(builder, vector, whole, CACHE_LINE)
        else:
            builder.store(vector, whole, align=1)
        return
    pointer = builder.inttoptr(address, vector.type.element.as_pointer())
    for lane in range(vector.type.count):
        builder.store(builder.extract_element(vector, INDEX(lane)), builder.gep(pointer, [INDEX(lane * step)]))
