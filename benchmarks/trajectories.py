"""Windows of robot demonstrations, on one thread, beside LeRobot, robomimic and the decoder alone."""

import contextlib
import io
import json
import multiprocessing
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from benchmarks import startup, trajectory_data
from benchmarks.harness import Pass, compare, print_table
from feedline.datamodules import TrajectoryDataModule

_PUSHT = {"observation.image": [-1, 0], "observation.state": [-1, 0], "action": list(range(-1, 15))}
_ARM = {"observation.images.front": [0], "observation.images.top": [0], "action": list(range(50))}
_OBSERVATIONS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos", "object")
_LIFT = dict.fromkeys(["actions", *(f"obs/{name}" for name in _OBSERVATIONS)], range(-1, 16))


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    pusht, arm = trajectory_data.pusht(folder, 70, one_video=True), trajectory_data.arm(folder)
    _compare_videos("PushT: 210 episodes of 96x96 AV1; 2 frames, 2 states, 16 actions", pusht, _PUSHT, folder, 64, 8)
    _compare_videos("Two cameras of 640x480 AV1; 1 frame of each, 1 state, 50 actions", arm, _ARM, folder, 8, 8)
    lift = trajectory_data.lift(folder, 20)
    compare(
        "Lift: 220 demonstrations; windows of 17 steps over 5 low-dimensional keys; batches of 64",
        {
            "Feedline": partial(_feedline, lift, _LIFT, folder, 64, None, keys=list(_LIFT)),
            "robomimic, everything cached": partial(_robomimic, lift),
        },
        count=lambda batch: len(batch["actions"]),
        check=lambda _, batch: np.testing.assert_equal(batch["actions"].shape, (64, 17, 7)),
        unit="windows",
    )
    _print_growth(folder)


def _compare_videos(title: str, root: Path, window: dict[str, list[int]], folder: Path, size: int, most: int) -> None:
    cameras = [name for name in window if "image" in name]

    def check(name: str, batch: Any) -> None:
        assert all(len(batch[camera]) == size for camera in cameras), name
        assert name.startswith("PyAV") or all(batch[camera].dtype == torch.float32 for camera in cameras), name

    feedline = partial(_feedline, root, window, folder, size, most)
    contenders = {
        "Feedline": partial(feedline, pack=False),
        "Feedline, packed": partial(feedline, pack=True),
        "`LeRobotDataset`, torchcodec": partial(_lerobot, root, window, size, most),
        "PyAV alone, to RGB": partial(_pyav, root, cameras, len(window[cameras[0]]), size, most, to_rgb=True),
        "PyAV alone, left as YUV": partial(_pyav, root, cameras, len(window[cameras[0]]), size, most, to_rgb=False),
    }
    pairs = [("Feedline, packed", "`LeRobotDataset`, torchcodec")]
    forget = partial(shutil.rmtree, folder / "packs", ignore_errors=True) if window is _PUSHT else None
    compare(title, contenders, count=lambda _: size, check=check, unit="windows", pairs=pairs, forget=forget)


def _module(source: Path, window: Any, folder: Path, size: int, **options: Any) -> TrajectoryDataModule:
    common = {"batch_size": size, "num_workers": 0, "cache_dir": folder / "packs"}
    return TrajectoryDataModule(train=source, window=window, **common, **options)


def _feedline(source: Path, window: Any, folder: Path, size: int, most: int | None, **options: Any) -> Pass:
    return _module(source, window, folder, size, steps_per_epoch=most, **options).train_dataloader().__iter__


def _lerobot(root: Path, window: dict[str, list[int]], size: int, most: int) -> Pass:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    fps = json.loads((root / "meta/info.json").read_text())["fps"]
    times = {name: [step / fps for step in steps] for name, steps in window.items()}
    # Its float32 times miss the default tolerance in a video of this length.
    dataset = LeRobotDataset("local/set", root, delta_timestamps=times, video_backend="torchcodec", tolerance_s=0.01)
    return lambda: islice(DataLoader(dataset, size, shuffle=True), most)


def _pyav(root: Path, cameras: list[str], frames: int, size: int, most: int, *, to_rgb: bool) -> Pass:
    """It only seeks and decodes, on files that are already open."""
    videos = {camera: av.open(next((root / "videos" / camera).rglob("*.mp4"))).streams.video[0] for camera in cameras}
    convert, random = av.video.reformatter.VideoReformatter().reformat, np.random.default_rng(0)
    for video in videos.values():
        video.codec_context.thread_count = 1

    def window(video: Any, first: int) -> list[Any]:
        video.container.seek(tick := first * video.duration // video.frames, stream=video)
        found = islice((frame for frame in video.container.decode(video) if frame.pts >= tick), frames)
        return [convert(frame, format="rgb24", threads=1).to_ndarray() if to_rgb else frame for frame in found]

    def one_pass() -> Iterator[Any]:
        for firsts in random.integers(videos[cameras[0]].frames - frames, size=(most, size)).tolist():
            yield {camera: [window(video, first) for first in firsts] for camera, video in videos.items()}

    return one_pass


def _robomimic(path: Path) -> Pass:
    with contextlib.redirect_stdout(io.StringIO()):
        from robomimic.utils import obs_utils
        from robomimic.utils.dataset import SequenceDataset

        obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": list(_OBSERVATIONS)}})
        options = {"frame_stack": 2, "seq_length": 16, "get_pad_mask": True, "load_next_obs": False}
        dataset = SequenceDataset(str(path), _OBSERVATIONS, ["actions"], hdf5_cache_mode="all", **options)
    return DataLoader(dataset, 64, shuffle=True).__iter__


def _print_growth(folder: Path) -> None:
    cases = {
        f"PushT, {3 * copies:,} episodes in {copies:,} videos": (
            trajectory_data.pusht(folder, copies, one_video=False),
            _PUSHT,
        )
        for copies in (70, 700)
    } | {f"Lift, {11 * copies:,} demonstrations": (trajectory_data.lift(folder, copies), _LIFT) for copies in (20, 200)}
    rows = []
    for name, (source, window) in cases.items():
        shutil.rmtree(folder / "packs", ignore_errors=True)
        make = partial(_module, source, window, folder, 64, keys=list(window), pack=False)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            first, second = (pool.apply(_measure, (make,)) for _ in range(2))
        rows.append([name, first[0], *second[:2], first[2], second[2], second[3]])
    header = ["Data", "First start", "Later starts", "Windows a second", "Memory added at first", "Later", "Open files"]
    print_table("Ten times the episodes, unpacked", header, rows)


def _measure(make: Any) -> list[str]:
    before, data = psutil.Process().num_fds(), make()
    return [*startup.measure(lambda: data, 60), str(psutil.Process().num_fds() - before)]
