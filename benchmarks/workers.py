"""How workers scale: what they leave of the training process's interpreter, their rates, and their memory."""

import multiprocessing
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torchvision.transforms import v2

from benchmarks import interpreter, photo_data, speech, startup, trajectories, trajectory_data, usage
from benchmarks.harness import median_ratio, print_table
from feedline import DataModule
from feedline.datamodules import ImageDataModule

_ROUNDS, _MANY_WORKERS = 5, 16

_loader_of_program: Any = None


class Work(NamedTuple):
    module: Callable[..., DataModule]
    batches: int
    """That are timed for each worker in a round."""

    def loader(self, workers: int) -> Any:
        """It has one more batch for each worker, which is not timed. Its workers have started."""
        loader = self.module(num_workers=workers, steps_per_epoch=workers * (self.batches + 1)).train_dataloader()
        _rate(loader, workers)
        return loader


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    _print_scaling(folder)
    _print_memory(folder)


def _works(folder: Path) -> dict[str, Work]:
    photos = partial(photo_data.module, photo_data.lmdb(folder), folder, batch_size=32)
    utterances = partial(speech.module, speech.corpus(folder), speech.RATE, folder / "cache")
    pusht = trajectory_data.pusht(folder, 70, one_video=True)
    windows = partial(trajectories.module, pusht, trajectories.PUSHT, folder, 64, pack=False)
    return {
        "ImageNet's training recipe": Work(photos, 16),
        "The same, packed": Work(partial(photos, pack=True), 32),
        "With RandAugment": Work(partial(photos, augment=v2.RandAugment()), 10),
        "LibriSpeech": Work(utterances, 28),
        "PushT's video windows": Work(windows, 28),
    }


def _print_scaling(folder: Path) -> None:
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        programs = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2)]
        rows = [[name, *_scaling(work, programs)] for name, work in _works(folder).items()]
    header = [
        "Work",
        "One worker, samples a second",
        "It holds the training process's interpreter for",
        "So that interpreter allows, by arithmetic",
        "Two workers, against one",
        "Against two programs of one worker each",
    ]
    print_table("Workers and the training process", header, rows)


def _scaling(work: Work, programs: list[ProcessPoolExecutor]) -> list[str]:
    def in_both(function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return [future.result() for future in [program.submit(function, *arguments) for program in programs]]

    one, two = work.loader(1), work.loader(2)
    for _ in work.module(num_workers=2).train_dataloader():  # a whole epoch, for whatever is indexed on the way
        pass
    in_both(_start_program, work)
    share = interpreter.share_held(one.__iter__)
    rounds = [(_rate(one, 1), _rate(two, 2), sum(in_both(_rate_of_program))) for _ in range(_ROUNDS)]
    alone, together, apart = zip(*rounds, strict=True)
    ratios = median_ratio(together, alone), median_ratio(together, apart)
    return [f"{statistics.median(alone):,.0f}", *_share_and_ceiling(share), *ratios]


def _share_and_ceiling(share: float | None) -> list[str]:
    if share is None:
        return ["missing", "missing"]
    return [f"{share:.1%}", f"{1 / max(share, 1 / interpreter.LOOKS):,.0f} cores"]


def _rate(loader: Any, workers: int) -> float:
    """Samples a second, from when each worker has given a batch."""
    batches = iter(loader)
    for _ in islice(batches, workers):
        pass
    start = time.perf_counter()
    return sum(len(batch["index"]) for batch in batches) / (time.perf_counter() - start)


def _start_program(work: Work) -> None:
    global _loader_of_program
    torch.set_num_threads(1)
    _loader_of_program = work.loader(1)


def _rate_of_program() -> float:
    return _rate(_loader_of_program, 1)


def _print_memory(folder: Path) -> None:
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
