"""A pack of images: each decoded once, at its stored size."""

import zlib
from functools import partial

import numpy as np

from feedline.codecs.image_formats import unreadable_images
from feedline.codecs.rasters import has_deep_extra
from feedline.datamodules.images.decoding import DecodedImages
from feedline.storage.cache.packs import Pack, parse_each
from feedline.storage.cache.policy import Packing


def pack_images(images: DecodedImages, packing: Packing, workers: int) -> Pack | None:
    """The pack of these images. None where the policy wants none, or the pixels are stored raw."""
    pixels = np.prod(list(images.probed_sizes.values()), axis=1).mean()
    pixel_bytes = images.channels * images.depth.dtype.itemsize
    decoded_bytes = float(pixels) * pixel_bytes * len(images)  # an estimate, from the images that were probed
    if images.has_raw_pixels or not packing.wants(decoded_bytes):
        return None
    records, parse = images.records, partial(parse_each, partial(_rows, images), range(len(images)), workers)
    probed = images.probed_sizes if images.database else ()  # for a read_record that has changed
    decoded = [zlib.crc32(images.decode(index).pixels.tobytes()) for index in probed]
    names = zlib.crc32(records.names.concatenated().encode(errors="surrogatepass"))
    state = [records.main.stamp(), names, sorted(records.flaws), decoded, sorted(unreadable_images()), has_deep_extra()]
    state.append(images.given_channels)  # which decides whether a colour image among grey ones is an error
    source = [records.origin, records.split_name, records.layout, images.channels, images.bgr, images.exif]
    return packing.open("images-2", [], state, parse, size=len(images), source=source, decoded_bytes=decoded_bytes)


def _rows(images: DecodedImages, index: int) -> dict[str, np.ndarray]:
    """Pixels of any type lie in one column as their bytes, as a deep file may come among others."""
    record = images.decode(index)
    pixels = np.ascontiguousarray(record.pixels.transpose(1, 2, 0))
    return {"pixels": pixels.reshape(-1).view(np.uint8), "shape": np.array([*pixels.shape, record.depth])}
