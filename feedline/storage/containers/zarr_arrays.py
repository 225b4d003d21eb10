"""Zarr arrays in any storage. Feedline fetches the chunks, and the zarr package decodes them."""

import json
import posixpath
from collections.abc import Iterator
from functools import cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from feedline.errors import DecodeError, StorageError
from feedline.storage.arrays import MOST_READ_BYTES, ChunkedArray, StoredArray, check_search
from feedline.storage.base import FILE, Buffer
from feedline.storage.containers.zarr_chunks import unpacks_beyond
from feedline.storage.entries import Entry
from feedline.storage.failures import container_damage
from feedline.storage.fetching.spans import Span
from feedline.storage.limits import check_unpacked
from feedline.util.extras import import_extra

_HEADERS = (".zarray", "zarr.json")  # of formats 2 and 3
_MOST_HEADER_BYTES, _MOST_CHUNKS_A_ROW = 2**24, 4096
_PICTURE_CODECS = tuple(f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp"))
_COMPRESSORS = {"blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma"}
_WIDEST_FILTER, _LEAST_CHECKED_BYTES = 8, 2**24
_CHECKSUMS = ("crc32", "crc32c", "adler32", "fletcher32", "sharding_indexed")  # a shard ends in its index
# Named one by one, as numcodecs also has a codec that unpickles, and other packages can add more.
_CODECS = {
    *_COMPRESSORS,
    *("shuffle", "delta", "quantize", "bitround", "fixedscaleoffset", "bytes", "transpose"),
    *_CHECKSUMS,
    *_PICTURE_CODECS,
}


def find_arrays(group: Entry) -> dict[str, Entry]:
    """The folder of each array at any depth, by its path below the group."""
    found, waiting, visited = {}, [group], 0
    while waiting:
        for child in (each for each in waiting.pop().children() if each.is_folder):
            name = child.name_below(group)
            visited += 1
            check_search(name.count("/"), visited)
            if is_array(child):
                found[name] = child
            elif (child / ".zgroup").is_file or (child / "zarr.json").is_file or not _holds_chunks(child):
                waiting.append(child)
            else:
                raise _lost_header(name)
    return dict(sorted(found.items()))


def is_array(folder: Entry) -> bool:
    if (folder / ".zarray").is_file:
        return True
    header = folder / "zarr.json"
    return header.is_file and _parsed(header.read(_MOST_HEADER_BYTES)).get("node_type") == "array"


class ZarrArray(ChunkedArray):
    """One Zarr array."""

    def __init__(self, folder: Entry) -> None:
        if not is_array(folder):
            raise _lost_header(folder.name)
        self.folder, self._name = folder, folder.name
        self.header = next(folder / name for name in _HEADERS if (folder / name).is_file)
        self._header_bytes = bytes(self.header.read(_MOST_HEADER_BYTES))
        self._codecs = set(_codec_names(_parsed(self._header_bytes)))
        unknown = self._codecs - _CODECS
        if unknown:
            raise DecodeError(
                f"its {self._name!r} needs the codec {min(unknown)!r}, and only codecs for plain numbers and pictures "
                "are run"
            )
        with container_damage(f"the header of its {self._name!r} is damaged"):
            array = self._opened({})
            self._chunk, self._metadata = array.shards or array.chunks, array.metadata
            self._grid = [-(-size // side) for size, side in zip(array.shape, self._chunk, strict=True)]
            chunk_rows = self._chunk[0] if self._chunk else 1
            self.stored = StoredArray(array.shape, np.dtype(array.dtype), chunk_rows)
        if prod(self._grid[1:]) > _MOST_CHUNKS_A_ROW or prod(self._chunk) * array.dtype.itemsize > MOST_READ_BYTES:
            raise DecodeError(
                f"its {self._name!r} has chunks of {self._chunk}, beyond the limit of {MOST_READ_BYTES:,} bytes each "
                f"or of {_MOST_CHUNKS_A_ROW:,} to a row"
            )

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
        self.stored.check_read(self._name, len(rows))
        chunks = {name: self._fetch(name) for name in self._chunks_of(rows)}
        present = {name: content for name, content in chunks.items() if content is not None}
        cut = next(filter(lambda name: self._is_cut(present[name]), present), None)
        if cut:
            raise DecodeError(f"the chunk {cut} of its {self._name!r} is cut or damaged")
        for name, content in present.items():
            self._check_unpacked(name, content)
        with container_damage(f"a chunk of its {self._name!r} is damaged"):
            array = self._opened(present)
            values = array[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else array.oindex[rows]
        return values, [name for name in chunks if name not in present]

    def spans(self, rows: np.ndarray) -> list[Span]:
        return [span for name in self._chunks_of(rows) for span in self._file(name).spans()]

    def _check_unpacked(self, name: str, chunk: Buffer) -> None:
        size = prod(self._chunk) * self.stored.dtype.itemsize
        check_unpacked(f"a chunk {name} of {self._name!r}", size, len(chunk))
        most_bytes = _WIDEST_FILTER * size + _LEAST_CHECKED_BYTES
        if "sharding_indexed" not in self._codecs and unpacks_beyond(chunk, self._outer_codecs(), most_bytes):
            raise DecodeError(f"the chunk {name} of its {self._name!r} is damaged, and unpacks to more than it holds")

    def _outer_codecs(self) -> set[str]:
        """The compressors, less those that have no mark, unless the chunk is sure to start with their header."""
        compressors = self._codecs & _COMPRESSORS
        is_plain = len(compressors) == 1 and self._codecs.isdisjoint({"crc32", "adler32"})  # which come first
        return compressors if is_plain else compressors - {"blosc", "lz4"}

    def _is_cut(self, chunk: Buffer) -> bool:
        """Whether a chunk is cut, for the two codecs that do not notice:

        Blosc reads past the end, and JPEG fills in grey.
        """
        if not self._codecs.isdisjoint(_CHECKSUMS):
            return False
        if "blosc" in self._codecs:
            return len(chunk) < 16 or int.from_bytes(chunk[12:16], "little") != len(chunk)
        return self._codecs == {"imagecodecs_jpeg"} and chunk[-2:] != b"\xff\xd9"

    def _chunks_of(self, rows: np.ndarray) -> Iterator[str]:
        places = product(np.unique(rows // self._chunk[0]).tolist(), *map(range, self._grid[1:]))
        return map(self._metadata.encode_chunk_key, places)

    def _file(self, name: str) -> Entry:
        return Entry(self.folder.storage, posixpath.join(self.folder.key, name), FILE)

    def _fetch(self, name: str) -> Buffer | None:
        """A chunk's bytes, or None if it is absent.

        Asking that only after a failure saves a server one request for each.
        """
        try:
            return self._file(name).read()
        except StorageError:
            if (self.folder / name).exists or not (self.folder / self.header.name).exists:
                raise
        return None

    def _opened(self, chunks: dict[str, Buffer]) -> Any:
        zarr = import_extra("zarr", extra="trajectories")
        if not self._codecs.isdisjoint(_PICTURE_CODECS):
            _register_picture_codecs()
        as_buffer = import_extra("zarr.buffer.cpu", extra="trajectories").Buffer.from_bytes
        store = {name: as_buffer(each) for name, each in (chunks | {self.header.name: self._header_bytes}).items()}
        return zarr.open_array(store, mode="r", zarr_format=2 + _HEADERS.index(self.header.name))


@cache
def _register_picture_codecs() -> None:
    import_extra("imagecodecs.numcodecs", extra="trajectories").register_codecs(_PICTURE_CODECS, verbose=False)


def _parsed(header: Buffer) -> dict[str, Any]:
    with container_damage("it has a damaged Zarr header"):
        return dict(json.loads(bytes(header)))


def _codec_names(header: dict[str, Any]) -> Iterator[str]:
    """Format 3 nests the codecs of shards, and may take numcodecs' under a prefix."""
    waiting = [header.get(part) for part in ("compressor", "filters", "codecs", "index_codecs")]
    while waiting:
        codec = waiting.pop()
        if isinstance(codec, list):
            waiting += codec
        elif isinstance(codec, dict):
            yield from (str(codec[field]).removeprefix("numcodecs.") for field in ("id", "name") if field in codec)
            options = codec.get("configuration")
            if isinstance(options, dict):
                waiting += [options.get("codecs"), options.get("index_codecs"), options.get("id")]
        elif codec is not None:
            yield str(codec)


def _lost_header(name: str) -> DecodeError:
    return DecodeError(f"its array {name!r} has lost its hidden file .zarray, as happens in a copy by *")


def _holds_chunks(folder: Entry) -> bool:
    return any(name.replace(".", "").isdecimal() for name in folder.names())
