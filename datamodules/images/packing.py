"""`pack=True`: every image decoded once, at its stored size."""

import zlib
from collections.abc import Iterator
from functools import partial

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from feedline.datamodules.images.records import ImageRecords
from feedline.errors import amount
from feedline.storage.cache.indexes import CacheDir, cache_root
from feedline.storage.cache.packs import MOST_AUTO_PACKED_BYTES, Pack, Parsed, check_room, open_pack, parse_each


def pack_images(records: ImageRecords, cache_dir: CacheDir, workers: int) -> Pack:
    def parse() -> Iterator[Parsed]:
        root = cache_root(cache_dir)
        check_room(size := _decoded_bytes(records), records.origin, cache_dir)
        rank_zero_info(f"Feedline: packing {len(records):,} images into about {amount(size)} in {root}.")
        return parse_each(partial(_rows, records), range(len(records)), workers)

    probed = records.probed_sizes if records.database else ()  # for a read_record that has changed
    decoded = [zlib.crc32(records.decode(index).pixels.tobytes()) for index in probed]
    options = [records.fingerprint, records.channels, records.bgr, sorted(records.collection.flaws), decoded]
    collection = records.collection
    files = list(collection.files())
    source = [records.origin, collection.part, collection.layout, records.channels, records.bgr]
    return open_pack("images-1", files, options, parse, size=len(records), cache_dir=cache_dir, source=source)


def is_small(records: ImageRecords) -> bool:
    return _decoded_bytes(records) <= MOST_AUTO_PACKED_BYTES


def _decoded_bytes(records: ImageRecords) -> float:
    """An estimate, from the images that were probed."""
    return float(np.prod(list(records.probed_sizes.values()), axis=1).mean()) * records.channels * len(records)


def _rows(records: ImageRecords, index: int) -> dict[str, np.ndarray]:
    pixels = records.decode(index).pixels.transpose(1, 2, 0)
    return {"pixels": pixels.reshape(-1), "shape": np.array(pixels.shape)}
