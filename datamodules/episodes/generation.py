"""A synthetic reaching task: balls on a table, ray-traced, so that colours, points and poses agree."""

import os
import pickle
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from feedline.datamodules.episodes.containers import FORMATS
from feedline.datamodules.episodes.episode import Episode
from feedline.datamodules.episodes.writer import write_episode
from feedline.errors import ConfigError
from feedline.storage.writing import new_path
from feedline.util.arguments import one_of, whole_number

TASK = "synthetic_reach"
MOST_PIXELS = 1024

_TABLE_HEIGHT, _BALL_RADIUS, _GRIPPER_RADIUS, _HOVER = 0.75, 0.06, 0.025, 0.18
_LEAST, _MOST = np.array([-0.05, -0.3]), np.array([0.5, 0.3])
_BALL_COLOURS = ((230, 40, 40), (40, 80, 230))  # variation 0 reaches for the first, and 1 for the second
_POINTING_DOWN = (0.0, 1.0, 0.0, 0.0)


class _Pinhole(NamedTuple):
    """A pinhole camera."""

    eye: np.ndarray
    axes: np.ndarray
    """The camera's axes as rows: the picture's right, its down, and ahead."""

    @classmethod
    def looking(cls, eye: Any, at: Any) -> "_Pinhole":
        ahead = np.subtract(at, eye)
        right = np.cross(ahead, (0.3, 0, 1))
        axes = np.array([right, np.cross(ahead, right), ahead])
        return cls(np.asarray(eye), axes / np.linalg.norm(axes, axis=1, keepdims=True))

    def pixel(self, point: np.ndarray, size: int) -> np.ndarray:
        right, down, ahead = self.axes @ (point - self.eye)
        return np.rint(np.array([right, down]) / ahead * size + (size - 1) / 2).astype(np.int64)

    def picture(self, balls: list[tuple[np.ndarray, float, Any]], size: int) -> tuple[np.ndarray, np.ndarray]:
        """Colours and points, both [3, size, size]."""
        down, right = (np.mgrid[:size, :size] - (size - 1) / 2) / size
        rays = np.stack([right, down, np.ones_like(down)], 2) @ self.axes
        rays /= np.linalg.norm(rays, axis=2, keepdims=True)
        depth = (_TABLE_HEIGHT - self.eye[2]) / rays[..., 2]  # every ray of these cameras meets the table
        squares = np.floor((self.eye + depth[..., None] * rays)[..., :2] / 0.15).sum(2) % 2
        colours = (120 + 25 * squares)[..., None] * np.array([1, 0.9, 0.75])
        for centre, radius, colour in balls:
            along = rays @ (centre - self.eye)
            inside = radius**2 - ((centre - self.eye) ** 2).sum() + along**2
            half_chord = np.sqrt(inside.clip(min=0))
            hit = (inside > 0) & (along - half_chord < depth) & (along > 0)
            depth[hit] = (along - half_chord)[hit]
            colours[hit] = (0.6 + 0.4 * half_chord[hit, None] / radius) * colour
        points = self.eye + depth[..., None] * rays
        return colours.astype(np.uint8).transpose(2, 0, 1), points.astype(np.float32).transpose(2, 0, 1)


def generate_episodes(
    root: str | os.PathLike, episodes: int = 100, *, size: int = 32, format: str = "npy", seed: int = 0
) -> None:
    """Write a new root with `episodes` of each of two variations, and an instructions.pkl of made-up embeddings."""
    one_of("format", format, FORMATS)
    if whole_number("size", size, minimum=1) > MOST_PIXELS:
        raise ConfigError(f"size={size} is above the limit of {MOST_PIXELS:,} pixels a side.")
    numbers = range(whole_number("episodes", episodes, minimum=1))
    whole_number("seed", seed, minimum=0)
    with new_path(root) as folder:
        for number in tqdm(numbers, "Generating", delay=2, leave=False):
            for variation in range(len(_BALL_COLOURS)):
                episode = reaching_episode(variation, size, np.random.default_rng([seed, variation, number]))
                episode = episode if format == "dat" else replace(episode, trajectories=())
                write_episode(folder / f"{TASK}+{variation}" / f"ep{number}.{format}", episode)
        (folder / "instructions.pkl").write_bytes(pickle.dumps({TASK: _embeddings()}))


def reaching_episode(variation: int, size: int, random: np.random.Generator) -> Episode:
    """Hover over the ball, then grasp it. Half of the episodes go back up."""
    places = random.uniform(_LEAST, _MOST, (2, 2))
    while np.linalg.norm(places[0] - places[1]) < 3 * _BALL_RADIUS:
        places = random.uniform(_LEAST, _MOST, (2, 2))
    centres = np.column_stack([places, [_TABLE_HEIGHT + _BALL_RADIUS] * 2])
    balls = [(centre, _BALL_RADIUS, colour) for centre, colour in zip(centres, _BALL_COLOURS, strict=True)]
    start = [*random.uniform(_LEAST, _MOST), random.uniform(1.0, 1.2)]
    above, touching = (centres[variation] + (0, 0, height) for height in (_HOVER, _BALL_RADIUS + _GRIPPER_RADIUS))
    keyframes = [(start, 1), (above, 1), (touching, 0), (above, 0)][: random.integers(3, 5)]
    poses = np.array([[*position, *_POINTING_DOWN, is_open] for position, is_open in keyframes])

    views = [_cameras(pose[:3]) for pose in poses[:-1]]
    pictures, pixels = [], []
    for pose, cameras in zip(poses, views, strict=False):
        scene = [*balls, (pose[:3], _GRIPPER_RADIUS, (245, 245, 245))]
        pictures.append([camera.picture(scene, size) for camera in cameras.values()])
        pixels.append([camera.pixel(pose[:3], size) for camera in cameras.values()])
    rgb, points = (np.array([[picture[part] for picture in step] for step in pictures]) for part in (0, 1))
    return Episode(
        rgb=rgb,
        points=points,
        gripper=poses[:-1].astype(np.float32),
        action=poses[1:].astype(np.float32),
        cameras=list(views[0]),
        gripper_pixels=np.array(pixels),
        trajectories=[np.linspace(*ends, random.integers(3, 9), dtype=np.float32) for ends in pairwise(poses)],
    )


def _cameras(gripper: np.ndarray) -> dict[str, _Pinhole]:
    middle = (0.22, 0, _TABLE_HEIGHT + 0.05)
    return {
        "left_shoulder": _Pinhole.looking((-0.2, 0.3, 1.65), middle),
        "right_shoulder": _Pinhole.looking((-0.2, -0.3, 1.65), middle),
        "wrist": _Pinhole.looking(gripper + np.array([-0.06, 0, 0.3]), gripper - np.array([0, 0, 0.3])),
    }


def _embeddings() -> dict[int, torch.Tensor]:
    """The same for every seed, so that roots can share them."""
    generator = torch.Generator().manual_seed(0)
    meanings, wordings = torch.randn(2, 1, 1, 512, generator=generator), torch.randn(2, 3, 53, 512, generator=generator)
    return {variation: phrasings.clone() for variation, phrasings in enumerate(meanings + 0.3 * wordings)}
