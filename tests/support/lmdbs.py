"""Databases written byte by byte from the formats' descriptions."""

import gc
import io
import struct

import lmdb
import numpy as np
from PIL import Image


def varint(number):
    number %= 2**64
    encoded = b""
    while number > 127:
        encoded += bytes([number & 127 | 128])
        number >>= 7
    return encoded + bytes([number])


def number_field(field, number):
    return varint(field << 3) + varint(number)


def bytes_field(field, content):
    return varint(field << 3 | 2) + varint(len(content)) + content


def datum_fields(image, label=None):
    """`image` is [C, H, W] uint8 or float32, or the bytes of a file."""
    if isinstance(image, bytes):
        fields = [bytes_field(4, image), number_field(7, 1)]
    else:
        fields = [number_field(field, size) for field, size in enumerate(image.shape, start=1)]
        if image.dtype == np.uint8:
            fields.append(bytes_field(4, image.tobytes()))
        else:
            fields.append(b"".join(b"\x35" + struct.pack("<f", value) for value in image.flat))
    return fields if label is None else [*fields, number_field(5, label)]


def datum(image, label=None):
    return b"".join(datum_fields(image, label))


def write_entries(path, entries, **options):
    with lmdb.open(str(path), map_size=2**30, lock=False, **options) as database, database.begin(write=True) as writer:
        for key, value in dict(entries).items():
            writer.put(key, value)
    return path


def write_datums(path, images, labels=None, key=b"%08d"):
    labels = range(len(images)) if labels is None else labels
    return write_entries(path, {key % n: datum(*record) for n, record in enumerate(zip(images, labels, strict=True))})


def random_images(count, shape=(3, 8, 8), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def image_file(pixels, format="PNG", mode=None, **options):
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    file = io.BytesIO()
    image.convert(mode).save(file, format, **options)
    return file.getvalue()


def pillow_pixels(file, mode="RGB"):
    image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file).convert(mode)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def read_entries(path):
    gc.collect()  # an earlier test's Trainer may still hold the database open
    with lmdb.open(str(path), readonly=True, lock=False) as database, database.begin() as reader:
        return dict(reader.cursor())
