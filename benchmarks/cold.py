"""An LMDB whose pages have been dropped from the system's cache, and a folder that answers slowly. Linux only."""

import multiprocessing
import os
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import photo_data, usage
from benchmarks.harness import print_table
from feedline.storage.containers.folder import Folder

_RECORDS, _DELAY = 10_000, 0.001


def run(folder: Path) -> None:
    database, rows = photo_data.lmdb(folder, _RECORDS), []
    shutil.rmtree(folder / "indexes", ignore_errors=True)
    time.sleep(2)  # an index is kept only of a file that has stopped changing
    for name, cold in (("Cold, the first time", True), ("Cold, indexed", True), ("Warm", False)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append([name, *pool.apply(_measure, (database, folder, cold))])
    header = ["Cache", "`setup` reads", "An epoch reads", "Blocking faults an image", "Images a second"]
    print_table(f"An LMDB of {_RECORDS:,} photographs", header, rows)

    def late(storage: Folder, key: bytes) -> Any:
        if "slow_photos" in storage.describe(key):
            time.sleep(_DELAY)
        return usual(storage, key)

    usual, quick = Folder.open, photo_data.class_folders(folder)
    slow = folder / "slow_photos"
    if not slow.exists():
        slow.symlink_to(quick)
    with mock.patch.object(Folder, "open", late):
        contenders = {f"Behind {_DELAY * 1000:g} ms a file": slow, "Local": quick}
        passes = {name: partial(photo_data.feedline_pass, root, folder) for name, root in contenders.items()}
        photo_data.compare_on_photographs("Class folders", passes)


def _measure(database: Path, folder: Path, cold: bool) -> list[str]:
    for _ in photo_data.feedline_pass(photo_data.lmdb(folder, 128), folder)():  # so that no code is left to load
        pass
    with (database / "data.mdb").open("rb") as file:
        os.fsync(file.fileno())
        if cold:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        size = os.fstat(file.fileno()).st_size
    data = photo_data.module(database, folder, cache_dir=folder / "indexes")
    before = _read_bytes()
    data.setup()
    opened, faults, start = _read_bytes(), usage.summed(usage.blocking_faults), time.perf_counter()
    loader = data.train_dataloader()
    rate = sum(len(batch["index"]) for batch in loader) / (time.perf_counter() - start)
    return [
        f"{(opened - before) / size:.2%}",
        f"{(_read_bytes() - opened) / size:.0%}",
        f"{(usage.summed(usage.blocking_faults) - faults) / _RECORDS:.2f}",
        f"{rate:,.0f}",
    ]


def _read_bytes() -> int:
    return usage.summed(lambda process: process.io_counters().read_bytes)
