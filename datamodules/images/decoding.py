"""The decoded images of a split's records."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from feedline.codecs import decode_image
from feedline.codecs.caffe import parse_datum
from feedline.codecs.images import decode_jpeg_top, decode_mask
from feedline.datamodules.images.formats.database_layouts import CAFFE, Label
from feedline.datamodules.images.formats.databases import DatabaseImages
from feedline.datamodules.images.formats.schema import holds_labels
from feedline.errors import DataError, DecodeError, UnsupportedError
from feedline.kernels.resampling import Size
from feedline.layouts.records import Records
from feedline.storage.cache.packs import Pack
from feedline.storage.failures import out_of_memory, result_or_damage
from feedline.storage.fetching.spans import Span, fetched, scanning_threads
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

Result = TypeVar("Result")

_PROBED_RECORDS = 64
_ADVICE = "Repair or remove it, or set on_error='skip' to leave damaged samples out."


class Record(NamedTuple):
    pixels: np.ndarray
    """uint8 or float32 [C, H, W] in the stored colour order. May be a view of a memory map."""
    label: Label
    encoded: bool
    size: Size
    """The image's own, of which `pixels` may hold only the top."""


class DecodedImages:
    """Opening decodes a few evenly spaced samples, so it is quick at any size.

    Args:
        bgr: Raw records are BGR, so decode image files to BGR too.
        channels: Decode image files to this many channels. None follows the probed records.
        labelled: Whether batches have labels. None follows the probed records.
    """

    def __init__(
        self, records: Records, *, bgr: bool = False, channels: int | None = None, labelled: bool | None = None
    ) -> None:
        self.records, self.origin, self._files = records, records.origin, records.main
        self.database = self._files if isinstance(self._files, DatabaseImages) else None
        self.bgr, self.given_channels, self._given_labelled = bgr, channels, labelled
        self.has_masks = "mask" in records.files
        self.pack: Pack | None = None
        self.column = records.labels
        """The labels, unless each record holds its own."""
        if labelled and not (self.column or holds_labels(records)):
            raise DataError(f"{self.origin} holds {records.layout}, with no labels. Leave labelled unset.")

        with fetched(partial(self.spans, evenly_spaced(len(self), _PROBED_RECORDS))):
            probed = self._probe()
            self.probed_starts = [bytes(self._files.read(index)[:4096]) for index in probed]
            """Stored bytes for the fingerprint, which so depends on no argument and no decoder."""
        self.channels = channels or max(len(record.pixels) for record in probed.values())
        own_labels = any(record.label is not None for record in probed.values())
        self.labelled = bool(self.column or own_labels) if labelled is None else labelled
        self.has_text_labels = any(isinstance(record.label, str) for record in probed.values())
        self.has_raw_pixels = any(not record.encoded for record in probed.values())
        self.has_float_pixels = any(record.pixels.dtype != np.uint8 for record in probed.values())
        plain_bytes = not self.has_float_pixels and not any(record.encoded for record in probed.values())
        self.in_place = bool(
            plain_bytes and self.database and self.database.storage.mapped and records.layout == CAFFE.name
        )
        """Whether the pixels can be read where they lie, by their addresses."""
        self.probed_sizes = {index: record.size for index, record in probed.items()}
        self._labels: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.records)

    def spans(self, indices: np.ndarray) -> list[Span]:
        if self.pack is None:
            return self.records.spans(self.records.files, indices)
        return self.pack.spans(indices, ["pixels"]) + self.records.spans(list(self.records.files)[1:], indices)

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
        channels = self.given_channels or (3 if self.channels == 3 else None)
        return self._naming(index, self._decode, index, channels, rows_needed)

    def mask(self, index: int, size: Size) -> np.ndarray:
        mask = self._naming(index, lambda: decode_mask(self.records.read("mask", index)))
        if mask.shape != size:
            raise DataError(
                f"{self.describe(index)} is {size[0]}x{size[1]} pixels, and its mask {len(mask)}x{mask.shape[1]}. "
                "Resize the mask, or set on_error='skip'."
            )
        return mask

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

    def locate(self, indices: list[int]) -> list[tuple[int, ...]] | None:
        """Each raw Datum's (address, rows, columns, label). None if any needs `read` to convert or refuse it."""
        database = cast(DatabaseImages, self.database)
        try:
            values = database.storage.get_many(list(map(database.keys.raw, indices)))
            datums = [parse_datum(value or b"") for value in values]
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
        self.records.check(index)
        size = self.decode(index).size
        if self.has_masks:
            self.mask(index, size)
        self.records.values(np.array([index]))  # a caption may lie in a file of its own

    def keys_suggest_bgr(self) -> bool:
        return self.channels in (3, 4) and self.database is not None and self.database.keys_suggest_bgr()

    def check_unchanged(self) -> None:
        if self.database:
            self.database.storage.check_unchanged()

    def describe(self, index: int) -> str:
        return self._files.describe(index)

    def _is_stray(self, label: Label) -> bool:
        return label is not None and not self.labelled and self._given_labelled is None

    def _decode(self, index: int, channels: int | None, rows_needed: Callable[[Size], int] | None = None) -> Record:
        files, row = self._files.locate(index)
        image, label = files.record(row) if isinstance(files, DatabaseImages) else (files.read(row), None)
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
        located: Any = map(self._files.locate, indices.tolist())
        labels = (self._naming(index, files.label, row) for index, (files, row) in zip(indices, located, strict=True))
        return indices, [0 if label is None else label for label in labels]

    def _naming(self, index: int, read: Callable[..., Result], *arguments: Any) -> Result:
        """Add the sample and the fix to whatever `read` finds."""
        self.records.check(index)
        try:
            return read(*arguments)
        except MemoryError as error:
            raise out_of_memory(self.describe(index)) from error
        except UnsupportedError as error:
            raise DataError(f"{self.describe(index)} holds {error}.") from error
        except DecodeError as error:
            files, row = self._files.locate(index)
            advice = files.advice_for(row) if isinstance(files, DatabaseImages) else _ADVICE
            raise DataError(f"{self.describe(index)} holds {error}. {advice}") from error

    def _probe(self) -> dict[int, Record]:
        """Damaged records are passed over here. They raise when a batch needs them."""
        if not len(self):
            raise DataError(f"{self.origin} lists no samples. Write it again.")
        probed, errors = {}, {}
        for index in evenly_spaced(len(self), _PROBED_RECORDS).tolist():
            record = result_or_damage(self._naming, index, self._decode, index, self.given_channels)
            if isinstance(record, DataError):
                errors[index] = record
            else:  # without its pixels, which for 64 photographs would be much
                probed[index] = record._replace(pixels=record.pixels[:, :0, :0].copy())
        found = {index: error.__cause__ for index, error in errors.items() if isinstance(error.__cause__, DecodeError)}
        if self.database:
            self.database.check_layout(list(probed), found)
        if not probed:
            raise next(iter(errors.values()))
        return probed
