"""What mixing costs: the same samples through a mixture and through its modules, and a start at a large size."""

import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import image_data, photo_data, speech
from benchmarks.harness import Pass, compare, print_table
from feedline import BatchDataset, DataModule
from feedline.datamodules import CombinedDataModule, LMDBDataModule
from feedline.draws import Draws

NAMES = ("a", "b", "c")
MODULES, SAMPLES_IN_EACH = 100, 1_000_000
RAW_RECORDS = 50_000

Make = Callable[..., DataModule]


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds = pool.apply(_start_and_resume)
    title = f"{MODULES} modules of {SAMPLES_IN_EACH:,} generated samples each, with unequal shares"
    print_table(title, ["From the opened modules to", "Time"], [[name, f"{each:.2f} s"] for name, each in seconds])

    photographs = partial(photo_data.module, photo_data.lmdb(folder, 640), folder)
    _compare("Photographs, cropped at random to 224", photographs, batch_size=photo_data.BATCH_SIZE)

    utterances = partial(speech.module, speech.corpus(folder), speech.RATE, folder / "cache")
    _compare("LibriSpeech's FLAC files, in buckets", utterances, batch_size=speech.BATCH_SIZE, bucket=True)

    recipe = {"mean": image_data.MEAN, "std": image_data.STD, "pad": 4, "crop": 32, "mirror": True}
    records = partial(LMDBDataModule, train=image_data.raw_database(folder, RAW_RECORDS), **recipe)
    _compare("Generated raw 3x32x32 records, which need no decoding", records, batch_size=256)


def _compare(title: str, make: Make, **batching: Any) -> None:
    """The modules are alike and have equal shares, so an epoch of the mixture has the samples of one of each."""
    batching["num_workers"] = image_data.WORKERS
    compare(
        f"{title}; three modules; batch {batching['batch_size']}; {image_data.WORKERS} workers",
        {"Mixed": partial(_mixed, make, batching), "Each module alone": partial(_in_turn, make, batching)},
        count=lambda batch: len(batch["index"]),
        check=_check,
    )


def _mixed(make: Make, batching: dict[str, Any]) -> Pass:
    modules = {name: make() for name in NAMES}
    loader = CombinedDataModule(modules=modules, mix=dict.fromkeys(NAMES, 1), **batching).train_dataloader()
    return lambda: loader


def _in_turn(make: Make, batching: dict[str, Any]) -> Pass:
    loaders = [make(**batching).train_dataloader() for _ in NAMES]
    return lambda: chain(*loaders)


def _check(name: str, batch: Any) -> None:
    if name == "Mixed" and len(batch["source"].unique()) < 2:
        raise AssertionError("A batch of the mixture has the samples of one module")


class Numbers(BatchDataset):
    """Samples that cost nothing to open or to read, so that all the time is the mixture's."""

    def __len__(self) -> int:
        return SAMPLES_IN_EACH

    def build(self, indices: np.ndarray, draws: Draws | None) -> dict[str, Any]:
        return {"index": torch.from_numpy(indices), "value": torch.from_numpy(indices).float()}


class NumbersDataModule(DataModule):
    def open_dataset(self, source: Any) -> BatchDataset:
        return Numbers()


def _large_mixture() -> CombinedDataModule:
    modules = {f"set {number}": NumbersDataModule(train=f"set {number}") for number in range(MODULES)}
    for module in modules.values():
        module.setup("fit")
    mix = {name: number + 1.0 for number, name in enumerate(modules)}
    return CombinedDataModule(modules=modules, mix=mix, batch_size=256, num_workers=image_data.WORKERS)


def _start_and_resume() -> list[tuple[str, float]]:
    data = _large_mixture()
    start = time.perf_counter()
    batches = iter(data.train_dataloader())
    next(batches)
    started = time.perf_counter() - start

    data.cursor.position = 987_654_321_000
    state = data.state_dict()
    resumed = _large_mixture()
    start = time.perf_counter()
    resumed.load_state_dict(state)
    next(iter(resumed.train_dataloader()))
    seconds = time.perf_counter() - start
    if resumed.cursor.position <= 987_654_321_000:
        raise AssertionError("The mixture started again from the beginning")
    return [("The first batch", started), ("The first batch after a resume, 10^12 samples in", seconds)]
