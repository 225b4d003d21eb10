"""Images in an LMDB, in a layout that Feedline knows or one that the user reads."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import filterfalse
from numbers import Integral
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.datamodules.images.formats.database_layouts import CAFFE, READABLE, DatabaseLayout, Stored, find_layout
from feedline.errors import ConfigError, DataError, DecodeError, listed
from feedline.layouts.files import Files
from feedline.layouts.records import Records
from feedline.layouts.vocabulary import read_classes_file
from feedline.storage.base import FILE, Storage
from feedline.storage.cache.indexes import digest_of
from feedline.storage.databases import open_database
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import Span
from feedline.util.indices import evenly_spaced
from feedline.util.texts import FlatTexts

ReadRecord = Callable[[bytes, bytes], Any]

_PROBED = 64
_NUMBERS = re.compile(rb"[0-9a-fA-F]*\d[0-9a-fA-F]*")
_COMPANION = re.compile(rb"(?<![a-z])(mask|label|seg|segmentation|depth|gt)(s|_?map)?(?![a-z])", re.IGNORECASE)
_BGR_WRITER_KEY = re.compile(rb"\d{8}_.+", re.DOTALL)  # convert_imageset and NVIDIA DIGITS


class DatabaseImages(Files):
    """A record is an image file or raw pixels, and may hold its own label."""

    def __init__(self, path: Any, database: str | None = None, read_record: ReadRecord | None = None) -> None:
        self.storage, self._name = open_database(path, database), database or ""
        self.origin, self.read_record = str(self.storage.path), read_record
        self._layout, self.keys = _users_layout(self.storage, read_record) if read_record else find_layout(self.storage)
        self.layout, self.has_labels = self._layout.name, self._layout.has_labels
        self.classes = read_classes_file(self.storage.path)
        """The classes that `feedline convert` has noted."""

    def records(self) -> Records:
        if not len(self.keys):
            raise DataError(f"{self.origin} lists no samples. Write it again.")
        return Records(
            origin=self.origin, layout=self.layout, names=self.keys, files={"image": self}, split_name=self._name
        )

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, row: int) -> Encoded:
        """The value as it is stored."""
        return self.storage.read(self.keys.raw(row)) or b""

    def record(self, row: int) -> Stored:
        return self._layout.read(self.storage, self.keys.raw(row))

    def label(self, row: int) -> Any:
        """A Datum's label is found without its pixels."""
        storage = self.storage.for_glances() if self._layout is CAFFE else self.storage
        return self._layout.read(storage, self.keys.raw(row))[1]

    def spans(self, row: int) -> list[Span]:
        return [span for key in self._layout.entries(self.keys.raw(row)) for span in self.storage.spans(key)]

    def stamp(self) -> str:
        return digest_of([self.origin, Entry(self.storage, "", FILE).stamp()])

    def places(self, rows: np.ndarray) -> np.ndarray:
        return rows ^ hash((self.storage.identity(b""), self._name))

    def describe(self, row: int) -> str:
        return f"{self.origin}: record {row} (key {self.keys.raw(row).decode(errors='backslashreplace')!r})"

    def keys_suggest_bgr(self) -> bool:
        return _BGR_WRITER_KEY.fullmatch(self.keys.raw(0)) is not None

    def advice_for(self, index: int) -> str:
        if self.read_record:
            return "Check read_record, or set on_error='skip' to leave such records out."
        others = {
            _shape(self.keys.raw(other)) for other in evenly_spaced(len(self.keys), _PROBED).tolist() if other != index
        }
        if len(others) == 1 and _shape(self.keys.raw(index)) not in others:
            return "By its key it is a note and no sample. Set on_error='skip', or give read_record."
        return "Restore the database, or set on_error='skip' to leave damaged records out."

    def check_layout(self, sound: list[int], failed: dict[int, DecodeError]) -> None:
        """Damage does not follow the keys. Where all records under one kind of key fail, they are something else."""
        shapes = {_shape(self.keys.raw(index)) for index in sound}
        foreign = [index for index in failed if _shape(self.keys.raw(index)) not in shapes]
        by_kind = len(shapes) <= 2 and len(foreign) >= max(2, len(sound) // 4) and len(foreign) == len(failed)
        if not self.read_record and (
            (len(failed) > 1 and not sound) or (by_kind and len({_shape(self.keys.raw(n)) for n in foreign}) <= 3)
        ):
            raise DataError(
                f"{self.origin} seems to be in another layout than {self.layout}: under keys such as "
                f"{self.keys.raw(foreign[0])!r} it holds {failed[foreign[0]]}. {READABLE}"
            )
        if not self.has_labels and 0 < sum(bool(_COMPANION.search(each)) for each in shapes) < len(shapes) <= 4:
            raise DataError(
                f"The keys of {self.origin} ({listed(each.decode('latin1') for each in sorted(shapes))}) suggest "
                "images with companions, which would each be read as a sample. Give read_record, which returns "
                "{'image': value} for a sample and None for the others."
            )


def _shape(key: bytes) -> bytes:
    return _NUMBERS.sub(b"#", key)


def _users_layout(storage: Storage, read_record: ReadRecord) -> tuple[DatabaseLayout, FlatTexts]:
    """Keys of one shape are all asked about unless a few of them all turn out to be samples."""

    def is_sample(key: bytes) -> bool:
        try:
            return _ask(read_record, storage, key) is not None
        except DecodeError:  # it is reported at its turn
            return True

    by_shape: dict[bytes, list[bytes]] = {}
    keys = FlatTexts.of_keys(storage.keys())
    for key in keys.all_raw():
        by_shape.setdefault(_shape(key), []).append(key)
    left_out: set[bytes] = set()
    for alike in by_shape.values():
        answers = {is_sample(alike[place]) for place in evenly_spaced(len(alike), _PROBED)}
        left_out.update(() if answers == {True} else filterfalse(is_sample, alike))
    layout = DatabaseLayout("records that read_record reads", Storage.keys, partial(_read_users_record, read_record))  # type: ignore[arg-type]
    return layout, FlatTexts.of_keys(key for key in keys.all_raw() if key not in left_out)


def _ask(read_record: ReadRecord, storage: Storage, key: bytes) -> Any:
    value = bytes(storage.read(key) or b"")
    with parsing("a value for which read_record raised an error"):
        return read_record(key, value)


def _read_users_record(read_record: ReadRecord, storage: Storage, key: bytes) -> Stored:
    record = _ask(read_record, storage, key)
    if record is None:
        raise DecodeError("a value for which read_record returned None, unlike others under such keys")
    if not isinstance(record, Mapping) or "image" not in record or not set(record) <= {"image", "label"}:
        raise ConfigError(
            "read_record must return {'image': bytes or pixels, 'label': a whole number or a text}, or None."
        )
    image, label = record["image"], record.get("label")
    if not isinstance(label, Integral | str | None):
        raise ConfigError(f"read_record must give a whole number or a text as the label, but gave {label!r}.")
    label = int(label) if isinstance(label, Integral) else label
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image), label
    pixels = np.atleast_3d(np.asarray(image))
    if (
        pixels.ndim != 3
        or pixels.shape[2] not in (1, 3, 4)
        or pixels.dtype not in (np.uint8, np.float32)
        or not pixels.size
    ):
        raise ConfigError(
            f"read_record must give uint8 or float32 [H, W, C] or [H, W], but gave {pixels.dtype} {pixels.shape}."
        )
    return pixels.transpose(2, 0, 1), label
