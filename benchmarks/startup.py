"""Time to the first batch, the first pass, and private memory, each in a fresh process."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from benchmarks import image_data
from benchmarks.harness import print_table
from feedline import DataModule
from feedline.datamodules import LMDBDataModule


def run(folder: Path) -> None:
    usual = image_data.raw_database(folder, 50_000)
    cases = {
        "50,000 of 3x32x32, kernels not yet compiled": usual,
        "50,000 of 3x32x32": usual,
        "50,000 of 3x102x102 (10x the pixels)": image_data.raw_database(folder, 50_000, side=102),
        "500,000 of 3x32x32 (10x the records)": image_data.raw_database(folder, 500_000),
    }
    rows = []
    with tempfile.TemporaryDirectory() as kernels, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=kernels):
        for name, path in cases.items():
            with (path / "data.mdb").open("rb") as file:
                while file.read(2**24):  # warms the page cache
                    pass
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                size = (path / "data.mdb").stat().st_size
                rows.append([name, f"{size / 1e6:,.0f} MB", *pool.apply(measure, (partial(_images, path),))])
    header = [
        "Raw records",
        "On disk",
        "Setup to first batch",
        "First pass, a second",
        "Peak private memory added",
    ]
    print_table("Starting up, with the page cache warm", header, rows)


def _images(path: Path) -> DataModule:
    return LMDBDataModule(
        train=path, mean=128, std=64, pad=4, crop=32, mirror=True, batch_size=256, num_workers=image_data.WORKERS
    )


def measure(make: Callable[[], DataModule]) -> list[str]:
    before, start = _private_bytes(), time.perf_counter()
    data = make()
    data.setup("fit")
    batches = iter(data.train_dataloader())
    next(batches)
    first_batch = time.perf_counter()
    count, peak = 0, 0
    for batch in batches:
        count += len(batch["index"])
        peak = max(peak, _private_bytes())
    rate = count / (time.perf_counter() - first_batch)
    return [f"{first_batch - start:.2f} s", f"{rate:,.0f}", f"{(peak - before) / 1e6:.0f} MB"]


def _private_bytes() -> int:
    """Resident memory less the pages that files back, which the system can drop at will."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared
