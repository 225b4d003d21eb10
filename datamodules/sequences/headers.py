"""Each recording's length, rate and channels, read once and kept in an index."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from feedline.codecs.audio_parts import AudioHeader
from feedline.errors import DataError
from feedline.storage.cache.indexes import CacheDir, Index, as_bytes, from_bytes, kept_index
from feedline.storage.failures import result_or_damage
from feedline.storage.indexing import map_on_cores

HEADER = np.dtype([("frames", "i8"), ("rate", "i4"), ("channels", "i4"), ("is_int16", "?"), ("seeks", "?")])
"""A `AudioHeader`. Where `frames` is -1, nobody has read it, and the rest is that of the other recordings."""


class Headers(NamedTuple):
    """The recordings' headers, and what is wrong with those that have none."""

    values: np.ndarray
    damaged: dict[int, str]


def decoders() -> list[str]:
    """Lengths, and what counts as damaged, depend on these. A number tells a change in how one is used."""
    return ["libsndfile", "FFmpeg 2"] if find_spec("av") else ["libsndfile"]


def read_headers(read: Callable[[int], AudioHeader], originals: np.ndarray, workers: int) -> Headers:
    """The header of each of `originals`, which are numbers for `read`, and may repeat."""
    distinct, places = np.unique(originals, return_inverse=True)
    values, reasons = np.zeros(len(distinct), HEADER), {}
    headers = map_on_cores(partial(result_or_damage, read), distinct.tolist(), workers)
    with closing(headers), tqdm(headers, "Reading lengths", len(distinct), unit="file", delay=2, leave=False) as shown:
        for place, found in enumerate(shown):
            if isinstance(found, DataError):
                reasons[place] = str(found)
            else:
                values[place] = tuple(found)
    return Headers(values[places], {int(n): reasons[places[n]] for n in np.flatnonzero(np.isin(places, list(reasons)))})


def kept_headers(identity: list[Any], stamp: str, read: Callable[[], Headers], cache_dir: CacheDir) -> Headers:
    def build() -> tuple[Index, bool]:
        values, damaged = read()
        return {"values": values, "damaged": as_bytes(list(damaged.items())), "stamp": as_bytes(current)}, True

    current = [stamp, decoders()]
    index = kept_index("lengths", identity, build, lambda kept: from_bytes(kept["stamp"]) == current, cache_dir)
    return Headers(index["values"], dict(from_bytes(index["damaged"])))
