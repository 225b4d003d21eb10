"""Resizing bytes to Pillow's exact values, several times faster, and only where a crop will look.

Pillow filters along one axis and then the other, with weights of 22 bits, and rounds to bytes after each pass. The
two inner steps are LLVM vector operations, and share this file with their caller for the sake of numba's cache.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feedline.kernels.intrinsics import BYTE, INDEX, load_vector, pick_lanes, repeated
from feedline.kernels.jit import jit

Size = tuple[int, int]

INTERPOLATIONS = {
    "bilinear": PIL.Image.Resampling.BILINEAR,
    "bicubic": PIL.Image.Resampling.BICUBIC,
    "nearest": PIL.Image.Resampling.NEAREST,
}
_REACH = {"bilinear": 1, "bicubic": 2, "nearest": 1}
_BITS = 22
_RUN, _GROUP = 32, 4
"""The bytes blended down at once, and both the pixels and the taps blended across at once."""
_PILLOW_CHOOSES_THE_ORDER = int(PIL.__version__.partition(".")[0]) >= 13


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def of(self, image: np.ndarray) -> np.ndarray:
        return image[..., self.top : self.top + self.height, self.left : self.left + self.width]


class Cut(NamedTuple):
    """A box of the stored image is resized to `size`, and a window of that is kept."""

    box: Box
    size: Size
    window: Box

    def rows_needed(self, interpolation: str) -> int:
        """Of the stored image, from its top."""
        scale = self.box.height / self.size[0]
        last = (self.window.top + self.window.height) * scale + _REACH[interpolation] * max(scale, 1)
        return self.box.top + min(math.ceil(last) + 1, self.box.height)


def covering(size: Size, least: Size) -> Size:
    """The smallest size of the same aspect that covers `least`, rounded down as torchvision does."""
    (height, width), (least_height, least_width) = size, least
    if least_height * width >= least_width * height:
        return least_height, width * least_height // height
    return height * least_width // width, least_width


def resize_image(image: np.ndarray, size: Size, interpolation: str = "bilinear") -> np.ndarray:
    return resample(image, Cut(Box(0, 0, *image.shape[1:]), size, Box(0, 0, *size)), interpolation)


def resample(image: np.ndarray, cut: Cut, interpolation: str) -> np.ndarray:
    """[C, H, W], of which only `cut.rows_needed` need be there. Pillow does what the kernel does not."""
    (box, size, window), channels = cut, len(image)
    if box[2:] == size:
        return window.of(box.of(image))
    if box.left + box.width > image.shape[2] or cut.rows_needed(interpolation) > image.shape[1]:
        raise IndexError(f"{cut} does not lie on an image of {image.shape}")  # the kernel checks nothing
    taps = 2 * math.ceil(_REACH[interpolation] * max(box.width / size[1], 1)) + _GROUP
    suits = image.dtype == np.uint8 and channels in (1, 3, 4) and interpolation != "nearest"
    if not suits or box.width < taps or box.height > 100 * box.width:
        return window.of(_with_pillow(box.of(image), box, size, interpolation))
    shrinks = box.height - size[0]
    down_first = _PILLOW_CHOOSES_THE_ORDER and shrinks > max(0, 2 * (box.width - size[1]))
    pixels = np.ascontiguousarray(image.transpose(1, 2, 0))
    result = np.empty((window.height, window.width, channels), np.uint8)
    stride = pixels.shape[1] * channels
    corner = pixels.ctypes.data + box.top * stride + box.left * channels
    _compile(channels)(corner, stride, *box[2:], *size, *window[:2], _REACH[interpolation], down_first, result)
    return result.transpose(2, 0, 1)


def _with_pillow(image: np.ndarray, box: Box, size: Size, interpolation: str) -> np.ndarray:
    def resized(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(PIL.Image.fromarray(pixels).resize(size[::-1], INTERPOLATIONS[interpolation]))

    if undecoded := box.height - image.shape[1]:
        image = np.pad(image, ((0, 0), (0, undecoded), (0, 0)))
    if len(image) == 3 and image.dtype == np.uint8:
        return resized(image.transpose(1, 2, 0)).transpose(2, 0, 1)
    return np.stack([resized(plane) for plane in image])


@jit
def _weights(stored: int, size: int, first: int, count: int, reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `count` outputs from `first` on: the first stored line of each, their number, and their weights."""
    scale = stored / size
    support, inverse = reach * max(scale, 1.0), 1.0 / max(scale, 1.0)
    most = 2 * math.ceil(support) + 1
    starts, taps = np.empty(count, np.int64), np.empty(count, np.int64)
    weights, exact = np.zeros((count, most), np.int32), np.empty(most)
    for output in range(count):
        centre = (first + output + 0.5) * scale
        start = starts[output] = max(int(centre - support + 0.5), 0)
        taps[output], total = min(int(centre + support + 0.5), stored) - start, 0.0
        for tap in range(taps[output]):
            x = abs((tap + start - centre + 0.5) * inverse)
            if x >= reach:
                exact[tap] = 0.0
            elif reach == 1:
                exact[tap] = 1.0 - x
            else:
                exact[tap] = (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5
            total += exact[tap]
        for tap in range(taps[output]):
            weights[output, tap] = int(math.copysign(0.5, exact[tap]) + exact[tap] / total * (1 << _BITS))
    return starts, taps, weights


@jit
def _in_groups(starts: np.ndarray, taps: np.ndarray, weights: np.ndarray, stored: int) -> tuple[np.ndarray, np.ndarray]:
    """The same number of taps for all, in whole groups that end within the row, and each weight once a channel."""
    length, count = -(-taps.max() // _GROUP) * _GROUP, -(-len(starts) // _GROUP) * _GROUP
    moved, spread = np.empty(count, np.int64), np.zeros((count, length, _GROUP), np.int32)
    for output in range(count):
        own = min(output, len(starts) - 1)
        moved[output] = min(starts[own], stored - length)
        for tap in range(taps[own]):
            for lane in range(_GROUP):
                spread[output, starts[own] - moved[output] + tap, lane] = weights[own, tap]
    return moved, spread


@jit
def _down(source: int, stride: int, size: int, rows: tuple[Any, ...], target: int, target_stride: int) -> None:
    """Blend rows of `size` bytes. `source` is where the stored row 0 is, or would be."""
    starts, taps, weights = rows
    for y in range(len(starts)):
        read, write, own = source + starts[y] * stride, target + y * target_stride, np.int64(weights[y].ctypes.data)
        if size < _RUN:
            for x in range(size):
                _blend_down(1, read + x, stride, own, taps[y], write + x)
            continue
        for run in range(0, size, _RUN):
            x = min(run, size - _RUN)  # the last run overlaps the one before
            _blend_down(_RUN, read + x, stride, own, taps[y], write + x)


@cache
def _compile(channels: int) -> Callable[..., None]:
    def resize(
        corner: int,
        stride: int,
        stored_height: int,
        stored_width: int,
        resized_height: int,
        resized_width: int,
        top: int,
        left: int,
        reach: int,
        down_first: bool,
        result: np.ndarray,
    ) -> None:
        height, width, _ = result.shape
        rows = _weights(stored_height, resized_height, top, height, reach)
        starts, taps, weights = _weights(stored_width, resized_width, left, width, reach)
        starts, weights = _in_groups(starts, taps, weights, stored_width)
        length, target = weights.shape[1], np.int64(result.ctypes.data)
        first_row, last_row = rows[0][0], rows[0][-1] + rows[1][-1]
        span = (starts[-1] + length - starts[0]) * channels

        lines, read, read_stride = last_row - first_row, corner + first_row * stride, stride
        blended = np.empty(height * span if down_first else 0, np.uint8)
        if down_first:
            _down(corner + starts[0] * channels, stride, span, rows, np.int64(blended.ctypes.data), span)
            lines, read, read_stride = height, np.int64(blended.ctypes.data) - starts[0] * channels, span
        across = np.empty((lines, len(starts) * channels), np.uint8)
        for y in range(lines):
            for x in range(0, len(starts), _GROUP):
                row = read + y * read_stride
                places = (
                    row + starts[x] * channels,
                    row + starts[x + 1] * channels,
                    row + starts[x + 2] * channels,
                    row + starts[x + 3] * channels,
                )
                own = np.int64(weights.ctypes.data) + x * length * _GROUP * 4
                write = np.int64(across.ctypes.data) + y * across.shape[1] + x * channels
                _blend_across(channels, places, own, length // _GROUP, write)
        if down_first:
            flat = result.reshape(height, -1)
            for y in range(height):
                for x in range(width * channels):
                    flat[y, x] = across[y, x]
        else:
            source = np.int64(across.ctypes.data) - first_row * across.shape[1]
            _down(source, across.shape[1], width * channels, rows, target, width * channels)
        _keep_alive(blended, across, weights)

    return jit(resize, nogil=True, variant=f"_{channels}")


@intrinsic
def _keep_alive(_: Any, first: Any, second: Any, third: Any) -> Any:
    """numba frees an array after the last use of its name, although its address may still be in use."""
    return types.void(first, second, third), lambda *_: None


@intrinsic(prefer_literal=True)
def _blend_down(_: Any, size: Any, read: Any, stride: Any, weights: Any, taps: Any, write: Any) -> Any:
    lanes = size.literal_value
    wide = ir.VectorType(INDEX, lanes)

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _, read, stride, weights, taps, write = arguments
        total = cgutils.alloca_once_value(builder, wide([0] * lanes))
        with cgutils.for_range(builder, taps) as loop:
            pixels = load_vector(builder, builder.add(read, builder.mul(loop.index, stride)), BYTE, lanes)
            weight = builder.load(builder.gep(builder.inttoptr(weights, INDEX.as_pointer()), [loop.index]))
            product = builder.mul(builder.zext(pixels, wide), repeated(builder, weight, lanes))
            builder.store(builder.add(builder.load(total), product), total)
        _store(builder, _rounded(builder, builder.load(total)), write)

    return types.void(size, *[types.int64] * 5), generate


@intrinsic(prefer_literal=True)
def _blend_across(_: Any, channels: Any, places: Any, weights: Any, groups: Any, write: Any) -> Any:
    """Four pixels. A vector holds four taps of one, each in four lanes, and the taps are summed at the end."""
    step, wide = channels.literal_value, ir.VectorType(INDEX, 16)

    def halves_added(builder: Any, first: Any, second: Any) -> Any:
        even, odd = ([8 * (lane // 4) + lane % 4 + shift for lane in range(16)] for shift in (0, 4))
        return builder.add(*(builder.shuffle_vector(first, second, wide(lanes)) for lanes in (even, odd)))

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _, places, weights, groups, write = arguments
        totals, number = [cgutils.alloca_once_value(builder, wide([0] * 16)) for _ in range(_GROUP)], groups.type
        with cgutils.for_range(builder, groups) as loop:
            for pixel, (place, total) in enumerate(zip(cgutils.unpack_tuple(builder, places), totals, strict=True)):
                read = builder.add(place, builder.mul(loop.index, number(_GROUP * step)))
                stored = load_vector(builder, read, BYTE, _GROUP * step)
                pixels = pick_lanes(builder, stored, [lane // 4 * step + min(lane % 4, step - 1) for lane in range(16)])
                entry = builder.add(builder.mul(groups, number(pixel)), loop.index)
                own = load_vector(builder, builder.add(weights, builder.mul(entry, number(16 * 4))), INDEX, 16)
                builder.store(builder.add(builder.load(total), builder.mul(builder.zext(pixels, wide), own)), total)
        a, b, c, d = map(builder.load, totals)
        summed = _rounded(builder, halves_added(builder, halves_added(builder, a, b), halves_added(builder, c, d)))
        _store(builder, pick_lanes(builder, summed, [lane for lane in range(16) if lane % 4 < step]), write)

    return types.void(channels, places, *[types.int64] * 3), generate


def _rounded(builder: Any, totals: Any) -> Any:
    lanes = totals.type.count
    values = builder.ashr(builder.add(totals, totals.type([1 << _BITS - 1] * lanes)), totals.type([_BITS] * lanes))
    for comparison, bound in (("<", totals.type([0] * lanes)), (">", totals.type([255] * lanes))):
        values = builder.select(builder.icmp_signed(comparison, values, bound), bound, values)
    return builder.trunc(values, ir.VectorType(BYTE, lanes))


def _store(builder: Any, vector: Any, address: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)
