"""Robots whose joints have names, and whose cameras have depth maps."""

import json
from pathlib import Path

import h5py
import numpy as np

from support import trajectories as made


def named_robot(root, action=("x", "y", "gripper"), state=("x", "y"), fps=made.FPS, lengths=made.LENGTHS):
    """A LeRobot set with `trajectories`' values under these names."""
    made.write_lerobot(root, lengths, version="v2.1", video=False)
    file = root / "meta/info.json"
    info = json.loads(file.read_text())
    info["features"]["action"]["names"] = list(action)
    info["features"]["observation.state"]["names"] = {"motors": list(state)}
    file.write_text(json.dumps(info | {"fps": fps}))
    return root


def write_demos(path, lengths=(6,), *, libero=False, **keys):
    """A robomimic file of these arrays, which hold all episodes end to end. `__` in a name stands for a slash."""
    with h5py.File(path, "w") as file:
        for number, rows in enumerate(made.rows_by_episode(lengths)):
            for name, values in ({"actions": made.actions(np.arange(sum(lengths)))} | keys).items():
                file[f"data/demo_{number}/{name.replace('__', '/')}"] = values[rows]
        if libero:
            file["data"].attrs["macros_image_convention"] = "opengl"
    return path


def with_depth(path, shape=(40, 48), dtype="float32", **options):
    """Six frames of a camera whose depth is 1,000 plus its red level, and of another camera."""
    pixels = np.random.default_rng(0).integers(1, 256, (6, 40, 48, 3), np.uint8)
    depth = (pixels[..., 0] + 1000.0).astype(dtype).reshape(6, *shape)
    cameras = {"obs__top_image": pixels, "obs__wrist_image": pixels, "obs__top_depth": depth}
    return write_demos(path, **cameras, **options), pixels


def whole(data, split="train", **options):
    return data.batch(split, range(len(data.dataset(split))), **options)


def write_two_robots(root=Path(), lengths=(9, 12, 7, 10, 4, 5)):
    """ACT's episodes and a robomimic file, whose actions follow from their states, in units that are far apart."""
    rows = np.arange(sum(lengths))
    joints = 100 + 50 * np.sin(rows[:, None] / 9 + np.arange(14))
    (root / "aloha").mkdir()
    for number, own in enumerate(made.rows_by_episode(lengths)):
        with h5py.File(root / f"aloha/episode_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = joints[own], joints[own] + 3
            file["observations/images/top"] = made.pictures(own)
    hand = np.cos(rows[:, None] / 5 + np.arange(3))
    observed = {
        "obs__robot0_eef_pos": hand,
        "obs__agentview_image": made.pictures(rows + 7),
        "obs__robot0_eye_in_hand_image": made.pictures(rows)[:, ::-1],
    }
    actions = hand[:, np.arange(7) % 3] / 100
    return root / "aloha", write_demos(root / "panda.hdf5", lengths, actions=actions, **observed)
