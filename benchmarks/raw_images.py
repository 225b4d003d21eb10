"""CIFAR-sized raw records: shuffle, pad, crop, mirror and normalise."""

import shutil
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks import image_data
from benchmarks.dropped_pages import SomePages
from benchmarks.harness import Pass, compare
from benchmarks.image_data import MEAN, STD, WORKERS, Records

COUNT, BATCH_SIZE, PAD = 50_000, 256, 4
_DROPPED = 32
_NEARLY_CACHED = f"Feedline, with {_DROPPED} pages dropped from the cache before each epoch"
FILL = tuple(round(value) for value in MEAN)


def run(folder: Path) -> None:
    path = image_data.raw_database(folder, COUNT)
    pixels = np.stack([image for image, _ in Records(path, planes)])

    def check(name: str, batch: Any) -> None:
        if not name.startswith("Limit"):
            image_data.check_augmented(batch, pixels.__getitem__, 32, PAD)

    compare(
        f"{COUNT:,} raw 3x32x32 records; pad {PAD}, crop, mirror, normalise; batch {BATCH_SIZE}; {WORKERS} workers",
        {
            "Feedline": partial(image_data.feedline_pass, path, batch_size=BATCH_SIZE, pad=PAD, crop=32),
            _NEARLY_CACHED: partial(_nearly_cached, path),
            "Limit: gather and cast, overwriting one batch in the cache": partial(_limit, pixels, buffers=1),
            "Limit: the same, into more batches than the cache holds": partial(_limit, pixels, buffers=16),
            "Batched torch on a padded float copy": partial(_batched_torch, pixels),
            "FFCV, normalising in its own kernel": partial(_ffcv, folder, pixels, in_torch=False),
            "FFCV, normalising in torch": partial(_ffcv, folder, pixels, in_torch=True),
            "DALI on the CPU": partial(image_data.dali_pass, path, BATCH_SIZE, _dali_shift),
            "DataLoader and torchvision": lambda: image_data.dataloader_pass(torchvision_records(path), BATCH_SIZE),
        },
        count=lambda batch: len(batch[1]),
        check=check,
        unit="images",
        rounds=5,
    )


def _nearly_cached(path: Path) -> Pass:
    """A pass over a copy, as the system drops no page that another contender has mapped."""
    copy = path.with_name(f"{path.name}_nearly_cached")
    if not copy.exists():
        shutil.copytree(path, copy)
    one_pass = image_data.feedline_pass(copy, batch_size=BATCH_SIZE, pad=PAD, crop=32)
    pages = SomePages(copy / "data.mdb", _DROPPED)

    def after_dropping() -> Iterator[Any]:
        pages.drop()
        yield from one_pass()

    return after_dropping


def planes(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8).reshape(3, 32, 32)


@numba.njit(nogil=True)
def _gather_and_cast(rows: np.ndarray, indices: np.ndarray, batch: np.ndarray) -> None:
    for sample, index in enumerate(indices):
        source, target = rows[index], batch[sample]
        for value in range(len(source)):
            target[value] = source[value]


def _limit(pixels: np.ndarray, *, buffers: int) -> Pass:
    """A pass from one dense array into `buffers` reused batches a thread."""
    rows = pixels.reshape(COUNT, -1)
    batches = [cycle(torch.empty(buffers, BATCH_SIZE, rows.shape[1]).numpy()) for _ in range(WORKERS)]
    return image_data.split_over_threads(
        COUNT, BATCH_SIZE, lambda thread, indices: _gather_and_cast(rows, indices, next(batches[thread]))
    )


def _batched_torch(pixels: np.ndarray) -> Pass:
    torch.set_num_threads(WORKERS)
    normalised = v2.functional.normalize(torch.from_numpy(pixels).float(), MEAN, STD)
    windows = torch.nn.functional.pad(normalised, (PAD,) * 4).unfold(2, 32, 1).unfold(3, 32, 1)

    def one_pass() -> Iterator[Any]:
        for indices in torch.randperm(COUNT).split(BATCH_SIZE):
            top, left = torch.randint(2 * PAD + 1, (2, len(indices)))
            images = windows[indices, :, top, left]
            mirrored = (torch.rand(len(indices)) < 0.5).nonzero()[:, 0]
            yield images.index_copy_(0, mirrored, images.index_select(0, mirrored).flip(3)), indices

    return one_pass


def _ffcv(folder: Path, pixels: np.ndarray, *, in_torch: bool) -> Pass:
    from ffcv import DatasetWriter, Loader, transforms
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
    from ffcv.loader import OrderOption

    file = folder / "raw.beton"
    if not file.exists():
        samples = [(image.transpose(1, 2, 0).copy(), index) for index, image in enumerate(pixels)]
        fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
        DatasetWriter(str(file), fields, num_workers=WORKERS).from_indexed_dataset(samples)
    to_torch = [transforms.ToTensor(), transforms.ToTorchImage()]
    if in_torch:
        finish = [*to_torch, transforms.Convert(torch.float32), v2.Normalize(MEAN, STD, inplace=True)]
    else:
        finish = [transforms.NormalizeImage(np.array(MEAN), np.array(STD), np.float32), *to_torch]
    augment = [transforms.RandomHorizontalFlip(), transforms.RandomTranslate(PAD, FILL)]
    pipelines = {
        "image": [SimpleRGBImageDecoder(), *augment, *finish],
        "label": [IntDecoder(), transforms.ToTensor()],
    }
    loader = Loader(str(file), BATCH_SIZE, WORKERS, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: loader


def _dali_shift(images: Any) -> Any:
    from nvidia.dali import fn, types

    start = fn.random.uniform(values=list(range(-PAD, PAD + 1)), shape=[2], dtype=types.INT32)
    planes = fn.reshape(images, shape=[3, 32, 32], layout="CHW")
    return fn.slice(planes, start=start, shape=[32, 32], axes=[1, 2], out_of_bounds_policy="pad", fill_values=FILL)


def torchvision_records(path: Path) -> Records:
    steps = [
        v2.ToDtype(torch.float32),
        v2.Normalize(MEAN, STD),
        v2.RandomCrop(32, PAD),
        v2.RandomHorizontalFlip(),
    ]
    transform = v2.Compose(steps)
    return Records(path, lambda data: transform(torch.tensor(planes(data))))
