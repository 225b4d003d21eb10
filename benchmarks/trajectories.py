"""Windows of robot demonstrations, beside LeRobot, robomimic and the decoder alone."""

import contextlib
import io
import json
import shutil
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from benchmarks import trajectory_data
from benchmarks.harness import Pass, compare
from benchmarks.image_data import WORKERS, split_over_processes
from feedline.datamodules import TrajectoryDataModule

PUSHT = {"observation.image": [-1, 0], "observation.state": [-1, 0], "action": list(range(-1, 15))}
_ARM = {"observation.images.front": [0], "observation.images.top": [0], "action": list(range(50))}
_G1 = {"observation.images.cam_high": [-1, 0], "action": list(range(16))}
_OBSERVATIONS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos", "object")
LIFT = dict.fromkeys(["actions", *(f"obs/{name}" for name in _OBSERVATIONS)], range(-1, 16))

_ROUNDS = 5
_LEROBOT, _TO_RGB, _AS_YUV = "`LeRobotDataset`, torchcodec", "PyAV alone, to RGB", "PyAV alone, left as YUV"


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    pusht, arm = trajectory_data.pusht(folder, 70, one_video=True), trajectory_data.arm(folder)
    _compare_peers("PushT: 210 episodes of 96x96 AV1; 2 frames, 2 states, 16 actions", pusht, PUSHT, folder, 64, 40)
    _compare_sizes(folder)
    _compare_peers("Two cameras of 640x480 AV1; 1 frame of each, 1 state, 50 actions", arm, _ARM, folder, 8, 20)
    lift = trajectory_data.lift(folder, 20)
    compare(
        f"Lift: 220 demonstrations; windows of 17 steps over 5 low-dimensional keys; batches of 64; {WORKERS} workers",
        {
            "Feedline": partial(_feedline, lift, LIFT, folder, 64, None, keys=list(LIFT)),
            "robomimic, everything cached": partial(_robomimic, lift, WORKERS),
            "robomimic, everything cached, no workers": partial(_robomimic, lift, 0),
        },
        count=lambda batch: len(batch["actions"]),
        check=lambda _, batch: np.testing.assert_equal(batch["actions"].shape, (64, 17, 7)),
        unit="windows",
        rounds=_ROUNDS,
    )


def _compare_peers(title: str, root: Path, window: dict[str, list[int]], folder: Path, size: int, most: int) -> None:
    feedline = partial(_feedline, root, window, folder, size, most)
    contenders = {
        "Feedline": partial(feedline, pack=False),
        "Feedline, packed": partial(feedline, pack=True),
        _LEROBOT: partial(_lerobot, root, window, size, most),
    }
    forget = partial(shutil.rmtree, folder / "packs", ignore_errors=True) if window is PUSHT else None
    _compare_videos(title, contenders, root, window, size, most, pairs=[("Feedline, packed", _LEROBOT)], forget=forget)


def _compare_sizes(folder: Path) -> None:
    root, size, most = trajectory_data.original("lerobot_v21_g1_480p"), 16, 20
    feedline = partial(_feedline, root, _G1, folder, size, most, keys=list(_G1), pack=False)
    contenders = {
        "Feedline, full size": feedline,
        "Feedline, full size as bytes": partial(feedline, dtype="uint8"),
        "Feedline, resized to 224": partial(feedline, resize=224),
    }
    pairs = [(name, limit) for name in list(contenders)[1:] for limit in (_TO_RGB, _AS_YUV)]
    title = "A humanoid's camera, 640x480 AV1 as recorded; 2 frames, 16 actions"
    _compare_videos(title, contenders, root, _G1, size, most, pairs=pairs)


def _compare_videos(
    title: str, contenders: dict[str, Any], root: Path, window: dict[str, Any], size: int, most: int, **options: Any
) -> None:
    """Compare the contenders on windows of video, with PyAV as the limit."""
    cameras = [name for name in window if "image" in name]

    def check(name: str, batch: Any) -> None:
        assert all(len(batch[camera]) == size for camera in cameras), name
        if name not in (_TO_RGB, _AS_YUV):
            dtype = torch.uint8 if name.endswith("bytes") else torch.float32
            assert all(batch[camera].dtype == dtype for camera in cameras), name

    pyav = partial(_pyav, root, cameras, len(window[cameras[0]]), size, most)
    contenders = contenders | {_TO_RGB: partial(pyav, to_rgb=True), _AS_YUV: partial(pyav, to_rgb=False)}
    options |= {"count": lambda _: size, "check": check, "unit": "windows", "rounds": _ROUNDS}
    compare(f"{title}; batches of {size}; {WORKERS} workers", contenders, **options)


def module(source: Path, window: Any, folder: Path, size: int, **options: Any) -> TrajectoryDataModule:
    options = {"batch_size": size, "num_workers": WORKERS, "cache_dir": folder / "packs"} | options
    return TrajectoryDataModule(train=source, window=window, **options)


def _feedline(source: Path, window: Any, folder: Path, size: int, most: int | None, **options: Any) -> Pass:
    return module(source, window, folder, size, steps_per_epoch=most, **options).train_dataloader().__iter__


def _lerobot(root: Path, window: dict[str, list[int]], size: int, most: int) -> Pass:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    fps = json.loads((root / "meta/info.json").read_text())["fps"]
    times = {name: [step / fps for step in steps] for name, steps in window.items()}
    # Its float32 times miss the default tolerance in a video of this length.
    dataset = LeRobotDataset("local/set", root, delta_timestamps=times, video_backend="torchcodec", tolerance_s=0.01)
    sampler = RandomSampler(dataset, num_samples=size * most)
    return DataLoader(dataset, size, sampler=sampler, num_workers=WORKERS, persistent_workers=True).__iter__


def _pyav(root: Path, cameras: list[str], frames: int, size: int, most: int, *, to_rgb: bool) -> Pass:
    """A pass that only seeks and decodes, in files that each process keeps open, and hands no pixels over."""
    convert = av.video.reformatter.VideoReformatter().reformat

    @cache
    def videos_of(camera: str) -> list[Any]:
        paths = sorted(path for path in (root / "videos").rglob("*.mp4") if camera in path.parts)
        videos = [av.open(path).streams.video[0] for path in paths]
        for video in videos:
            video.codec_context.thread_count = 1
        return videos

    def decode_window(videos: list[Any], random: np.random.Generator) -> int:
        video = videos[random.integers(len(videos))]
        tick = int(random.integers(video.frames - frames)) * video.duration // video.frames
        video.container.seek(tick, stream=video)
        found = islice((frame for frame in video.container.decode(video) if frame.pts >= tick), frames)
        return len([convert(frame, format="rgb24", threads=1).to_ndarray() if to_rgb else frame for frame in found])

    def decode_batch(seed: int) -> dict[str, list[int]]:
        random = np.random.default_rng(seed)
        return {camera: [decode_window(videos_of(camera), random) for _ in range(size)] for camera in cameras}

    return split_over_processes(range(most), decode_batch)


def _robomimic(path: Path, workers: int) -> Pass:
    with contextlib.redirect_stdout(io.StringIO()):
        from robomimic.utils import obs_utils
        from robomimic.utils.dataset import SequenceDataset

        obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": list(_OBSERVATIONS)}})
        options = {"frame_stack": 2, "seq_length": 16, "get_pad_mask": True, "load_next_obs": False}
        dataset = SequenceDataset(str(path), _OBSERVATIONS, ["actions"], hdf5_cache_mode="all", **options)
    return DataLoader(dataset, 64, shuffle=True, num_workers=workers, persistent_workers=workers > 0).__iter__
