"""Packs: sources that are slow to parse, parsed once into flat arrays and then memory-mapped.

A pack is a folder with a manifest and, for each column, a file of rows and a file of offsets. It is
disposable: whatever is wrong with it, it is built again.
"""

import io
import json
import os
import shutil
import weakref
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from feedline.errors import ConfigError, DataError, StorageError, amount
from feedline.storage.cache.building import build_once
from feedline.storage.cache.indexes import CacheDir, cache_root, digest_of
from feedline.storage.cache.items import InUseMark, label, remove_unless_used
from feedline.storage.columns import Column, ColumnStorage
from feedline.storage.containers.folder import look_up
from feedline.storage.containers.remote_folder import RemoteFolder
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage
from feedline.storage.fetching.spans import Span, scanning_threads
from feedline.storage.files import LocalFile
from feedline.util.indices import evenly_spaced
from feedline.util.threads import map_on_threads

MOST_AUTO_PACKED_BYTES = 2**30
"""The limit on the bytes of decoded data, under `pack="auto"`."""

_VERSION = 3
_MANIFEST, _REPLACED = "manifest.json", "replaced"
_BLOCK, _MOST_CHECKED_BLOCKS = 2**18, 64

Parsed = Mapping[str, np.ndarray] | DataError
"""One sample's rows for each column, or what is wrong with the sample."""


class Pack(ColumnStorage):
    """Get one from `open_pack`."""

    def __init__(self, folder: Path, stamp: str) -> None:
        """Raises `OSError`, `ValueError` or `LookupError` unless the folder holds this very pack."""
        self._arguments, self._use = (folder, stamp), InUseMark(folder)
        checksum, body = (folder / _MANIFEST).read_text().split("\n", 1)
        manifest = json.loads(body)
        if (checksum, manifest["stamp"], manifest["files"]) != (digest_of(body), stamp, _own_files(folder)):
            raise ValueError(f"the pack in {folder} is stale or damaged")
        self.size = manifest["size"]
        self.damaged = {int(sample): reason for sample, reason in manifest["damaged"].items()}
        self.columns = {}
        for name, (dtype, shape) in manifest["columns"].items():
            offsets = np.fromfile(folder / f"{name}.offsets", np.int64)
            shape = (int(offsets[-1]), *shape)
            rows = np.memmap(folder / f"{name}.rows", dtype, "r", shape=shape) if all(shape) else np.empty(shape, dtype)
            self.columns[name] = Column(np.asarray(rows), offsets)
        self._files = {name: LocalFile(folder / f"{name}.rows") for name in self.columns}
        weakref.finalize(self, _remove_if_replaced, folder, self._use)

    def spans(self, samples: np.ndarray, names: Iterable[str]) -> list[Span]:
        """Reading them brings the map's pages into the system's cache."""
        spans = []
        for name in self.columns.keys() & names:
            offsets = self.columns[name].offsets
            spans += self.spans_of_rows(name, offsets[samples], offsets[samples + 1] - offsets[samples])
        return spans

    def spans_of_rows(self, name: str, starts: np.ndarray, counts: np.ndarray) -> list[Span]:
        row_bytes = self.columns[name].rows[:1].nbytes
        stretches = zip((starts * row_bytes).tolist(), (counts * row_bytes).tolist(), strict=True)
        return [Span(self._files[name], start, size) for start, size in stretches if size]

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_again, self._arguments


def open_pack(
    kind: str,
    files: Sequence[Entry],
    options: Any,
    parse: Callable[[], Iterable[Parsed]],
    *,
    size: int | None,
    cache_dir: str | os.PathLike | None,
    source: list[Any] | None = None,
    doing: str | None = "Packing",
) -> Pack:
    """The pack of these files, built first if no process has built it yet.

    Args:
        kind: Names the reader and its version. Change it whenever `parse` would give other rows.
        options: All else that shapes the pack, as JSON values.
        parse: Yields `size` samples. If it raises, as it must for a `StorageError`, nothing is kept.
        size: None if only parsing tells.
        source: JSON values that stay the same when files are added or changed, of which the first is what to call
            it. A pack replaces the earlier ones of its source. By default, the files and the options.
        doing: The title of the progress bar. None where `parse` shows its own.
    """
    names = list(map(str, files))
    look_up(file.path for file in files if isinstance(file.storage, RemoteFolder))
    stamp = digest_of([_VERSION, options, names, [file.stamp() for file in files]])
    if not source:
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        source = [names[0] + others, names, options]
    folder = cache_root(cache_dir) / f"{kind}-{digest_of(source)}-{stamp}"

    def write(draft: Path) -> InUseMark:
        draft.mkdir()
        label(draft, str(source[0]))
        use = InUseMark(draft)
        unit = "sample" if size else "chunk"
        with tqdm(parse(), doing, size, unit=unit, delay=2, leave=False, disable=doing is None) as samples:
            _write(draft, samples, stamp)
        return use

    return _as_latest(build_once(folder, partial(_load, folder, stamp), write), folder)


def pack_in_memory(samples: Iterable[Parsed]) -> ColumnStorage:
    """The columns that a pack of these samples would have, with nothing written to disk."""
    written = _write_rows(samples, lambda _: io.BytesIO())
    storage = ColumnStorage()
    storage.size = written.size
    storage.damaged = written.damaged
    storage.columns = {}
    for name, column in written.columns.items():
        offsets = column.offsets(written.size)
        rows = np.ndarray((offsets[-1], *column.row_shape), column.dtype, column.output.getvalue())
        storage.columns[name] = Column(rows, offsets)
    return storage


def _as_latest(pack: Pack, folder: Path) -> Pack:
    """Remove the source's other packs, or leave that to the last process that uses each."""
    for earlier in folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*"):
        if earlier != folder and earlier.suffix != ".draft" and not remove_unless_used(earlier):
            with suppress(OSError):
                (earlier / _REPLACED).touch()
    with suppress(OSError):
        (folder / _REPLACED).unlink()
    return pack


def _remove_if_replaced(folder: Path, use: InUseMark) -> None:
    use.end()
    if (folder / _REPLACED).exists():
        remove_unless_used(folder)


def check_room(size: float, origin: object, cache_dir: CacheDir) -> None:
    """Refuses a pack of about this many bytes if the disk has no room for it."""
    root = cache_root(cache_dir)
    free = shutil.disk_usage(root).free
    if size > free:
        raise ConfigError(
            f"pack=True would write about {amount(size)} for {origin}, and {root} has {amount(free)} free. Set "
            "cache_dir to a folder with room, or set pack=False."
        )


def parse_each(
    read: Callable[[Any], Mapping[str, np.ndarray]], items: Iterable[Any], workers: int
) -> Generator[Parsed]:
    """`read` of each item, on threads, with a damaged sample's `DataError` in its place."""
    return map_on_threads(partial(result_or_damage, read), items, max(workers, scanning_threads()))


def _load(folder: Path, stamp: str) -> Pack | None:
    try:
        return Pack(folder, stamp)
    except (OSError, ValueError, LookupError):
        return None


def _open_again(folder: Path, stamp: str) -> Pack:
    pack = _load(folder, stamp)
    if pack:
        return pack
    raise StorageError(f"The pack in {folder} has vanished or changed while in use. Restart, and it is built again.")


def _write(folder: Path, samples: Iterable[Parsed], stamp: str) -> None:
    with ExitStack() as stack:
        written = _write_rows(samples, lambda name: stack.enter_context((folder / f"{name}.rows").open("wb")))
        for column in written.columns.values():
            column.output.flush()
            os.fsync(column.output.fileno())
    for name, column in written.columns.items():
        (folder / f"{name}.offsets").write_bytes(column.offsets(written.size).tobytes())
    types = {name: (column.dtype.str, column.row_shape) for name, column in written.columns.items()}
    manifest = {"stamp": stamp, "size": written.size, "columns": types, "damaged": written.damaged}
    body = json.dumps({**manifest, "files": _own_files(folder)})
    (folder / _MANIFEST).write_text(f"{digest_of(body)}\n{body}")


class _WrittenColumn(NamedTuple):
    """A column while it is written."""

    output: Any
    dtype: np.dtype
    row_shape: tuple[int, ...]
    counts: dict[int, int]
    """The number of rows of each sample that has any."""

    def offsets(self, size: int) -> np.ndarray:
        steps = np.zeros(size + 1, np.int64)
        steps[1:][list(self.counts)] = list(self.counts.values())
        return steps.cumsum()


class _Written(NamedTuple):
    """What writing a pack has given."""

    size: int
    columns: dict[str, _WrittenColumn]
    damaged: dict[int, str]


def _write_rows(samples: Iterable[Parsed], open_column: Callable[[str], BinaryIO]) -> _Written:
    """Each column must keep one dtype and row shape. A sample may leave columns out."""
    columns: dict[str, _WrittenColumn] = {}
    damaged = {}
    number = -1
    for number, sample in enumerate(samples):
        if isinstance(sample, DataError):
            damaged[number] = str(sample)
            continue
        for name, rows in sample.items():
            if name not in columns:
                columns[name] = _WrittenColumn(open_column(name), rows.dtype, rows.shape[1:], {})
            column = columns[name]
            if (column.dtype, column.row_shape) != (rows.dtype, rows.shape[1:]):
                raise DataError(
                    f"Sample {number} has '{name}' rows of {rows.dtype} {rows.shape[1:]}, and earlier samples "
                    f"have {column.dtype} {column.row_shape}. All must agree."
                )
            column.output.write(np.ascontiguousarray(rows).reshape(-1).data)
            column.counts[number] = len(rows)
    return _Written(number + 1, columns, damaged)


def _own_files(folder: Path) -> dict[str, list[Any]]:
    files = (file for file in folder.iterdir() if file.suffix in (".rows", ".offsets"))
    return {file.name: [_status(file), _checksum(file)] for file in files}


def _checksum(file: Path) -> int:
    """A checksum of all offsets, which kernels trust. Large rows are sampled, so that opening stays quick."""
    blocks, checksum = -(-file.stat().st_size // _BLOCK), 0
    with file.open("rb") as stream:
        for block in evenly_spaced(blocks, blocks if file.suffix == ".offsets" else _MOST_CHECKED_BLOCKS):
            stream.seek(block * _BLOCK)
            checksum = zlib.crc32(stream.read(_BLOCK), checksum)
    return checksum


def _status(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]
