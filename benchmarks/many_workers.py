"""Sixteen workers on a set of ImageNet's count: the time to the first batch, and each worker's memory."""

import multiprocessing
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks import startup, usage
from benchmarks.harness import print_table
from feedline import DataModule
from feedline.datamodules import ImageDataModule

_MANY_WORKERS = 16


def run(folder: Path) -> None:
    root, cache_dir = startup.many_files(folder), folder / "small_files_index"
    shutil.rmtree(cache_dir, ignore_errors=True)
    make = partial(ImageDataModule, train=root, cache_dir=cache_dir, batch_size=256, num_workers=_MANY_WORKERS)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        first_start = pool.apply(startup.measure, (make, 1))[0]
        later = pool.apply(_over_an_epoch, (make,))
    header = [
        "To the first batch, indexing",
        "Indexed",
        "A worker's private memory as the epoch starts",
        "As it ends",
    ]
    print_table(f"{_MANY_WORKERS} workers on {startup.MANY_FILES}", header, [[first_start, *later]])


def _over_an_epoch(make: Callable[[], DataModule]) -> list[str]:
    start = time.perf_counter()
    loader = make().train_dataloader()
    cells = []
    for number, _ in enumerate(loader):
        if number == 0:
            cells.append(f"{time.perf_counter() - start:.2f} s")
        elif number in (2 * _MANY_WORKERS, len(loader) - 2):
            cells.append(_memory_of_workers())
    return cells


def _memory_of_workers() -> str:
    sizes = [usage.unique_bytes(psutil.Process(child.pid)) / 1e6 for child in multiprocessing.active_children()]
    if not sizes:
        return "no processes"
    return f"{statistics.median(sizes):.0f} MB, at most {max(sizes):.0f}"
