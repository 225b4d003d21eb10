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

from feedline.kernels.intrinsics import BYTE, INDEX, copy_bytes, load_vector, pick_lanes, repeated
from feedline.kernels.jit import jit

Size = tuple[int, int]
Corner = tuple[int, int]
"""The top and left of a part, in its image."""

INTERPOLATIONS = {
    "bilinear": PIL.Image.Resampling.BILINEAR,
    "bicubic": PIL.Image.Resampling.BICUBIC,
    "nearest": PIL.Image.Resampling.NEAREST,
}
_REACH = {"bilinear": 1, "bicubic": 2, "nearest": 1}
_BITS = 22
_RUN = 32
"""The bytes blended down at once."""
_PIXELS, _TAPS, _LOADED = 8, 4, 16
"""The pixels blended across at once, the taps of each that one load serves, and the bytes of that load."""
_LANES = 4  # for the channels of one pixel
_PILLOW_CHOOSES_THE_ORDER = int(PIL.__version__.partition(".")[0]) >= 13


class Box(NamedTuple):
    """A rectangle of pixels."""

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

    def needed(self, interpolation: str) -> Box:
        """The box of the stored image that the window's values depend on."""
        box, window, reach = self.box, self.window, _REACH[interpolation]
        top, bottom = _lines_needed(box.height, self.size[0], window.top, window.height, reach)
        left, right = _lines_needed(box.width, self.size[1], window.left, window.width, reach)
        return Box(box.top + top, box.left + left, bottom - top, right - left)


def _lines_needed(stored: int, size: int, first: int, count: int, reach: int) -> tuple[int, int]:
    scale = stored / size
    support = reach * max(scale, 1)
    start, stop = first * scale - support, (first + count) * scale + support
    return max(math.floor(start), 0), min(math.ceil(stop), stored)


def enclosing(boxes: list[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    top, left = min(box.top for box in boxes), min(box.left for box in boxes)
    bottom, right = max(box.top + box.height for box in boxes), max(box.left + box.width for box in boxes)
    return Box(top, left, bottom - top, right - left)


def covering(size: Size, least: Size) -> Size:
    """The smallest size of the same aspect that covers `least`, rounded down as torchvision does."""
    (height, width), (least_height, least_width) = size, least
    if least_height * width >= least_width * height:
        return least_height, width * least_height // height
    return height * least_width // width, least_width


def resize_image(image: np.ndarray, size: Size, interpolation: str = "bilinear") -> np.ndarray:
    return resample(image, Cut(Box(0, 0, *image.shape[1:]), size, Box(0, 0, *size)), interpolation)


def resample(image: np.ndarray, cut: Cut, interpolation: str, corner: Corner = (0, 0)) -> np.ndarray:
    """The cut's window, as [C, H, W]. Pillow does what the kernel does not.

    Args:
        image: [C, H, W]. It may be any part of the stored image that covers `cut.needed`.
        corner: That part's.
    """
    (box, size, window), (channels, height, width) = cut, image.shape
    needed = cut.needed(interpolation)
    top, left = needed.top - corner[0], needed.left - corner[1]
    if min(top, left) < 0 or top + needed.height > height or left + needed.width > width:
        raise IndexError(f"{cut} does not lie on an image of {image.shape} at {corner}")  # the kernel checks nothing
    box_top, box_left = box.top - corner[0], box.left - corner[1]
    if box[2:] == size:
        return Box(box_top + window.top, box_left + window.left, *window[2:]).of(image)
    suits = image.dtype == np.uint8 and channels in (1, 3, 4) and interpolation != "nearest"
    if not suits or box.height > 100 * box.width:
        whole_box = _padded(Box(top, left, *needed[2:]).of(image), needed, box)
        return window.of(_with_pillow(whole_box, size, interpolation))
    shrinks = box.height - size[0]
    down_first = _PILLOW_CHOOSES_THE_ORDER and shrinks > max(0, 2 * (box.width - size[1]))
    pixels = np.ascontiguousarray(image.transpose(1, 2, 0))
    result = np.empty((window.height, window.width, channels), np.uint8)
    start, stride = pixels.ctypes.data, width * channels
    source = start + box_top * stride + box_left * channels, stride, start + pixels.size
    _compile(channels)(*source, *box[2:], *size, *window[:2], _REACH[interpolation], down_first, result)
    return result.transpose(2, 0, 1)


def _padded(pixels: np.ndarray, inner: Box, outer: Box) -> np.ndarray:
    """The pixels of `inner`, with zeros for the rest of `outer`."""
    if inner == outer:
        return pixels
    padded = np.zeros((len(pixels), outer.height, outer.width), pixels.dtype)
    Box(inner.top - outer.top, inner.left - outer.left, *inner[2:]).of(padded)[:] = pixels
    return padded


def _with_pillow(image: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    def resized(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(PIL.Image.fromarray(pixels).resize(size[::-1], INTERPOLATIONS[interpolation]))

    if len(image) == 3 and image.dtype == np.uint8:
        return resized(image.transpose(1, 2, 0)).transpose(2, 0, 1)
    return np.stack([resized(plane) for plane in image])


@jit
def _weights(stored: int, size: int, first: int, count: int, reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first stored line, the number of lines and their weights, for each of `count` outputs from `first` on."""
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
def _in_groups(starts: np.ndarray, taps: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts, counted from the first, and the weights as [group, tap, pixel, lane], for whole groups of pixels."""
    groups, most = -(-len(starts) // _PIXELS), 0
    for count in taps:
        most = max(most, count)
    offsets, spread = np.empty(groups * _PIXELS, np.int64), np.zeros((groups, most, _PIXELS, _LANES), np.int32)
    for output in range(len(offsets)):
        own = min(output, len(starts) - 1)
        offsets[output] = starts[own] - starts[0]
        for tap in range(taps[own]):
            for lane in range(_LANES):
                spread[output // _PIXELS, tap, output % _PIXELS, lane] = weights[own, tap]
    return offsets, spread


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
        limit: int,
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
        """`corner` is the address that the box's first pixel has or would have. Nothing is read from `limit` on."""
        height, width, _ = result.shape
        rows = _weights(stored_height, resized_height, top, height, reach)
        starts, taps, weights = _weights(stored_width, resized_width, left, width, reach)
        offsets, spread = _in_groups(starts, taps, weights)
        most_taps, target = spread.shape[1], np.int64(result.ctypes.data)
        first_row, last_row = rows[0][0], rows[0][-1] + rows[1][-1]
        corner += starts[0] * channels
        span = (offsets[-1] + taps[-1]) * channels

        lines, read, read_stride = last_row - first_row, corner + first_row * stride, stride
        blended = np.empty(height * span if down_first else 0, np.uint8)
        if down_first:
            lines, read, read_stride = height, np.int64(blended.ctypes.data), span
            limit = int(read + len(blended))
            _down(corner, stride, span, rows, read, span)

        # Loads go past a line's last tap, into bytes that get no weight. The last lines are read from a roomier copy.
        spare = np.empty((offsets[-1] + most_taps) * channels + _LOADED, np.uint8)
        across_stride = len(offsets) * channels
        across = np.empty(lines * across_stride, np.uint8)
        for y in range(lines):
            line = read + y * read_stride
            if line + len(spare) > limit:
                copy_bytes(np.int64(spare.ctypes.data), line, span)
                line = np.int64(spare.ctypes.data)
            for group in range(len(spread)):
                own_offsets = np.int64(offsets.ctypes.data) + group * _PIXELS * 8
                own_weights = np.int64(spread.ctypes.data) + group * most_taps * _PIXELS * _LANES * 4
                write = np.int64(across.ctypes.data) + y * across_stride + group * _PIXELS * channels
                _blend_across(channels, line, own_offsets, own_weights, most_taps, write)

        source, size = np.int64(across.ctypes.data), width * channels
        if down_first:
            for y in range(height):
                copy_bytes(target + y * size, source + y * across_stride, size)
        else:
            _down(source - first_row * across_stride, across_stride, size, rows, target, size)
        _keep_alive((blended, spare, across, offsets, spread))

    return jit(resize, nogil=True, variant=f"_{channels}")


@intrinsic
def _keep_alive(_: Any, arrays: Any) -> Any:
    """numba frees an array after the last use of its name, although its address may still be in use."""
    return types.void(arrays), lambda *_: None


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
def _blend_across(_: Any, channels: Any, line: Any, offsets: Any, weights: Any, taps: Any, write: Any) -> Any:
    """A group of pixels. A vector holds one tap of all, with each pixel in four lanes."""
    step, lanes = channels.literal_value, _PIXELS * _LANES
    wide = ir.VectorType(INDEX, lanes)

    def joined(builder: Any, vectors: list[Any]) -> Any:
        if len(vectors) == 1:
            return vectors[0]
        left, right = joined(builder, vectors[: len(vectors) // 2]), joined(builder, vectors[len(vectors) // 2 :])
        count = 2 * left.type.count
        return builder.shuffle_vector(left, right, ir.VectorType(INDEX, count)(list(range(count))))

    def widened(builder: Any, loaded: Any, tap: int) -> Any:
        """Each value with three zero bytes above it, which takes one shuffle where `zext` would take several."""
        zero = loaded.type.count
        picks = [zero] * zero
        picks[::4] = [lane // _LANES * _LOADED + tap * step + min(lane % _LANES, step - 1) for lane in range(lanes)]
        shuffled = builder.shuffle_vector(loaded, loaded.type([0] * zero), ir.VectorType(INDEX, zero)(picks))
        return builder.bitcast(shuffled, wide)

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _, line, offsets, weights, taps, write = arguments
        number, total = taps.type, cgutils.alloca_once_value(builder, wide([0] * lanes))
        table = builder.inttoptr(offsets, number.as_pointer())
        own_offsets = [builder.load(builder.gep(table, [number(pixel)])) for pixel in range(_PIXELS)]
        with cgutils.for_range_slice(builder, number(0), taps, number(_TAPS)) as (first, _):
            places = [builder.mul(builder.add(offset, first), number(step)) for offset in own_offsets]
            loaded = joined(builder, [load_vector(builder, builder.add(line, each), BYTE, _LOADED) for each in places])
            for tap in range(_TAPS):
                index = builder.add(first, number(tap))
                with builder.if_then(builder.icmp_signed("<", index, taps)):
                    own = load_vector(
                        builder, builder.add(weights, builder.mul(index, number(4 * lanes))), INDEX, lanes
                    )
                    builder.store(
                        builder.add(builder.load(total), builder.mul(widened(builder, loaded, tap), own)), total
                    )
        values = _rounded(builder, builder.load(total))
        _store(builder, pick_lanes(builder, values, [lane for lane in range(lanes) if lane % _LANES < step]), write)

    return types.void(channels, *[types.int64] * 5), generate


def _rounded(builder: Any, totals: Any) -> Any:
    lanes = totals.type.count
    values = builder.ashr(builder.add(totals, totals.type([1 << _BITS - 1] * lanes)), totals.type([_BITS] * lanes))
    for comparison, bound in (("<", totals.type([0] * lanes)), (">", totals.type([255] * lanes))):
        values = builder.select(builder.icmp_signed(comparison, values, bound), bound, values)
    return builder.trunc(values, ir.VectorType(BYTE, lanes))


def _store(builder: Any, vector: Any, address: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)
