"""An image that is handed to a processor, in the form of a split's decoded images."""

from collections.abc import Callable, Iterator

from feedline.codecs.rasters import Asked
from feedline.datamodules.images.decoding import DecodedImages, Record
from feedline.kernels.resampling import Box, Corner, Size
from feedline.layouts.records import Records


class GivenImage(DecodedImages):
    """One image that is decoded already, for a processor. Nothing is probed, and nothing cached."""

    def __init__(self, records: Records, record: Record, asked: Asked, *, has_bands: bool) -> None:
        self.records, self.origin, self._files, self._record = records, records.origin, records.main, record
        self.database = self.pack = self.column = None
        self.bgr, self.exif = asked.bgr, asked.exif
        self.channels, self.depth, self.has_bands = len(record.pixels), record.depth, has_bands
        self.labelled = self.in_place = False
        self.has_raw_pixels = True  # the caller's own memory, which no transform may write to
        self.probed_sizes, self.probed_starts = {len(records) - 1: record.size}, []

    def read(self, index: int) -> Record:
        return self._record

    def read_parts(self, indices: list[int], box_of: Callable[[int, Size], Box]) -> Iterator[tuple[Record, Corner]]:
        yield self._record, (0, 0)
