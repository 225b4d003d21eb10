"""Image batches finished on a device, from bytes that are kept there or sent along."""

import math
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from feedline.datasets.device_builder import DeviceBuilder, NotFlatError, pick_pixels
from feedline.draws import Draws
from feedline.geometry import Size, window_lines
from feedline.storage.fetching.spans import fetched
from feedline.util.threads import scan

if TYPE_CHECKING:
    from feedline.datamodules.images.batches.dataset import ImageDataset

_VALUES_AT_ONCE = 2**24


class ImageBuilder(DeviceBuilder):
    """Builds batches of images on a device."""

    dataset: "ImageDataset"
    _stored: Tensor | None = None
    """The images, resized and in output channel order: [members, C, H, W]."""
    _labels: np.ndarray

    def resident_bytes(self) -> int:
        return math.prod(self._stored_shape) * self._stored_type.itemsize

    def working_bytes(self) -> int:
        (channels, rows, columns), (height, width) = self._stored_shape[1:], self.dataset.size
        bands, window = channels * height * columns, channels * height * width
        picked = (channels * rows * columns + bands + window) * self._stored_type.itemsize
        terms = 2 * 4 * (bands + window) if self.dataset.per_pixel else 0
        finished = window * (4 + self.dataset.output.dtype.itemsize) + height * width
        return picked + terms + finished + 24 * (height + width + 1)

    def load(self, workers: int) -> None:
        stored = torch.empty(self._stored_shape, dtype=self._stored_type, device=self.device)
        labels: list[Any] = []
        for images, chunk_labels in scan(self._whole_images, self.members, workers, "Loading images"):
            stored[len(labels) : len(labels) + len(images)] = images
            labels += list(chunk_labels)
        self._stored, self._labels = stored, np.array(labels, object if self.dataset.images.has_text_labels else int)
        self.samples_at_once = _VALUES_AT_ONCE // max(stored[0].numel(), stored.shape[1] * math.prod(self.dataset.size))

    def prepare(self, indices: np.ndarray, draws: Draws | None) -> dict[str, Any]:
        dataset = self.dataset
        if self._stored is None:
            gathered = dataset.gather(indices, draws)
            sizes, labels = gathered.images[:, 1:], gathered.labels
            windows = dataset.windows(indices, sizes, draws)
            parts = {"pixels": dataset.cut(gathered, windows, dataset.size, dataset.empty)}
        else:
            picks = self.rows_of(indices)
            sizes, labels = np.tile(self._stored.shape[2:], (len(indices), 1)), self._labels[picks]
            windows = dataset.windows(indices, sizes, draws)
            parts = {"picks": torch.from_numpy(picks)}
        if self._stored is not None or self._pads or dataset.per_pixel:
            parts["lines"] = torch.from_numpy(window_lines(sizes, windows, *dataset.size))
        return {"index": torch.from_numpy(indices), **parts, "others": dataset.other_keys(indices, labels)}

    def finish(self, parts: dict[str, Any]) -> dict[str, Any]:
        output = self.dataset.output
        if "lines" in parts:
            rows, columns = parts["lines"].clamp(min=0).split(self.dataset.size, 1)
        pixels = parts["pixels"] if self._stored is None else pick_pixels(self._stored[parts["picks"]], rows, columns)
        if output.dtype == torch.uint8:
            image = pixels.contiguous(memory_format=output.memory_format)
        else:
            mean, factor = self._terms
            if self.dataset.per_pixel:
                mean, factor = (pick_pixels(each.expand(len(rows), -1, -1, -1), rows, columns) for each in self._terms)
            image = torch.empty_like(pixels, dtype=output.dtype, memory_format=output.memory_format)
            torch.mul(pixels - mean, factor, out=image)  # two float32 roundings, as in the kernel, then the cast
        if self._pads:
            padded_rows, padded_columns = (parts["lines"] < 0).split(self.dataset.size, 1)
            image.masked_fill_(padded_rows[:, None, :, None] | padded_columns[:, None, None, :], output.pad_value)
        return {"index": parts["index"], "image": image, **parts["others"]}

    @property
    def _pads(self) -> bool:
        return self.training and self.dataset.geometry.pad > 0

    @cached_property
    def _terms(self) -> list[Tensor]:
        return list(map(self.constant, self.dataset.terms))

    @property
    def _stored_type(self) -> torch.dtype:
        return torch.float32 if self.dataset.images.has_float_pixels else torch.uint8

    @cached_property
    def _stored_shape(self) -> tuple[int, ...]:
        geometry, images = self.dataset.geometry, self.dataset.images
        if self.training and geometry.random_resized_crop:
            raise NotFlatError("random_resized_crop resamples each image on the host")
        first, *others = {geometry.resized_size(size) for size in images.probed_sizes.values()}
        if others:
            raise _mixed_sizes(first, others[0])
        return len(self.members), images.channels, *first

    def _whole_images(self, indices: np.ndarray) -> tuple[Tensor, Any]:
        with fetched(partial(self.dataset.spans, indices)):
            gathered = self.dataset.gather(indices, None, whole=True)
        size = self._stored_shape[2], self._stored_shape[3]
        odd = (gathered.images[:, 1:] != size).any(1)
        if odd.any():
            raise _mixed_sizes(size, gathered.images[odd.argmax(), 1:])
        if gathered.itemsize > self._stored_type.itemsize:
            row = next(row for row in range(len(indices)) if row not in gathered.widened)
            sample = self.dataset.images.describe(indices[row])
            raise NotFlatError(f"some records hold bytes and some floats, such as {sample}")
        windows = np.zeros((len(indices), 3), np.int64)
        return self.dataset.cut(gathered, windows, size, self.dataset.empty), gathered.labels


def _mixed_sizes(one: Size, other: Any) -> NotFlatError:
    return NotFlatError(f"its images have several sizes, such as {one[0]}x{one[1]} and {other[0]}x{other[1]} pixels")
