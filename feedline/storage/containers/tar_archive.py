"""Tar files, read in place. A compressed one cannot be read at random, so it is unpacked into the cache folder."""

import bz2
import gzip
import lzma
import os
import posixpath
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, cast

from lightning.pytorch.utilities import rank_zero_info

from feedline.errors import DataError, DecodeError, StorageError, UnsupportedError, amount
from feedline.storage.cache.building import build_once
from feedline.storage.cache.indexes import cache_root, digest_of
from feedline.storage.containers.archives import Archive, Member, key_of, within_limit
from feedline.storage.entries import MOST_FILE_BYTES
from feedline.storage.failures import retried
from feedline.storage.fetching.spans import Span
from feedline.storage.files import CachedFile, File, RemoteFile

SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MOST_UNPACKED_BYTES, MOST_RATIO = 2**36, 200
"""The limits for a compressed tar. The second holds from 1 GiB on: media hardly compress, and a bomb does a
thousandfold."""

_UNPACKERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},  # with a block's mark, as a name may start so
}
_PIECE, _MOST_HEADER_BYTES, _MAGIC_BYTES = 2**20, 2**24, 10

Peek = Callable[[bytes, tuple[int, ...], Callable[[], bytes]], None]


class TarArchive(Archive):
    """A place is a size and an offset."""

    suffixes = SUFFIXES
    _plain: File | None = None

    def members(self, within: tuple[int, ...] | None = None, peek: Peek | None = None) -> list[Member]:
        """Or those of the tar that is the member at the place `within`. A link stands for the file that it names.

        Args:
            peek: Gets each file's key and place while the scan is there, and a function that reads it.
        """
        size, start = within or (self.plain.size, 0)
        found: list[tuple[bytes, Any]] = []
        with self.plain.open(scanning=True) as file:
            for member in within_limit(_headers(file, start, start + size), self.path):
                if member.issparse():
                    raise UnsupportedError(f"its member {member.name} is sparse, so pack it again without --sparse")
                if member.isreg():
                    found.append((key_of(member.name, self.path), (member.size, member.offset_data)))
                    if peek:
                        peek(*found[-1], partial(file.read, member.size))
                elif member.islnk() or member.issym():
                    folder = posixpath.dirname(member.name) if member.issym() else ""
                    found.append((key_of(member.name, self.path), posixpath.join(folder, member.linkname)))
        return self._with_links_followed(found) if any(isinstance(place, str) for _, place in found) else found

    def first_keys(self) -> list[bytes]:
        """The keys of up to 200 members, and of fewer where they are large."""
        with self.plain.open(scanning=True) as file:
            first = enumerate(islice(_headers(file, 0, self.plain.size), 200))
            near = takewhile(lambda found: found[0] < 8 or found[1].offset_data < 3 * _PIECE, first)
            return [key_of(member.name, self.path) for _, member in near if not member.isdir()]

    def open_at_random(self, key: bytes) -> BinaryIO:
        place = self._place_of(key)
        if place is None:
            raise FileNotFoundError
        return self.plain.stretch(place[1], place[0])

    def span_at(self, *place: int) -> Span:
        size, start = place
        return Span(self.plain, start, size)

    def unpack(self, *place: int) -> bytes:
        size, start = place
        if size > MOST_FILE_BYTES:
            raise UnsupportedError(f"a member above the limit of {MOST_FILE_BYTES:,} bytes")
        return self.plain.read(start, size)

    def _with_links_followed(self, found: list[tuple[bytes, Any]]) -> list[Member]:
        places = dict(found)

        def followed(key: bytes, place: Any) -> tuple[int, ...]:
            for _ in range(40):  # as deep as Linux follows them
                if not isinstance(place, str):
                    break
                place = places.get(os.fsencode(posixpath.normpath(place)))
            if not isinstance(place, tuple):
                raise DataError(
                    f"{self.describe(key)} is a link to no file in the archive. Pack it again with tar --dereference."
                )
            return place

        return [(key, followed(key, place)) for key, place in found]

    @property
    def plain(self) -> File:
        if self._plain is None:  # not a cached_property, whose lock all shards would share
            self._plain = self._unpacked() if self._is_compressed() else self.file
        return self._plain

    def _is_compressed(self) -> bool:
        """Whether it is compressed. Its name tells, where its first bytes cannot be read alone."""
        if isinstance(self.file, RemoteFile) and not self.file.serves_ranges and self.path.suffix.lower() != ".tar":
            return True
        return _unpacker_for(self.file.read(0, min(self.file.size, _MAGIC_BYTES))) is not None

    @contextmanager
    def _packed(self, folder: Path) -> Iterator[BinaryIO]:
        if isinstance(self.file, RemoteFile) and not self.file.serves_ranges:
            with tempfile.TemporaryFile(dir=folder) as copy:
                self.file.download(copy)
                copy.seek(0)
                yield copy
        else:
            with retried(self.path, partial(self.file.hold, scanning=True)) as stream:
                yield stream

    def _unpacked(self) -> File:
        root = cache_root(self.cache_dir)
        file = root / f"unpacked-{digest_of(str(self.path))}-{digest_of(self.version)}.tar"

        def write(draft: Path) -> None:
            if self.file.size > _PIECE:
                rank_zero_info(f"Feedline: unpacking {self.path}, of {amount(self.file.size)}, into {root}.")
            with self._packed(draft.parent) as packed, draft.open("wb") as output:
                unpacker = _unpacker_for(packed.read(_MAGIC_BYTES))
                packed.seek(0)
                output.writelines(self._pieces(unpacker(packed) if unpacker else packed))

        return build_once(file, lambda: CachedFile(file) if file.exists() else None, write)

    def _pieces(self, stream: BinaryIO) -> Iterator[bytes]:
        most = min(max(MOST_RATIO * self.file.size, 2**30), MOST_UNPACKED_BYTES)
        try:
            while piece := stream.read(_PIECE):
                if stream.tell() > most:
                    raise UnsupportedError(f"it unpacks to more than {amount(most)}, the limit for a file of its size")
                yield piece
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, StorageError):
                raise
            raise DecodeError(f"it is cut or damaged ({error})") from error


def _unpacker_for(start: bytes) -> Callable[..., Any] | None:
    return next((each for magic, each in _UNPACKERS.items() if start.startswith(magic)), None)


class _HeaderReader:
    """The file as tarfile gets it, which reads a long name or a pax record at whatever size that declares."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MOST_HEADER_BYTES:
            raise DecodeError(f"it has a header above the limit of {_MOST_HEADER_BYTES:,} bytes")
        return self._file.read(size)


def _headers(file: BinaryIO, start: int, end: int) -> Iterator[tarfile.TarInfo]:
    """tarfile takes a cut or a damaged header for the end, so the end is checked here."""
    file.seek(start)
    try:
        with tarfile.open(fileobj=cast(BinaryIO, _HeaderReader(file)), mode="r:") as archive:
            while member := archive.next():
                stored_bytes = member.size if member.isreg() else 0
                if member.size < 0 or member.offset_data + stored_bytes > end:
                    raise DecodeError(f"it is cut within its member {member.name}")
                archive.members.clear()  # type: ignore[attr-defined]
                yield member
            last = archive.offset
            file.seek(last)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        if isinstance(error, DecodeError | DataError):
            raise
        raise DecodeError(f"it is cut, damaged or no tar ({error})") from error
    rest = file.read(max(min(end - last, _PIECE), 0))
    if len(rest) < tarfile.BLOCKSIZE:
        raise DecodeError(f"it is cut after {end - start:,} bytes, where a tar's end would be")
    if rest.strip(b"\0") or end - last > 16 * _PIECE:
        raise DecodeError(f"it has a damaged header or a second archive at byte {last - start:,}")
