"""Time to the first batch, the first pass, and memory with that of the workers, each in a fresh process."""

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

from PIL import Image

from benchmarks import image_data, usage
from benchmarks.harness import print_table
from feedline import DataModule
from feedline.datamodules import ImageDataModule, LMDBDataModule

MANY_FILES = "1,280,000 PNG files of 8x8 in 1,000 folders"

_MOST_BATCHES, _SECONDS_BETWEEN_LOOKS = 2000, 0.1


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
        "Peak memory added",
    ]
    print_table("Starting up, with the page cache warm", header, rows)
    files = partial(ImageDataModule, train=many_files(folder), cache_dir=folder / "packs")
    print_startup("Indexing class folders", {MANY_FILES: files}, folder)


def many_files(folder: Path) -> Path:
    root = folder / "small_files"
    if root.exists():
        return root
    picture = io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    for label in range(1000):
        (root / f"n{label:08}").mkdir(parents=True)
        for number in range(1280):
            (root / f"n{label:08}/n{label:08}_{number}.png").write_bytes(picture.getvalue())
    time.sleep(2)  # a listing is kept only of folders that have stopped changing
    return root


def print_startup(
    title: str, cases: dict[str, Callable[[], DataModule]], folder: Path, most_batches: int = _MOST_BATCHES
) -> None:
    """Print two starts of each case: one that builds its pack in `folder / "packs"`, and one that finds it."""
    rows = []
    for name, make in cases.items():
        shutil.rmtree(folder / "packs", ignore_errors=True)
        for state in ("packing", "packed"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                first_batch, _, memory = pool.apply(measure, (make, most_batches))
            rows.append([f"{name}, {state}", first_batch, memory])
    print_table(title, ["Data", "Setup to first batch", "Peak memory added"], rows)


def _images(path: Path) -> DataModule:
    return LMDBDataModule(
        train=path, mean=128, std=64, pad=4, crop=32, mirror=True, batch_size=256, num_workers=image_data.WORKERS
    )


def measure(make: Callable[[], DataModule], most_batches: int | None = _MOST_BATCHES) -> list[str]:
    """The time to the first batch, and the rate and peak memory over one pass or its first batches."""
    sizes, finished = [usage.memory_bytes()], threading.Event()

    def watch() -> None:
        while not finished.wait(_SECONDS_BETWEEN_LOOKS):
            sizes.append(usage.memory_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    data = make()
    data.setup("fit")
    loader = data.train_dataloader()  # which keeps its workers for the last look
    batches = iter(loader)
    next(batches)
    first_batch = time.perf_counter()
    count = sum(len(batch["index"]) for batch in islice(batches, most_batches))
    rate = count / (time.perf_counter() - first_batch)
    finished.set()
    peak = max(*sizes, usage.memory_bytes()) - sizes[0]
    return [f"{first_batch - start:.2f} s", f"{rate:,.0f}", f"{peak / 1e6:.0f} MB"]
