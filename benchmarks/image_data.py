"""A generated image database, and what the image benchmarks share. Each label is its record's index."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Pass
from feedline.codecs.caffe import Datum
from feedline.datamodules import LMDBDataModule
from feedline.datamodules.images.convert.writer import Sample, write_lmdb
from feedline.storage.containers.lmdb_file import open_lmdb

WORKERS = 2
MEAN, STD = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)


def raw_database(folder: Path, count: int, side: int = 32) -> Path:
    random = np.random.default_rng(0)
    pixels = (random.integers(0, 256, (3, side, side), np.uint8) for _ in range(count))
    return _database(folder / f"raw_{count}_{side}", pixels)


def _database(path: Path, images: Iterator[Any]) -> Path:
    if not path.exists():
        write_lmdb(path, (Sample(image, index) for index, image in enumerate(images)))
    return path


class Records(torch.utils.data.Dataset):
    """The usual hand-written LMDB dataset."""

    def __init__(self, path: Path, convert: Callable[[bytes], Any]) -> None:
        self.database, self.convert = open_lmdb(path), convert
        self.keys = list(self.database.keys())

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        datum = Datum.FromString(bytes(self.database.get(self.keys[index])))
        return self.convert(datum.data), datum.label


def feedline_pass(path: Path, **options: Any) -> Pass:
    data = LMDBDataModule(train=path, mean=MEAN, std=STD, mirror=True, **{"num_workers": WORKERS} | options)
    loader = data.train_dataloader()
    return lambda: ((batch["image"], batch["label"]) for batch in loader)


def dataloader_pass(records: torch.utils.data.Dataset, batch_size: int) -> Pass:
    loader = torch.utils.data.DataLoader(
        records, batch_size, shuffle=True, num_workers=WORKERS, persistent_workers=True
    )
    return lambda: loader


def dali_pass(path: Path, batch_size: int, augment: Callable[[Any], Any]) -> Pass:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=batch_size, num_threads=WORKERS, device_id=None)
    def define() -> Any:
        images, labels = fn.readers.caffe(path=str(path), random_shuffle=True, name="reader")
        mirror = fn.random.coin_flip()
        return fn.crop_mirror_normalize(augment(images), mean=MEAN, std=STD, mirror=mirror), labels

    return pipeline_pass(define(), batch_size)


def pipeline_pass(pipeline: Any, batch_size: int) -> Pass:
    pipeline.build()

    def one_pass() -> Iterator[Any]:
        for _ in range(pipeline.epoch_size("reader") // batch_size):
            images, labels = pipeline.run()
            yield torch.from_dlpack(images.as_tensor()), torch.from_dlpack(labels.as_tensor())

    return one_pass


def split_over_threads(size: int, batch_size: int, work: Callable[[int, np.ndarray], Any]) -> Pass:
    """A limit's pass, in which each thread runs through its share of a shuffle and hands nothing over."""
    order = np.random.default_rng(0).permutation(size)
    batches = [order[start : start + batch_size] for start in range(0, size, batch_size)]
    pool = ThreadPoolExecutor(WORKERS)

    def share(thread: int) -> list[Any]:
        return [(work(thread, indices), indices) for indices in batches[thread::WORKERS]]

    return lambda: (batch for done in pool.map(share, range(WORKERS)) for batch in done)


def split_over_processes(jobs: Sequence[Any], work: Callable[[Any], Any]) -> Pass:
    """A limit's pass, in which forked processes take the jobs in turn. `work` should return little."""
    loader = torch.utils.data.DataLoader(
        jobs,
        batch_size=None,
        collate_fn=work,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return lambda: loader


def check_augmented(batch: Any, source: Callable[[int], np.ndarray], side: int, pad: int) -> None:
    """Require normalised float crops of the right records, some of them mirrored and some shifted."""
    images, labels = batch
    if images.dtype != torch.float32 or images.shape[1:] != (3, side, side):
        raise AssertionError(f"Batches are {images.dtype} {tuple(images.shape)}")
    mean, std = np.reshape(MEAN, (3, 1, 1)), np.reshape(STD, (3, 1, 1))
    found = set()
    for image, label in zip(images[:16].numpy(), labels.flatten().tolist(), strict=False):
        padded = np.pad((source(label) - mean) / std, ((0, 0), (pad, pad), (pad, pad)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, image.shape)[0]
        sparse = (..., slice(None, None, side // 16), slice(None, None, side // 16))
        gaps = np.array([abs(windows[sparse] - one[sparse]).mean((2, 3, 4)) for one in (image, image[..., ::-1])])
        if gaps.min() > 0.02:  # peers pad with a rounded mean, and decoders differ by a grey level
            raise AssertionError(f"The image of record {label} is no crop of it")
        found.add(np.unravel_index(gaps.argmin(), gaps.shape))
    if any(len(set(choices)) < 2 for choices in zip(*found, strict=True)):
        raise AssertionError(f"Mirroring or offsets do not vary: {found}")
