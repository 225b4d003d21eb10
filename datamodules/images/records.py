"""The records of one image database, whatever its layout."""

import hashlib
import os
import re
from typing import NamedTuple

import numpy as np

from feedline.codecs import decode_image
from feedline.codecs.caffe import parse_datum
from feedline.datamodules.images.layouts import Label, find_layout
from feedline.errors import DataError, DecodeError
from feedline.layouts.vocabulary import read_classes_file
from feedline.storage import open_container
from feedline.storage.failures import out_of_memory, result_or_damage
from feedline.storage.lmdb_file import open_lmdb
from feedline.util.arguments import as_path
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

_PROBED_RECORDS = 64
_BGR_WRITER_KEY = re.compile(rb"\d{8}_.+", re.DOTALL)  # convert_imageset and NVIDIA DIGITS


class Record(NamedTuple):
    pixels: np.ndarray
    """uint8 or float32 [C, H, W] in the stored colour order. May be a view of the memory map."""
    label: Label
    encoded: bool


class ImageRecords:
    """Opening reads the keys and a few evenly spaced records, so it is quick at any size.

    Args:
        bgr: Raw records are BGR, so decode image files to BGR too.
        channels: Decode image files to this many channels. None follows the probed records.
        labelled: Whether batches have labels. None follows the probed records.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        *,
        bgr: bool = False,
        channels: int | None = None,
        labelled: bool | None = None,
    ) -> None:
        self.storage = open_container(as_path(path)) or open_lmdb(path)  # the second says why it is no LMDB
        self.layout, self.keys = find_layout(self.storage)
        self._bgr, self._given_channels, self._given_labelled = bgr, channels, labelled

        self.vocabulary = read_classes_file(self.storage.path)
        if labelled and not self.layout.has_labels:
            raise DataError(f"{self.storage.path} holds {self.layout.name}, with no labels. Leave labelled unset.")

        probed = self._probe()
        self.channels = channels or max(len(record.pixels) for record in probed.values())
        self.labelled = any(r.label is not None for r in probed.values()) if labelled is None else labelled
        self.has_text_labels = any(isinstance(record.label, str) for record in probed.values())
        self.has_raw_pixels = any(not record.encoded for record in probed.values())
        self.has_float_pixels = any(record.pixels.dtype != np.uint8 for record in probed.values())
        plain_bytes = not self.has_float_pixels and not any(record.encoded for record in probed.values())
        self.in_place = plain_bytes and self.storage.mapped
        """Whether the pixels can be read where they lie, by their addresses."""
        self.probed_sizes = {index: record.pixels.shape[1:] for index, record in probed.items()}
        self.fingerprint = self._fingerprint(probed)
        self._labels: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, index: int) -> Record:
        """A record with `self.channels` channels and, in a labelled database, a label."""
        record = self._read(index, self._given_channels or (3 if self.channels == 3 else None))
        if len(record.pixels) != self.channels:
            fix = "Set channels=3 or channels=1" if record.encoded else "Raw records are never converted"
            raise DataError(
                f"{self.describe(index)} has {len(record.pixels)} channel(s), and batches have {self.channels}. {fix}."
            )
        if self._is_stray(record.label):
            raise DataError(
                f"{self.describe(index)} has a label, although most records have none. Set labelled=True to "
                "read a missing label as 0, as Caffe does, or labelled=False to leave labels out."
            )
        return record._replace(label=0) if record.label is None else record

    def labels(self, indices: np.ndarray) -> np.ndarray:
        """Each is read once, and no image is decoded."""
        if self._labels is None:
            self._labels = np.zeros(len(self), object if self.has_text_labels else np.int64), np.zeros(len(self), bool)
        labels, known = self._labels
        for chunk, found in scan(self._read_labels, indices[~known[indices]], 0, "Reading labels"):
            labels[chunk], known[chunk] = found, True
        return labels[indices]

    def names(self, indices: np.ndarray) -> list[str]:
        return [os.fsdecode(self.keys[index]) for index in indices.tolist()]

    def locate(self, indices: list[int]) -> list[tuple[int, ...]] | None:
        """Each raw Datum's (address, rows, columns, label). None if any needs `read` to convert or refuse it."""
        try:
            datums = [parse_datum(value or b"") for value in self.storage.get_many([self.keys[n] for n in indices])]
        except DecodeError:
            return None
        located = []
        for pixels, label in datums:
            if isinstance(pixels, bytes) or pixels.dtype != np.uint8:
                return None
            if len(pixels) != self.channels or self._is_stray(label):
                return None
            located.append((pixels.ctypes.data, *pixels.shape[1:], label or 0))
        return located

    def check(self, index: int) -> None:
        """Raise for damage only. A record that merely disagrees with the arguments must not be skipped."""
        self._read(index, self._given_channels)

    def describe(self, index: int) -> str:
        key = self.keys[index].decode(errors="backslashreplace")
        return f"{self.storage.path}: record {index} (key {key!r})"

    def keys_suggest_bgr(self) -> bool:
        return self.channels in (3, 4) and _BGR_WRITER_KEY.fullmatch(self.keys[0]) is not None

    def _is_stray(self, label: Label) -> bool:
        return label is not None and not self.labelled and self._given_labelled is None

    def _read(self, index: int, channels: int | None) -> Record:
        try:
            image, label = self.layout.read(self.storage, self.keys[index])
            if isinstance(image, np.ndarray):
                return Record(image, label, encoded=False)
            return Record(decode_image(image, channels, self._bgr).transpose(2, 0, 1), label, encoded=True)
        except MemoryError as error:
            raise out_of_memory(self.describe(index)) from error
        except DecodeError as error:
            raise self._damage(index, error) from error

    def _read_labels(self, indices: np.ndarray) -> tuple[np.ndarray, list[Label]]:
        self.storage.check_unchanged()
        labels: list[Label] = []
        for index in indices.tolist():
            try:
                label = self.layout.read(self.storage, self.keys[index])[1]
            except DecodeError as error:
                raise self._damage(index, error) from error
            labels.append(0 if label is None else label)
        return indices, labels

    def _damage(self, index: int, error: DecodeError) -> DataError:
        return DataError(
            f"{self.describe(index)} holds {error}. Restore the database, or set on_error='skip' to leave damaged "
            "records out."
        )

    def _probe(self) -> dict[int, Record]:
        """Damaged records are passed over here. They raise when a batch needs them."""
        if not len(self):
            raise DataError(f"{self.storage.path} lists no samples. Write the database again.")
        probed, errors = {}, []
        for index in evenly_spaced(len(self), _PROBED_RECORDS).tolist():
            if isinstance(record := result_or_damage(self._read, index, self._given_channels), DataError):
                errors.append(record)
            else:
                probed[index] = record
        if not probed:
            raise errors[0]
        return probed

    def _fingerprint(self, probed: dict[int, Record]) -> str:
        """Of stored bytes, so that it does not depend on arguments or on a decoder's version."""
        digest = hashlib.blake2b(self.keys.joined, digest_size=8)
        for index in probed:
            digest.update((self.storage.read(self.keys[index]) or b"")[:4096])
        return digest.hexdigest()
