"""Episode files in the authors' layout, written without Feedline."""

import numpy as np
import torch

STORED_CAMERAS = ("left_shoulder", "right_shoulder", "wrist")


def episode_items(steps, size=(6, 8), seed=0, cameras=STORED_CAMERAS):
    """Each observation is a strided view of all keyframes, and so carries them all when pickled."""
    generator = torch.Generator().manual_seed(seed)
    shape = (steps + 1, len(cameras), 3, *size)
    rgb = 2 * (torch.randint(256, shape, generator=generator) / 255 - 0.5)
    keyframes = torch.stack([rgb, torch.randn(shape, generator=generator)], 1).transpose(1, 2)
    poses = torch.randn(steps + 1, 1, 8, generator=generator)
    random = np.random.default_rng(seed)
    pixels = [{name: tuple(random.integers(-1, size[::-1]).tolist()) for name in cameras} for _ in poses]
    return [
        list(range(steps)),
        list(keyframes[:-1]),
        [p.clone() for p in poses[1:]],
        pixels,
        [p.clone() for p in poses[:-1]],
    ]


def save_npy(path, items):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.fromiter(items, object))
    return items


def write_root(root, lengths, taskvar="task+0", **options):
    return [
        save_npy(root / taskvar / f"ep{number}.npy", episode_items(steps, seed=number, **options))
        for number, steps in enumerate(lengths)
    ]
