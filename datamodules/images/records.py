"""The decoded samples of one collection, however it stores them."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from feedline.codecs import decode_image
from feedline.codecs.caffe import parse_datum
from feedline.codecs.images import decode_jpeg_top, decode_mask
from feedline.datamodules.images.collection import Collection
from feedline.datamodules.images.formats.database_layouts import CAFFE, Label
from feedline.datamodules.images.formats.databases import DatabaseImages
from feedline.errors import DataError, DecodeError
from feedline.kernels.resampling import Size
from feedline.layouts.vocabulary import read_classes_file
from feedline.storage.cache.packs import Pack
from feedline.storage.failures import out_of_memory, result_or_damage
from feedline.storage.fetching.spans import Span, fetched, scanning_threads
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

Result = TypeVar("Result")

_PROBED_RECORDS = 64


class Record(NamedTuple):
    pixels: np.ndarray
    """uint8 or float32 [C, H, W] in the stored colour order. May be a view of a memory map."""
    label: Label
    encoded: bool
    size: Size
    """The image's own, of which `pixels` may hold only the top."""


class ImageRecords:
    """Opening decodes a few evenly spaced samples, so it is quick at any size.

    Args:
        bgr: Raw records are BGR, so decode image files to BGR too.
        channels: Decode image files to this many channels. None follows the probed records.
        labelled: Whether batches have labels. None follows the probed records.
    """

    def __init__(
        self, collection: Collection, *, bgr: bool = False, channels: int | None = None, labelled: bool | None = None
    ) -> None:
        self.collection, self.origin, self.keys = collection, collection.origin, collection.keys
        self.database = collection if isinstance(collection, DatabaseImages) else None
        self.bgr, self._given_channels, self._given_labelled = bgr, channels, labelled
        self.pack: Pack | None = None
        self.column = collection.labels
        """The labels, unless each record holds its own."""
        noted = read_classes_file(Path(self.origin)) if self.database else None
        self.vocabulary = self.column.vocabulary if self.column else noted
        if labelled and not (self.column or collection.has_labels):
            raise DataError(f"{self.origin} holds {collection.layout}, with no labels. Leave labelled unset.")

        with fetched(partial(self.spans, evenly_spaced(len(self), _PROBED_RECORDS))):
            probed = self._probe()
            self.fingerprint = self._fingerprint(probed)
        self.channels = channels or max(len(record.pixels) for record in probed.values())
        own_labels = any(record.label is not None for record in probed.values())
        self.labelled = bool(self.column or own_labels) if labelled is None else labelled
        self.has_text_labels = any(isinstance(record.label, str) for record in probed.values())
        self.has_raw_pixels = any(not record.encoded for record in probed.values())
        self.has_float_pixels = any(record.pixels.dtype != np.uint8 for record in probed.values())
        plain_bytes = not self.has_float_pixels and not any(record.encoded for record in probed.values())
        self.in_place = bool(
            plain_bytes and self.database and self.database.storage.mapped and collection.layout == CAFFE.name
        )
        """Whether the pixels can be read where they lie, by their addresses."""
        self.probed_sizes = {index: record.size for index, record in probed.items()}
        self._labels: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def spans(self, indices: np.ndarray) -> list[Span]:
        sound = [index for index in indices.tolist() if index not in self.collection.flaws]
        if self.pack is None:
            return [span for index in sound for span in self.collection.spans(index)]
        extras = self.collection.has_masks or self.collection.has_text
        return self.pack.spans(indices, ["pixels"]) + [
            span for n in sound * extras for span in self.collection.spans(n)
        ]

    def read(self, index: int, rows_needed: Callable[[Size], int] | None = None) -> Record:
        """A record with `self.channels` channels and, in a labelled database, a label."""
        record = self.decode(index, rows_needed)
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

    def decode(self, index: int, rows_needed: Callable[[Size], int] | None = None) -> Record:
        """As stored, whether or not it fits the others."""
        if self.pack is not None:
            return self._unpacked(self.pack, index)
        channels = self._given_channels or (3 if self.channels == 3 else None)
        return self._naming(index, self._decode, index, channels, rows_needed)

    def mask(self, index: int, size: Size) -> np.ndarray:
        mask = self._naming(index, lambda: decode_mask(self.collection.mask(index)))
        if mask.shape != size:
            raise DataError(
                f"{self.describe(index)} is {size[0]}x{size[1]} pixels, and its mask {len(mask)}x{mask.shape[1]}. "
                "Resize the mask, or set on_error='skip'."
            )
        return mask

    def texts(self, indices: np.ndarray) -> list[str]:
        return [self._naming(index, self.collection.text, index) for index in indices.tolist()]

    def labels(self, indices: np.ndarray) -> np.ndarray:
        """Each is read once, and no image is decoded."""
        if self.column:
            return self.column.values[indices]
        if self._labels is None:
            self._labels = np.zeros(len(self), object if self.has_text_labels else np.int64), np.zeros(len(self), bool)
        labels, known = self._labels
        for chunk, found in scan(self._read_labels, indices[~known[indices]], scanning_threads(), "Reading labels"):
            labels[chunk], known[chunk] = found, True
        return labels[indices]

    def names(self, indices: np.ndarray) -> list[str]:
        return [os.fsdecode(self.keys[index]) for index in indices.tolist()]

    def locate(self, indices: list[int]) -> list[tuple[int, ...]] | None:
        """Each raw Datum's (address, rows, columns, label). None if any needs `read` to convert or refuse it."""
        storage = cast(DatabaseImages, self.database).storage
        try:
            datums = [parse_datum(value or b"") for value in storage.get_many([self.keys[n] for n in indices])]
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
        size = self.decode(index).size
        if self.collection.has_masks:
            self.mask(index, size)
        if self.collection.has_text:
            self.texts(np.array([index]))

    def keys_suggest_bgr(self) -> bool:
        return self.channels in (3, 4) and self.database is not None and self.database.keys_suggest_bgr()

    def check_unchanged(self) -> None:
        if self.database:
            self.database.storage.check_unchanged()

    def describe(self, index: int) -> str:
        return self.collection.describe(index)

    def _is_stray(self, label: Label) -> bool:
        return label is not None and not self.labelled and self._given_labelled is None

    def _decode(self, index: int, channels: int | None, rows_needed: Callable[[Size], int] | None = None) -> Record:
        image, label = self.collection.read(index)
        if isinstance(image, np.ndarray):
            return Record(image, label, False, image.shape[1:])
        if channels and rows_needed and (top := decode_jpeg_top(image, channels, self.bgr, rows_needed)):
            return Record(top[0].transpose(2, 0, 1), label, True, top[1])
        pixels = decode_image(image, channels, self.bgr).transpose(2, 0, 1)
        return Record(pixels, label, True, pixels.shape[1:])

    def _unpacked(self, pack: Pack, index: int) -> Record:
        if index in pack.damaged:
            raise DataError(pack.damaged[index])
        height, width, channels = pack.columns["shape"].of(index).tolist()
        pixels = pack.columns["pixels"].of(index).reshape(height, width, channels).transpose(2, 0, 1)
        label = self.labels(np.array([index])).tolist()[0] if self.labelled and not self.column else None
        return Record(pixels, label, True, (height, width))

    def _read_labels(self, indices: np.ndarray) -> tuple[np.ndarray, list[Label]]:
        self.check_unchanged()
        labels = (self._naming(index, self.collection.label, index) for index in indices.tolist())
        return indices, [0 if label is None else label for label in labels]

    def _naming(self, index: int, read: Callable[..., Result], *arguments: Any) -> Result:
        """Add the sample and the fix to whatever `read` finds."""
        if index in self.collection.flaws:
            raise DataError(f"{self.describe(index)} {self.collection.flaws[index]}. {self.collection.advice}")
        try:
            return read(*arguments)
        except MemoryError as error:
            raise out_of_memory(self.describe(index)) from error
        except DecodeError as error:
            raise DataError(f"{self.describe(index)} holds {error}. {self.collection.advice_for(index)}") from error

    def _probe(self) -> dict[int, Record]:
        """Damaged records are passed over here. They raise when a batch needs them."""
        if not len(self):
            raise DataError(f"{self.origin} lists no samples. Write it again.")
        probed, errors = {}, {}
        for index in evenly_spaced(len(self), _PROBED_RECORDS).tolist():
            record = result_or_damage(self._naming, index, self._decode, index, self._given_channels)
            if isinstance(record, DataError):
                errors[index] = record
            else:  # without its pixels, which for 64 photographs would be much
                probed[index] = record._replace(pixels=record.pixels[:, :0, :0].copy())
        found = {index: error.__cause__ for index, error in errors.items() if isinstance(error.__cause__, DecodeError)}
        self.collection.check_layout(list(probed), found)
        if not probed:
            raise next(iter(errors.values()))
        return probed

    def _fingerprint(self, probed: dict[int, Record]) -> str:
        """Of stored bytes, so that it does not depend on arguments or on a decoder's version."""
        digest = hashlib.blake2b(self.keys.joined, digest_size=8)
        for index in probed:
            digest.update(self.collection.stored_start(index))
        if self.column:
            digest.update(self.column.values.tobytes())
        return digest.hexdigest()
