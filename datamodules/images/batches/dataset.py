"""Image batches: gather the records, check their sizes, and run the kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from feedline.codecs.rasters import swapped_channels
from feedline.datamodules.images.batches.gather import Catalog, Gathered, gather_arrays
from feedline.datamodules.images.batches.kernel import LANES, Variant, compile_kernel
from feedline.datamodules.images.batches.on_device import ImageBuilder
from feedline.datamodules.images.decoding import DecodedImages
from feedline.dataset import Batch, Field
from feedline.datasets.normalization import Statistic
from feedline.datasets.pixel_statistics import channel_statistics
from feedline.datasets.records import RecordsDataset
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.geometry import Geometry, Size
from feedline.kernels.jit import jit
from feedline.kernels.memory import MemoryPool
from feedline.kernels.resampling import Box, Cut, enclosing, resample
from feedline.storage.fetching.spans import Span, scanning_threads
from feedline.util.threads import scan

_ARRAY_TYPES: dict[torch.dtype, np.dtype] = {torch.uint8: np.dtype(np.uint8), torch.float32: np.dtype(np.float32)}


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """The type, memory layout and channel order of a batch's images."""

    dtype: torch.dtype
    channels_last: bool
    channel_order: np.ndarray
    """The stored channel that each output channel shows."""
    pad_value: float

    @classmethod
    def of(cls, *, dtype: str, channels_last: bool, channels: int, swap: bool, pad_value: float) -> "OutputFormat":
        """The output for these arguments. With `swap`, RGB becomes BGR, or the reverse."""
        return cls(
            dtype=getattr(torch, dtype),
            channels_last=channels_last,
            channel_order=np.array(swapped_channels(channels) if swap else range(channels)),
            pad_value=torch.tensor(pad_value, dtype=torch.float32).to(getattr(torch, dtype)).float().item(),
        )

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format


class ImageDataset(RecordsDataset):
    """Builds `index`, `image` [B, C, H, W] and, if stored, `label` and `text`, and with `named`, `name`."""

    device_builder = ImageBuilder
    optional_keys = ("text",)

    def __init__(self, images: DecodedImages, geometry: Geometry, output: OutputFormat, *, named: bool = False) -> None:
        super().__init__(images.records)
        self.images, self.geometry, self.output, self._named = images, geometry, output, named
        self.size: Size = geometry.output_size or _commonest(list(images.probed_sizes.values()))
        self._catalog = Catalog(images) if images.in_place else None
        self._fingerprint = self._fingerprint_with(images.probed_starts)
        self._memory = MemoryPool()
        channels = images.channels
        self.normalize(Statistic(np.zeros((channels, 1, 1)), ""), Statistic(np.ones((channels, 1, 1)), ""), 1)
        self._unchanging_tables = self._tables

    def normalize(self, mean: Statistic, std: Statistic, scale: float) -> None:
        if mean.pixel_size and std.pixel_size and mean.pixel_size != std.pixel_size:
            raise DataError(f"The sizes of {mean.origin} and {std.origin} differ. Use files of one size.")
        self.per_pixel = next((statistic for statistic in (mean, std) if statistic.pixel_size), None)
        if self.per_pixel and self.geometry.random_resized_crop:
            raise ConfigError(
                f"random_resized_crop moves pixels, so {self.per_pixel.origin} cannot apply. Give one value "
                "for each channel."
            )
        self.mean, self.std = mean, std
        self.terms = [np.array(values, np.float32) for values in np.broadcast_arrays(mean.values, scale / std.values)]
        """A pixel becomes `(pixel - terms[0]) * terms[1]`."""
        self._tables = [self._table(values) for values in self.terms]

    def channel_statistics(self, indices: np.ndarray, workers: int) -> dict[str, np.ndarray]:
        images = self.images

        def measured(index: int) -> np.ndarray:
            record = images.read(index)
            if not record.encoded and np.isnan(record.pixels).any():  # only image files have their gaps filled
                raise DataError(f"{images.describe(index)} holds NaN. Store a number in its place.")
            return images.measured(index, record)

        stored = channel_statistics(self, measured, images.channels, indices, workers)
        return {name: values[self.output.channel_order] for name, values in stored.items()}

    def denormalize(self, image: torch.Tensor) -> torch.Tensor:
        """Back to the stored scale. A per-pixel file is taken at the central crop, whatever the real one was."""
        mean, factor = map(torch.from_numpy, self._tables)
        if self.per_pixel is None:
            return image / factor[..., :1] + mean[..., :1]
        size = image.shape[2], image.shape[3]
        top, left, _ = self.geometry.windows(np.array([mean.shape[1:]]), size, None)[0]
        if min(top, left) < 0:  # a transform has enlarged the images
            return image / factor.mean((1, 2), keepdim=True) + mean.mean((1, 2), keepdim=True)
        window = (..., slice(top, top + size[0]), slice(left, left + size[1]))
        return image / factor[window] + mean[window]

    def check_probed_sizes(self, *, training: bool) -> None:
        """Raise now what would otherwise stop an epoch midway."""
        self.images.check_probed()
        probed = self.images.probed_sizes
        if not (training and self.geometry.random_resized_crop):
            sizes = np.array([self.geometry.resized_size(size) for size in probed.values()])
            self._check_sizes(np.array(list(probed)), sizes, self.geometry.pad if training else 0)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        gathered = self.gather(indices, draws)
        image = self.finished(gathered, self.windows(indices, gathered.images[:, 1:], draws))
        return {"index": torch.from_numpy(indices), "image": image, **self.other_keys(indices, gathered.labels)}

    def is_one_kernel(self, training: bool) -> bool:
        has_own_build = type(self).build is ImageDataset.build
        return has_own_build and self._catalog is not None and not self.geometry.resamples(training)

    def prepare_for_workers(self) -> None:
        self.images.load_jpeg_kernels()

    def user_code(self) -> list[Any]:
        database = self.images.database
        return [database.read_record] if database and database.read_record else []

    def finished(self, gathered: Gathered, windows: np.ndarray) -> torch.Tensor:
        output, count = self.output, len(windows)
        dtype = torch.uint8 if output.dtype == torch.uint8 else torch.float32
        if output.channels_last:
            image = self.empty((count, *self.size, self.images.channels), dtype).permute(0, 3, 1, 2)
        else:
            image = self.empty((count, self.images.channels, *self.size), dtype)
        self._fill(image, gathered, windows, self._tables, output.pad_value)
        return image if dtype == output.dtype else image.to(output.dtype)

    def gather(self, indices: np.ndarray, draws: Draws | None, *, whole: bool = False) -> Gathered:
        """The pixels of a batch's windows, or with `whole`, of its resized images."""
        self.images.check_unchanged()
        resamples = self.geometry.resamples(training=draws is not None)
        raw = self._catalog.gather(indices) if self._catalog and not resamples else None
        return raw or self.decode_views(indices, [draws], whole=whole or not resamples)

    def decode_views(self, indices: np.ndarray, views: list[Any], *, whole: bool) -> Gathered:
        """Each view of each image. `views` holds the draws of each view."""
        geometry, images, labels = self.geometry, [], []
        of_views = [geometry.uniforms(len(indices), view) for view in views]
        whole = whole or self.per_pixel is not None

        @lru_cache(maxsize=1)
        def cuts_of(place: int, size: Size) -> list[Cut]:
            return [geometry.cut(size, uniforms[place], whole=whole) for uniforms in of_views]

        def box_of(place: int, size: Size) -> Box:
            return enclosing([cut.needed(geometry.interpolation) for cut in cuts_of(place, size)])

        for place, (record, corner) in enumerate(self.images.read_parts(indices.tolist(), box_of)):
            cuts = cuts_of(place, record.size)
            images += [resample(record.pixels, cut, geometry.interpolation, corner) for cut in cuts]
            labels.append(record.label)
        return self.gathered(indices, images, labels)

    def gathered(self, indices: np.ndarray, images: list[np.ndarray], labels: list[Any]) -> Gathered:
        """`images` holds each view of each sample."""
        gathered = gather_arrays(images, labels)
        if gathered.itemsize > 1 and self.output.dtype == torch.uint8:
            row = next(row for row, image in enumerate(images) if image.itemsize > 1)
            sample = self.images.describe(indices[row * len(indices) // len(images)])
            raise DataError(f"{sample} holds floats or more than 8 bits, which uint8 would lose. Use dtype='float32'.")
        return gathered

    def windows(self, indices: np.ndarray, sizes: np.ndarray, draws: Draws | None) -> np.ndarray:
        self._check_sizes(indices, sizes, 0 if draws is None else self.geometry.pad)
        return self.geometry.windows(sizes, self.size, draws)

    def cut(
        self, gathered: Gathered, windows: np.ndarray, size: Size, empty: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        """The windows' pixels in their stored type, unnormalised."""
        dtype = torch.uint8 if gathered.itemsize == 1 else torch.float32
        pixels = empty((len(windows), self.images.channels, *size), dtype)
        self._fill(pixels, gathered, windows, self._unchanging_tables, 0.0)
        return pixels

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._memory.empty(shape, _ARRAY_TYPES[dtype])

    def other_keys(self, indices: np.ndarray, labels: Any) -> Batch:
        """`labels` are those that the records themselves hold."""
        images, keys = self.images, self.records.values(indices)
        if images.labelled and not images.column:
            own = list(labels) if images.has_text_labels else torch.from_numpy(np.asarray(labels, np.int64))
            keys = {"label": own} | keys
        if self._named:
            keys["name"] = self.records.names.take(indices)
        return keys

    def spans(self, indices: np.ndarray) -> list[Span]:
        return self.images.spans(indices)

    def check(self, index: int) -> None:
        self.images.check(index)

    def sample_fields(self) -> dict[str, Field]:
        holds_labels = self.images.labelled and not self.images.column
        return ({"label": self._labels} if holds_labels else {}) | super().sample_fields()

    def fingerprint(self) -> str:
        return self._fingerprint

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        """The labels, through the catalog where there is one, so that no batch has to parse these records again."""
        catalog = self._catalog
        if catalog is None or not len(indices):
            return self.images.labels(indices)

        def read(chunk: np.ndarray) -> Any:
            self.images.check_unchanged()
            gathered = catalog.gather(chunk)
            return gathered.labels if gathered else self.images.labels(chunk)

        return np.concatenate(list(scan(read, indices, scanning_threads(), "Reading labels", chunk=4096)))

    def _table(self, values: np.ndarray) -> np.ndarray:
        """`values` in the shape that the kernel reads."""
        if self.per_pixel is None:
            return np.repeat(values, LANES, axis=2).astype(np.float32, order="C")
        margin = (self.geometry.pad,) * 2
        return np.pad(values, ((0, 0), margin, margin)).astype(np.float32, order="C")

    def _fill(
        self, image: torch.Tensor, gathered: Gathered, windows: np.ndarray, tables: list[np.ndarray], pad_value: float
    ) -> None:
        _, channels, height, width = image.shape
        variant = Variant(
            width=width,
            source_size=gathered.itemsize,
            source_step=channels if gathered.interleaved else 1,
            target_size=image.itemsize,
            target_step=1 if image.is_contiguous() else channels,
            per_pixel=int(self.per_pixel is not None and tables is self._tables),
        )
        order, margin = self.output.channel_order, self.geometry.pad
        compile_kernel(variant)(image.data_ptr(), height, gathered.images, windows, order, *tables, margin, pad_value)

    def _check_sizes(self, indices: np.ndarray, sizes: np.ndarray, pad: int) -> None:
        """The kernel reads raw memory and relies on this."""
        least, most = _extremes(sizes)
        if self.per_pixel and not least == most == self.per_pixel.pixel_size:
            wrong = (sizes != self.per_pixel.pixel_size).any(axis=1)
            problem = (
                f"{self.per_pixel.origin} is {_pixels(self.per_pixel.values.shape[1:])}. A per-pixel file must "
                "match the uncropped images: use resize, or give one value for each channel"
            )
        elif self.geometry.output_size is None and not least == most == self.size:
            wrong = (sizes != self.size).any(axis=1)
            problem = f"others are {_pixels(self.size)}. Set crop or resize to batch images of mixed sizes"
        elif least[0] + 2 * pad < self.size[0] or least[1] + 2 * pad < self.size[1]:
            wrong = (sizes + 2 * pad < self.size).any(axis=1)
            note = "even with the padding" if pad else "and pad applies to training only"
            problem = f"the crop of {_pixels(self.size)} is larger, {note}. Lower crop, or set resize"
        else:
            return
        row = wrong.argmax()
        raise DataError(f"{self.images.describe(indices[row])} is {_pixels(sizes[row])}, but {problem}.")


def _commonest(sizes: list[Size]) -> Size:
    return max(sizes, key=sizes.count)


def _pixels(size: tuple[int, ...] | np.ndarray) -> str:
    return f"{size[0]}x{size[1]} pixels"


@jit
def _extremes(sizes: np.ndarray) -> tuple[Size, Size]:
    return (sizes[:, 0].min(), sizes[:, 1].min()), (sizes[:, 0].max(), sizes[:, 1].max())
