"""Multi-camera episodes, rescaled and padded."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.data import default_collate
from torchvision.transforms import InterpolationMode, RandomCrop, functional

from benchmarks.harness import Pass, compare
from benchmarks.startup import print_startup
from feedline.datamodules import EpisodeDataModule
from feedline.datamodules.episodes import Episode, write_episode

COUNT, STEPS, LENGTH, SIDE, BATCH_SIZE = 48, 5, 6, 128, 16
CAMERAS = ("left_shoulder", "right_shoulder", "wrist")
SHAPES = {"rgbs": (BATCH_SIZE, LENGTH, 3, 4, SIDE, SIDE), "pcds": (BATCH_SIZE, LENGTH, 3, 3, SIDE, SIDE)}


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    root = episode_root(folder, COUNT)
    files = sorted(root.glob("*/*.npy"))
    unpickle = partial(np.load, allow_pickle=True)

    def feedline(**options: Any) -> Pass:
        loader = module(root, **options).train_dataloader()
        return lambda: loader

    def check(name: str, batch: Any) -> None:
        if {key: batch[key].shape for key in SHAPES} != SHAPES:
            raise AssertionError(f"{name} gives other shapes")
        real, padding = batch["rgbs"][:, :STEPS, :, :3], batch["rgbs"][:, STEPS:]
        if "Limit" not in name and (abs(real.std() - 0.58) > 0.01 or padding.any()):
            raise AssertionError(f"{name} gives other values")

    compare(
        f"{STEPS} steps padded to {LENGTH}, 3 cameras of {SIDE}x{SIDE}, rescaled; batch {BATCH_SIZE}; one thread",
        {
            "Feedline": feedline,
            "Limit: filling one reused batch": _fill,
            "Feedline with `pack=False`, all cached": partial(feedline, pack=False),
            "The per-episode recipe, all cached": lambda: _recipe(list(map(unpickle, files)).__getitem__),
            "The per-episode recipe, unpickling each time": partial(_recipe, lambda index: unpickle(files[index])),
        },
        count=lambda batch: len(batch["rgbs"]),
        check=check,
        unit="episodes",
    )
    sizes = {f"{count} episodes": partial(module, episode_root(folder, count)) for count in (COUNT, 10 * COUNT)}
    print_startup("Episodes: starting up", sizes, folder)


def module(root: Path, **options: Any) -> EpisodeDataModule:
    defaults = {"max_episode_length": LENGTH, "batch_size": BATCH_SIZE, "num_workers": 0}
    return EpisodeDataModule(train=root, cache_dir=root.parent / "packs", **defaults | options)


def episode_root(folder: Path, count: int) -> Path:
    root, random, shape = folder / f"episodes_{count}", np.random.default_rng(0), (STEPS, 3, 3, SIDE, SIDE)
    for number in range(0 if root.exists() else count):
        episode = Episode(
            rgb=random.integers(256, size=shape, dtype=np.uint8),
            points=random.random(shape, np.float32),
            gripper=random.random((STEPS, 8)),
            action=random.random((STEPS, 8)),
            cameras=CAMERAS,
            gripper_pixels=random.integers(SIDE, size=(STEPS, 3, 2)),
        )
        write_episode(root / "task+0" / f"ep{number}.npy", episode)
    return root


def _fill() -> Pass:
    batch = {key: torch.zeros(shape) for key, shape in SHAPES.items()}
    return lambda: ({key: values.fill_(1) for key, values in batch.items()} for _ in range(COUNT // BATCH_SIZE))


def _recipe(load: Callable[[int], Any]) -> Pass:
    def one_pass() -> Iterator[Any]:
        for indices in torch.randperm(COUNT).split(BATCH_SIZE):
            yield default_collate([_sample(load(index)) for index in indices.tolist()])

    return one_pass


def _sample(items: Any) -> dict[str, Any]:
    """Colours, map and points go through torchvision as one tensor, which is its quickest way."""
    observations = torch.stack(items[1])[:, [2, 0, 1]]
    marks = torch.zeros(STEPS, 3, 1, SIDE, SIDE)
    for step in range(STEPS):
        for camera, name in enumerate(np.roll(CAMERAS, 1)):
            marks[step, camera, 0, *items[3][step][name][::-1]] = 1
    images = torch.cat([observations[:, :, 0], marks, observations[:, :, 1]], 2).flatten(0, 1)
    side = int(SIDE * np.random.uniform(0.75, 1.25))
    images = functional.resize(images, [side, side], InterpolationMode.NEAREST)
    if side < SIDE:
        images = functional.pad(images, [0, 0, SIDE - side, SIDE - side], padding_mode="reflect")
    images = RandomCrop(SIDE)(images).unflatten(0, (STEPS, 3))
    steps = {
        "rgbs": images[:, :, :4],
        "pcds": images[:, :, 4:],
        "action": torch.cat(items[2]),
        "gripper": torch.cat(items[4]),
    }
    sample = {key: pad(values, (0, 0) * (values.ndim - 1) + (0, LENGTH - STEPS)) for key, values in steps.items()}
    frames = torch.tensor(items[0] + [-1] * (LENGTH - STEPS))
    return sample | {"frame_id": frames, "padding_mask": frames >= 0, "task": "task", "variation": 0}
