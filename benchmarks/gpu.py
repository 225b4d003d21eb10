"""Finished batches on a GPU. Each pass ends by waiting for it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks import episodes, image_data
from benchmarks.harness import Pass, compare
from benchmarks.image_data import MEAN, STD, Records
from benchmarks.raw_images import BATCH_SIZE, COUNT, PAD, planes, torchvision_records
from feedline.delivery.tensors import map_tensors
from feedline.delivery.worker_count import default_workers


def run(folder: Path) -> None:
    if not torch.cuda.is_available():
        print("\nThe GPU tables are missing: torch finds no CUDA device.")
        return
    workers, path = default_workers(None), image_data.raw_database(folder, COUNT)
    pixels = np.stack([image for image, _ in Records(path, planes)])
    feedline = partial(image_data.feedline_pass, path, batch_size=BATCH_SIZE, pad=PAD, crop=32, num_workers=workers)
    contenders = {
        "Feedline, resident": partial(feedline, device="cuda", resident=True),
        "Feedline, streamed": partial(feedline, device="cuda", resident=False),
        "Batched torch indexing on a padded float copy on the GPU": partial(_batched_torch, pixels),
        "`DataLoader` and torchvision, pinned": partial(_dataloader, path, workers),
    }
    compare(
        f"{torch.cuda.get_device_name()}: the raw images; batch {BATCH_SIZE}; {workers} workers",
        {name: partial(_finished, prepare) for name, prepare in contenders.items()},
        count=lambda batch: len(batch[1]),
        check=lambda _, batch: image_data.check_augmented(
            map_tensors(torch.Tensor.cpu, batch), pixels.__getitem__, 32, PAD
        ),
        unit="images",
    )

    root = episodes.episode_root(folder, 10 * episodes.COUNT)
    expected = list(episodes.module(root, steps_per_epoch=2).train_dataloader())[1]["rgbs"]

    def episode_pass(**options: Any) -> Pass:
        loader = episodes.module(root, num_workers=workers, **options).train_dataloader()
        return lambda: ((batch["rgbs"].cuda(), batch["pcds"].cuda()) for batch in loader)

    contenders = {
        "Feedline, resident": partial(episode_pass, device="cuda", resident=True),
        "Feedline, streamed": partial(episode_pass, device="cuda", resident=False),
        "Feedline's host batches, then `.cuda()`": episode_pass,
    }
    compare(
        f"The episodes; batch {episodes.BATCH_SIZE}; {workers} workers",
        {name: partial(_finished, prepare) for name, prepare in contenders.items()},
        count=lambda batch: len(batch[0]),
        check=lambda _, batch: torch.testing.assert_close(batch[0].cpu(), expected, rtol=0, atol=0),
        unit="episodes",
    )


def _finished(prepare: Any) -> Pass:
    one_pass = prepare()

    def finished() -> Iterator[Any]:
        yield from one_pass()
        torch.cuda.synchronize()

    return finished


def _batched_torch(pixels: np.ndarray) -> Pass:
    """At its best: a mirrored copy is stored too and a pass's draws are made at once, so a batch is one indexing."""
    padded = torch.nn.functional.pad(
        v2.functional.normalize(torch.tensor(pixels).cuda().float(), MEAN, STD), (PAD,) * 4
    )
    windows = torch.stack([padded, padded.flip(3)]).unfold(3, 32, 1).unfold(4, 32, 1).permute(0, 1, 3, 4, 2, 5, 6)
    labels = torch.arange(COUNT, device="cuda")

    def one_pass() -> Iterator[Any]:
        draws = [torch.randint(size, (COUNT,), device="cuda") for size in (2, 2 * PAD + 1, 2 * PAD + 1)]
        order = torch.randperm(COUNT, device="cuda")
        for indices, mirror, top, left in zip(*(each.split(BATCH_SIZE) for each in (order, *draws)), strict=True):
            yield windows[mirror, indices, top, left], labels[indices]

    return one_pass


def _dataloader(path: Path, workers: int) -> Pass:
    loader = torch.utils.data.DataLoader(
        torchvision_records(path), BATCH_SIZE, True, num_workers=workers, pin_memory=True, persistent_workers=True
    )
    return lambda: ([part.cuda(non_blocking=True) for part in batch] for batch in loader)
