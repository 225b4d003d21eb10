"""A small source of each kind that keeps one file a sample, under any names."""

import io

import numpy as np
import soundfile

from feedline.datamodules import EpisodeDataModule, SequenceDataModule, VoxelDataModule
from support.episodes import episode_items, save_npy


def write_clip(path, number=0):
    soundfile.write(content := io.BytesIO(), np.full(40, 100 * number + 1, np.int16), 8000, format="wav")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.getvalue())
    return path


def write_cloud(path, number=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"0 0 {number}\n")
    return path


def write_episode_file(path, number=0):
    save_npy(path, episode_items(1, (2, 2), seed=number))
    return path


KINDS = {
    "speech": (SequenceDataModule, write_clip, "{}.wav"),
    "shapes": (VoxelDataModule, write_cloud, "{}.xyz"),
    "episodes": (EpisodeDataModule, write_episode_file, "ep{}.npy"),
}


def write_source(kind, root, folders=("a+0", "b+0"), count=2):
    """The DataModule's class, and the files of its samples in their order."""
    module, write, name = KINDS[kind]
    paths = [root / folder / name.format(number) for folder in folders for number in range(count)]
    return module, [write(path, number) for number, path in enumerate(paths)]
