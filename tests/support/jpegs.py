"""JPEG files of every kind, and a fuzzer that holds their parts against the whole decode."""

import random
from collections import Counter
from functools import cache
from itertools import product

import numpy as np
import simplejpeg
import xxhash
from PIL import Image

from feedline.codecs import decode_image
from feedline.codecs.jpeg import parts
from feedline.codecs.jpeg.header import read_header
from feedline.kernels.resampling import Box
from support.pictures import encoded, picture

SAMPLINGS = ("444", "422", "420", "440", "grey")


def jpeg(number, size, sampling="420", **options):
    """Flat on the left and noisy on the right, so that it has the shortest codes and the longest."""
    pixels = picture(number, size).copy()
    third = size[1] // 3
    pixels[:, :third] = pixels[::8, :1].repeat(8, 0)[: size[0]]
    pixels[:, size[1] - third :] = np.random.default_rng(number).integers(0, 256, (size[0], third, 3))
    if sampling in ("440", "411"):  # which Pillow does not write
        return simplejpeg.encode_jpeg(pixels, options.get("quality", 90), colorsubsampling=sampling)
    if sampling == "grey":
        return encoded(Image.fromarray(pixels).convert("L"), "JPEG", **options)
    return encoded(pixels, "JPEG", subsampling=":".join(sampling), **options)


@cache
def specimens():
    restarts = ({}, {"restart_marker_rows": 1}, {"restart_marker_blocks": 3})
    kinds = product(SAMPLINGS, (30, 90, 100), (False, True), restarts)
    sizes = np.random.default_rng(0).integers(17, 80, (100, 2)).tolist()
    return [
        jpeg(number, sizes[number], sampling, quality=quality, optimize=optimize, **restart)
        for number, (sampling, quality, optimize, restart) in enumerate(kinds)
    ]


def serve_small_files(assign=setattr):
    """Small files are quick to test, and their marks come closer together than a photograph's."""
    assign(parts, "LEAST_BYTES", 0)
    assign(parts, "_MOST_SHARE", 1)
    assign(parts, "_BYTES_A_MARK", 150)


def random_box(size, generator):
    (top, bottom), (left, right) = (sorted(generator.sample(range(side + 1), 2)) for side in size)
    return Box(top, left, bottom - top, right - left)


def assert_same_pixels(part, box, whole):
    inner = Box(box.top - part.corner[0], box.left - part.corner[1], box.height, box.width)
    assert part.size == whole.shape[:2] and min(inner) >= 0
    assert np.array_equal(inner.of(part.pixels.transpose(2, 0, 1)), box.of(whole.transpose(2, 0, 1)))


def mutated(content, generator, start=0, stop=None):
    changed = bytearray(content)
    for _ in range(generator.choice([1, 1, 1, 2, 5])):
        if not changed:
            break
        at = min(generator.randrange(start, stop or len(content)), len(changed) - 1)
        kind = generator.randrange(10)
        if kind < 5:
            changed[at] ^= 1 << generator.randrange(8)
        elif kind < 7:
            changed[at] = generator.choice([0, 1, 0x11, 0x22, 0xFF, generator.randrange(256)])
        elif kind == 7:
            del changed[at : at + generator.choice([1, 2, 30, len(content)])]
        elif kind == 8:
            changed[at:at] = generator.choice([b"\0", b"\xff", b"\xff\0", b"\xff\xd0", b"\xff\xd9", content[at:][:40]])
        else:
            changed[at : at + 2] = bytes([0xFF, generator.randrange(0xC0, 0x100)])
    return bytes(changed)


def fuzz(count, seed):
    """Whenever a part is served, the whole decode succeeds and has its pixels. Counts the parts by the mutation."""
    generator, served = random.Random(seed), Counter()
    sound = [(each, parts.decode_part(each, 3, False, lambda _: Box(0, 0, 1, 1)).marks) for each in specimens()]
    for number in range(count):
        original, marks = generator.choice(sound)
        data_offset = read_header(original).data_offset
        where = generator.choice(["header", "codes"])
        content = mutated(original, generator, *((0, data_offset) if where == "header" else (data_offset, None)))
        served[where] += _try(content, generator.choice([b"", marks]), generator)
        if number % 4 == 0:
            served["marks"] += _try(original, mutated(marks, generator), generator)
        if number % 4 == 1:
            _try_forged(generator.choice([original, content]), marks, generator)
    return served


def _try(content, marks, generator):
    channels, bgr, boxes = generator.choice([None, 1, 3]), generator.random() < 0.5, []

    def box_of(size):
        boxes.append(random_box(size, generator))
        return boxes[0]

    part = parts.decode_part(content, channels, bgr, box_of, marks)
    if part is not None:
        assert_same_pixels(part, boxes[0], decode_image(content, channels, bgr))
    return part is not None


def _try_forged(content, marks, generator):
    """Wrong marks under a true seal may give any pixels, but no access outside an array."""
    forged = mutated(marks[8:], generator).ljust(len(marks) - 8, b"\xff")[: len(marks) - 8]
    seal = xxhash.xxh3_64_digest(forged, seed=xxhash.xxh3_64_intdigest(content, seed=parts.MARKS_VERSION))
    parts.decode_part(content, 3, False, lambda size: random_box(size, generator), seal + forged)
