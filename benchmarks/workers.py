"""How workers scale: what they leave of the training process's interpreter, and their rates."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torchvision.transforms import v2

from benchmarks import interpreter, photo_data, speech, trajectories, trajectory_data
from benchmarks.harness import median_ratio, print_table
from feedline import DataModule

_ROUNDS = 5

_loader_of_program: Any = None


class Work(NamedTuple):
    module: Callable[..., DataModule]
    batches: int
    """The batches that are timed for each worker in a round."""

    def loader(self, workers: int) -> Any:
        """A loader whose workers have started. It has one more batch for each of them, which is not timed."""
        loader = self.module(num_workers=workers, steps_per_epoch=workers * (self.batches + 1)).train_dataloader()
        _rate(loader, workers)
        return loader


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


def run(folder: Path) -> None:
    torch.set_num_threads(1)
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
