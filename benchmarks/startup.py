"""Time to the first batch, the first pass, and private memory, each in a fresh process."""

import io
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import psutil
from PIL import Image

from benchmarks import image_data
from benchmarks.harness import print_table
from feedline import DataModule
from feedline.datamodules import ImageDataModule, LMDBDataModule

_MOST_BATCHES = 2000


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
        "First epoch, a second",
        "Peak private memory added",
    ]
    print_table("Starting up, with the page cache warm", header, rows)
    files = partial(ImageDataModule, train=_many_files(folder / "small_files"), cache_dir=folder / "packs")
    print_startup("Indexing class folders", {"1,280,000 PNG files of 8x8 in 1,000 folders": files}, folder)


def _many_files(root: Path) -> Path:
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    for label in range(1000 * (not root.exists())):
        (root / f"n{label:08}").mkdir(parents=True)
        for number in range(1280):
            (root / f"n{label:08}/n{label:08}_{number}.png").write_bytes(picture.getvalue())
    time.sleep(2)  # a listing is kept only of folders that have stopped changing
    return root


def print_startup(
    title: str, cases: dict[str, Callable[[], DataModule]], folder: Path, most_batches: int = _MOST_BATCHES
) -> None:
    """For sources whose packs go to `folder / "packs"`: once building the pack, and once finding it."""
    rows = []
    for name, make in cases.items():
        shutil.rmtree(folder / "packs", ignore_errors=True)
        for state in ("packing", "packed"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                first_batch, _, memory = pool.apply(measure, (make, most_batches))
            rows.append([f"{name}, {state}", first_batch, memory])
    print_table(title, ["Data", "Setup to first batch", "Peak private memory added"], rows)


def _images(path: Path) -> DataModule:
    return LMDBDataModule(
        train=path, mean=128, std=64, pad=4, crop=32, mirror=True, batch_size=256, num_workers=image_data.WORKERS
    )


def measure(make: Callable[[], DataModule], most_batches: int | None = _MOST_BATCHES) -> list[str]:
    """Over one pass, or its first batches."""
    sizes, finished = [_private_bytes()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.01):
            sizes.append(_private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    data = make()
    data.setup("fit")
    batches = iter(data.train_dataloader())
    next(batches)
    first_batch = time.perf_counter()
    count = sum(len(batch["index"]) for batch in islice(batches, most_batches))
    rate = count / (time.perf_counter() - first_batch)
    finished.set()
    peak = max(*sizes, _private_bytes()) - sizes[0]
    return [f"{first_batch - start:.2f} s", f"{rate:,.0f}", f"{peak / 1e6:.0f} MB"]


def _private_bytes() -> int:
    """Resident memory less the pages that files back, which the system can drop at will."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared
