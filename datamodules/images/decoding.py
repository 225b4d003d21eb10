"""The decoded images of a split's records."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from feedline.codecs import decode_picture
from feedline.codecs.caffe import parse_datum
from feedline.codecs.images import decode_with_gaps
from feedline.codecs.jpeg.parts import LEAST_BYTES, MARKS_VERSION, decode_part, load_kernels
from feedline.codecs.jpeg.segments import JPEG_START
from feedline.codecs.no_data import is_tiff
from feedline.codecs.rasters import Asked, Depth
from feedline.datamodules.images.formats.database_layouts import CAFFE, Label
from feedline.datamodules.images.formats.databases import DatabaseImages
from feedline.datamodules.images.formats.schema import holds_labels
from feedline.errors import DataError, DecodeError, UnsupportedError
from feedline.kernels.resampling import Box, Corner, Size
from feedline.layouts.records import Records
from feedline.storage.cache.packs import Pack
from feedline.storage.cache.row_index import RowIndex
from feedline.storage.failures import out_of_memory, result_or_damage
from feedline.storage.fetching.spans import Span, fetched, scanning_threads
from feedline.storage.network.urls import current_access
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

Result = TypeVar("Result")

_PROBED_RECORDS = 64
_ADVICE = "Repair or remove it, or set on_error='skip' to leave damaged samples out."


class Record(NamedTuple):
    """A decoded image, with its label and its stored size."""

    pixels: np.ndarray
    """uint8 or float32 [C, H, W] in the stored colour order. May be a view of a memory map."""
    label: Label
    encoded: bool
    size: Size
    """The image's own, of which `pixels` may hold only a part."""
    depth: Depth = Depth.BYTES
    has_bands: bool = False
    """Whether its file has channels other than grey or colour, and alpha. A pack does not keep this."""


class DecodedImages:
    """A split's images, decoded on demand.

    Opening decodes only a few evenly spaced samples, so it is quick at any size.

    Args:
        bgr: Raw records are BGR, so decode image files to BGR too.
        channels: Decode image files to this many channels. None follows the probed records.
        labelled: Whether batches have labels. None follows the probed records.
        exif: Turn image files upright.
    """

    def __init__(
        self,
        records: Records,
        *,
        bgr: bool = False,
        channels: int | None = None,
        labelled: bool | None = None,
        exif: bool = True,
    ) -> None:
        self.records, self.origin, self._files = records, records.origin, records.main
        self.database = self._files if isinstance(self._files, DatabaseImages) else None
        self.bgr, self.given_channels, self._given_labelled = bgr, channels, labelled
        self.exif = exif
        self.pack: Pack | None = None
        self.column = records.labels
        """The labels, unless each record holds its own."""
        if labelled and not (self.column or holds_labels(records)):
            raise DataError(f"{self.origin} holds {records.layout}, with no labels. Leave labelled unset.")

        with fetched(partial(self.spans, evenly_spaced(len(self), _PROBED_RECORDS))):
            probed = self._probe()
            self.probed_starts = [bytes(self._files.read(index)[:4096]) for index in probed]
            """Stored bytes for the fingerprint, which so depends on no argument and no decoder."""
            self._jpeg_index = self._open_jpeg_index(min(probed))
        self.channels = channels or _usual_channels(list(probed.values()))
        self.has_bands = any(record.has_bands and len(record.pixels) == self.channels for record in probed.values())
        converts_to = channels or (3 if self.channels == 3 else None)
        keeps_bands = channels is None or (channels == 4 and self.has_bands)
        self.asked = Asked(converts_to, bgr, exif, keeps_bands=keeps_bands)
        file_depths = [record.depth for record in probed.values() if record.encoded]
        self.has_float_files = 2 * file_depths.count(Depth.FLOATS) > len(file_depths)
        """Whether the image files keep their own values, and so are not on 0-255."""
        self.depth = max(record.depth for record in probed.values())
        self._probed_misfits = [index for index, record in probed.items() if record.encoded and self._misfit(record)]
        own_labels = any(record.label is not None for record in probed.values())
        self.labelled = bool(self.column or own_labels) if labelled is None else labelled
        self.has_text_labels = any(isinstance(record.label, str) for record in probed.values())
        self.has_raw_pixels = any(not record.encoded for record in probed.values())
        self.has_float_pixels = self.depth is not Depth.BYTES
        plain_bytes = not self.has_float_pixels and not any(record.encoded for record in probed.values())
        self.in_place = bool(
            plain_bytes and self.database and self.database.storage.mapped and records.layout == CAFFE.name
        )
        """Whether the pixels can be read where they lie, by their addresses."""
        self.probed_sizes = {index: record.size for index, record in probed.items()}
        self._labels: tuple[np.ndarray, np.ndarray] | None = None
        self._has_served_a_batch = False

    def __len__(self) -> int:
        return len(self.records)

    def spans(self, indices: np.ndarray) -> list[Span]:
        if self.pack is None:
            return self.records.spans(self.records.files, indices)
        return self.pack.spans(indices, ["pixels"]) + self.records.spans(list(self.records.files)[1:], indices)

    def read(self, index: int) -> Record:
        """A record with `self.channels` channels and, in a labelled database, a label."""
        return self._fitting(index, self.decode(index))

    def measured(self, index: int, record: Record) -> np.ndarray:
        """A record's pixels for statistics, with NaN where its file says that it has no data."""
        may_have_gaps = record.depth is Depth.FLOATS or any(map(is_tiff, self.probed_starts))
        if not record.encoded or not may_have_gaps:
            return record.pixels
        content, _ = self._naming_errors(index, self._stored, index)
        pixels = self._naming_errors(index, decode_with_gaps, content, self.asked, record.depth)
        return record.pixels if pixels is None else pixels

    def read_parts(self, indices: list[int], box_of: Callable[[int, Size], Box]) -> Iterator[tuple[Record, Corner]]:
        """The records with their corners. Each may hold little more than the box that is needed of it.

        Args:
            box_of: Gives that box, from a place in `indices` and the whole image's size.
        """
        # The kernels for parts may still have to be compiled, which the first batch should not wait for.
        if self.pack is not None or not self._has_served_a_batch:
            yield from ((self.read(index), (0, 0)) for index in indices)
            self._has_served_a_batch = True
            return
        kept, new = self._jpeg_index.load(indices), {}
        for place, index in enumerate(indices):
            known = kept.get(index, b"")
            record, corner, marks = self._naming_errors(index, self._decode_part, index, partial(box_of, place), known)
            if marks != known:
                kept[index] = new[index] = marks
            yield self._fitting(index, record), corner
        self._jpeg_index.save(new)

    def load_jpeg_kernels(self) -> None:
        """Loads the kernels of `read_parts`, if it is likely to need them."""
        has_jpegs = any(JPEG_START in start[:64] for start in self.probed_starts)
        has_large_images = any(height * width > LEAST_BYTES for height, width in self.probed_sizes.values())
        if has_jpegs and has_large_images and self.pack is None and not self.has_raw_pixels:
            load_kernels()

    def _misfit(self, record: Record) -> str:
        """What keeps a record out of a batch with the others, and the fix. Empty if nothing does."""
        channels = len(record.pixels)
        if channels != self.channels:
            fix = _fix_for_channels(channels, self.channels) if record.encoded else "Raw records are never converted"
            return f"has {channels} channel(s), and batches have {self.channels}. {fix}"
        if record.encoded and (record.depth is Depth.FLOATS) != self.has_float_files:
            others = f"hold {Depth.FLOATS.in_words}" if self.has_float_files else "are on the scale of 0 to 255"
            return (
                f"holds {record.depth.in_words}, and the other images {others}. The two have no common scale, so save "
                "it as the others are, or remove it"
            )
        return ""

    def _fitting(self, index: int, record: Record) -> Record:
        misfit = self._misfit(record)
        if misfit:
            raise DataError(f"{self.describe(index)} {misfit}.")
        if self._is_stray(record.label):
            raise DataError(
                f"{self.describe(index)} has a label, although most records have none. Set labelled=True to "
                "read a missing label as 0, as Caffe does, or labelled=False to leave labels out."
            )
        return record._replace(label=0) if record.label is None else record

    def decode(self, index: int) -> Record:
        """A record as stored, whether or not it fits the others."""
        if self.pack is not None:
            return self._unpacked(self.pack, index)
        return self._naming_errors(index, self._decode, index, self.asked)

    def labels(self, indices: np.ndarray) -> np.ndarray:
        """The labels of these records. Each is read once, and no image is decoded."""
        if self.column:
            return self.column.values[indices]
        if self._labels is None:
            dtype = object if self.has_text_labels else np.int64
            self._labels = np.zeros(len(self), dtype), np.zeros(len(self), bool)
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
        self.decode(index)
        self.records.values(np.array([index]))  # a caption may lie in a file of its own

    def check_probed(self) -> None:
        """Raise now for a probed file whose bands or depth would stop an epoch midway."""
        for index in self._probed_misfits:
            self.read(index)

    def keys_suggest_bgr(self) -> bool:
        return self.channels in (3, 4) and self.database is not None and self.database.keys_suggest_bgr()

    def check_unchanged(self) -> None:
        if self.database:
            self.database.storage.check_unchanged()

    def describe(self, index: int) -> str:
        return self._files.describe(index)

    def _is_stray(self, label: Label) -> bool:
        return label is not None and not self.labelled and self._given_labelled is None

    def _open_jpeg_index(self, sound_row: int) -> RowIndex:
        identity = [self.origin, self.records.split_name, self.describe(0)]
        image, _ = self._stored(sound_row)  # a record may hold several, of which `read_record` picks one
        starts = [*self.probed_starts, b"" if isinstance(image, np.ndarray) else image]
        state = [len(self), *map(zlib.crc32, starts)]
        return RowIndex(f"jpeg-index-{MARKS_VERSION}", identity, state, current_access().cache_dir)

    def _stored(self, index: int) -> tuple[Any, Label]:
        """An image file's bytes or raw pixels, and the record's own label."""
        files, row = self._files.locate(index)
        return files.record(row) if isinstance(files, DatabaseImages) else (files.read(row), None)

    def _decode(self, index: int, asked: Asked) -> Record:
        return _decode_whole(*self._stored(index), asked)

    def _decode_part(self, index: int, box_of: Callable[[Size], Box], marks: bytes) -> tuple[Record, Corner, bytes]:
        """The record, where its pixels lie in the image, and the marks to keep for its file."""
        (image, label), asked = self._stored(index), self.asked
        is_raw = isinstance(image, np.ndarray)
        part = None if is_raw else decode_part(image, asked.channels, asked.bgr, box_of, marks, asked.exif)
        if part is None:
            return _decode_whole(image, label, asked), (0, 0), marks
        return Record(part.pixels.transpose(2, 0, 1), label, True, part.size), part.corner, part.marks

    def _unpacked(self, pack: Pack, index: int) -> Record:
        if index in pack.damaged:
            raise DataError(pack.damaged[index])
        height, width, channels, depth = pack.columns["shape"].of(index).tolist()
        pixels = pack.columns["pixels"].of(index).view(Depth(depth).dtype).reshape(height, width, channels)
        label = self.labels(np.array([index])).tolist()[0] if self.labelled and not self.column else None
        return Record(pixels.transpose(2, 0, 1), label, True, (height, width), Depth(depth))

    def _read_labels(self, indices: np.ndarray) -> tuple[np.ndarray, list[Label]]:
        self.check_unchanged()
        located: Any = map(self._files.locate, indices.tolist())
        labels = (
            self._naming_errors(index, files.label, row) for index, (files, row) in zip(indices, located, strict=True)
        )
        return indices, [0 if label is None else label for label in labels]

    def _naming_errors(self, index: int, read: Callable[..., Result], *arguments: Any) -> Result:
        """What `read` gives. An error of its is raised again with the sample's name and the fix."""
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
        """Evenly spaced records, without pixels. Damaged ones are passed over, and raise when a batch needs them."""
        if not len(self):
            raise DataError(f"{self.origin} lists no samples. Write it again.")
        probed, errors = {}, {}
        asked = Asked(self.given_channels, self.bgr, self.exif)
        for index in evenly_spaced(len(self), _PROBED_RECORDS).tolist():
            record = result_or_damage(self._naming_errors, index, self._decode, index, asked)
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


def _decode_whole(image: Any, label: Label, asked: Asked) -> Record:
    if isinstance(image, np.ndarray):
        return Record(image, label, False, image.shape[1:], Depth.BYTES if image.dtype == np.uint8 else Depth.FLOATS)
    pixels, depth, has_bands = decode_picture(image, asked)
    return Record(pixels.transpose(2, 0, 1), label, True, pixels.shape[:2], depth, has_bands)


def _usual_channels(probed: list[Record]) -> int:
    """The commonest number, so that an error names the odd file. Grey files among coloured ones count as colour."""
    counts = [len(record.pixels) for record in probed]
    if 3 in counts:
        counts = [3 if count == 1 else count for count in counts]
    return max(sorted(counts, reverse=True), key=counts.count)


def _fix_for_channels(found: int, expected: int) -> str:
    if (found, expected) == (3, 1):
        return "Set channels=3 or channels=1"
    if (found, expected) == (4, 3):
        return "If its first three bands are RGB, channels=3 keeps those. Otherwise save it as the others are"
    return (
        f"No band or page is dropped or made up: save it with {expected}, or if all have {found}, set channels={found}"
    )
