"""Photographs in Parquet with row groups of 100 MB, more of them than Feedline keeps in memory."""

import multiprocessing
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import photo_data, photo_peers, startup
from benchmarks.harness import print_table
from feedline import DataModule
from feedline.storage.fetching.shared_blocks import SharedBlocks

_FILES = 6


def run(folder: Path) -> None:
    files, rows = _names_for_one_file(folder, _FILES), []
    contenders = {
        "Feedline, Parquet": partial(photo_data.first_pass, files, folder),
        "Feedline, LMDB": partial(photo_data.first_pass, photo_data.lmdb(folder, 10_000), folder),
        "`datasets`": partial(photo_peers.hugging_face, files, folder / "datasets"),
    }
    photo_data.compare_on_photographs(f"{_FILES * photo_data.COUNT:,} rows", contenders, rounds=5)
    for count in (2 * _FILES, 20 * _FILES):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append(pool.apply(_measure, (_names_for_one_file(folder, count), folder)))
    print_table("A whole epoch", ["Files", "Read", "Images a second", "Peak memory added, over all processes"], rows)


def _names_for_one_file(folder: Path, count: int) -> list[Path]:
    links = [folder / f"link_{number}.parquet" for number in range(count)]
    for link in links:
        if not link.exists():
            link.symlink_to(photo_data.parquet(folder).absolute())
    return links


def _measure(files: list[Path], folder: Path) -> list[str]:
    """An epoch's table row. It counts loads into the shared blocks, as the system also counts reads from them."""

    def counted(*arguments: Any) -> tuple[int, int]:
        parts, size = write(*arguments)
        with loaded.get_lock():
            loaded.value += size
        return parts, size

    def opened() -> DataModule:
        data = photo_data.module(files, folder)
        data.setup()
        loaded.value = 0
        return data

    write, loaded = SharedBlocks._write, multiprocessing.get_context("fork").Value("q")
    with mock.patch.object(SharedBlocks, "_write", counted):
        _, rate, memory = startup.measure(opened, most_batches=None)
    size = sum(file.stat().st_size for file in files)
    return [f"{size / 1e9:.1f} GB", f"{loaded.value / size:.2f}x", rate, memory]
