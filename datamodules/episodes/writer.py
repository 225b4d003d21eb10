"""Writing episode files that Hiveformer's loaders read too."""

import os
import pickle
from typing import Any

import numpy as np
import torch

from feedline.datamodules.episodes.containers import FORMATS
from feedline.datamodules.episodes.episode import Episode, as_floats
from feedline.errors import ConfigError
from feedline.storage.writing import new_path
from feedline.util.extras import import_extra

_PROTOCOL = 4


def write_episode(path: str | os.PathLike, episode: Episode) -> None:
    """Write a new .npy, .pkl or .dat file. Each step holds its own images only, and is numbered from 0."""
    with new_path(path) as draft:
        suffix = draft.suffix.lower()
        if suffix[1:] not in FORMATS:
            raise ConfigError(f"An episode file ends in {', '.join(FORMATS)}, and {path} does not.")
        items = _items(episode, one_array=suffix == ".dat")
        if suffix == ".npy":
            with draft.open("wb") as file:
                np.save(file, np.fromiter(items, object))
        elif suffix == ".pkl":
            draft.write_bytes(pickle.dumps(items, _PROTOCOL))
        else:
            draft.write_bytes(import_extra("blosc", extra="episodes").compress(pickle.dumps(items, _PROTOCOL)))


def _items(episode: Episode, *, one_array: bool) -> list[Any]:
    def tensors(arrays: Any) -> list[torch.Tensor]:
        return [torch.from_numpy(np.array(array, np.float32)) for array in arrays]

    rgb = np.asarray(episode.rgb)
    if rgb.dtype != np.uint8 and not abs(rgb).max() <= 1:
        raise ConfigError(f"Colours must be uint8 or lie on -1 to 1, but these {rgb.dtype} reach {abs(rgb).max()}.")
    observations = np.stack([as_floats(rgb), np.asarray(episode.points)], 2, dtype=np.float32)
    pixels = [] if episode.gripper_pixels is None else np.rint(episode.gripper_pixels).astype(int).tolist()
    items = [
        list(range(len(observations))),
        observations if one_array else tensors(observations),
        tensors(np.asarray(episode.action)[:, None]),
        [dict(zip(episode.cameras, map(tuple, step), strict=True)) for step in pixels + pixels[-1:]],
        tensors(np.asarray(episode.gripper)[:, None]),
    ]
    return [*items, tensors(episode.trajectories)] if one_array or len(episode.trajectories) else items
