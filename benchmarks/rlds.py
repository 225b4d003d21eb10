"""Windows of an RLDS set under a global shuffle, beside decoding their pictures alone."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import simplejpeg
import torch

from benchmarks.harness import Pass, compare, print_table
from benchmarks.image_data import WORKERS, split_over_processes
from benchmarks.trajectories import module
from benchmarks.trajectory_data import original
from feedline.codecs.tfrecord import FOOTER_BYTES, HEADER_BYTES, example_lists, record_size, string_places

_CAMERAS = ("observation/image_0", "observation/image_1")
_WINDOW = dict.fromkeys(_CAMERAS, (-1, 0)) | {"action": range(8)}
_COPIES, _BATCH_SIZE = 40, 64
"""With so many copies, a batch seldom needs a picture twice."""
_ALONE = "simplejpeg alone, from memory"


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    root = _bridge(folder)
    windows = _pictures_of_windows(next(root.glob("*.tfrecord-*"))) * _COPIES

    def check(name: str, batch: Any) -> None:
        if name != _ALONE:
            assert all(batch[camera].shape == (_BATCH_SIZE, 2, 3, 64, 64) for camera in _CAMERAS), name

    compare(
        f"Bridge: {len(windows):,} windows of 2 frames of two 64x64 cameras, and 8 actions; {WORKERS} workers",
        {
            "Feedline": partial(_feedline, root, folder),
            "Feedline, as bytes": partial(_feedline, root, folder, dtype="uint8"),
            _ALONE: partial(_decoding, windows),
        },
        count=lambda batch: len(batch["index"]),
        check=check,
        unit="windows",
        pairs=[("Feedline, as bytes", _ALONE)],
    )
    if psutil.LINUX:
        needed = sum(len(picture) for window in windows for picture in window)
        read = _bytes_read(_feedline(root, folder, num_workers=0))
        row = [f"{needed:,}", f"{read:,}", f"{read / needed:.2f}x"]
        print_table("Bytes of one epoch", ["In the windows' pictures", "Read", "Ratio"], [row])


def _bridge(folder: Path) -> Path:
    """BridgeData's one training shard, again and again."""
    source, root = original("rlds_bridge/1.0.0"), folder / f"bridge_{_COPIES}"
    if root.exists():
        return root
    root.mkdir()
    info = json.loads((source / "dataset_info.json").read_text())
    [train] = [split for split in info["splits"] if split["name"] == "train"]
    train["shardLengths"] *= _COPIES
    (root / "dataset_info.json").write_text(json.dumps(info | {"splits": [train]}))
    shutil.copyfile(source / "features.json", root / "features.json")
    [shard] = source.glob("*-train.tfrecord-*")
    for number in range(_COPIES):
        shutil.copyfile(shard, root / f"{info['name']}-train.tfrecord-{number:05}-of-{_COPIES:05}")
    return root


def _pictures_of_windows(shard: Path) -> list[list[bytes]]:
    """The JPEGs of each step's window. That of an episode's first step has one frame, which it repeats."""
    windows = []
    with shard.open("rb") as file:
        while header := file.read(HEADER_BYTES):
            record = file.read(record_size(header))
            file.read(FOOTER_BYTES)
            cameras = [_strings(record, f"steps/{camera}") for camera in _CAMERAS]
            for step in range(len(cameras[0])):
                windows.append([picture for frames in cameras for picture in frames[max(step - 1, 0) : step + 1]])
    return windows


def _strings(record: bytes, path: str) -> list[bytes]:
    found = example_lists(record)[path]
    stored = record[found.start : found.start + found.size]
    return [stored[start : start + size] for start, size in string_places(stored, len(stored)).tolist()]


def _feedline(root: Path, folder: Path, **options: Any) -> Pass:
    data = module(root, _WINDOW, folder, _BATCH_SIZE, keys=list(_WINDOW), pack=False, **options)
    return data.train_dataloader().__iter__


def _decoding(windows: list[list[bytes]]) -> Pass:
    """A pass that reads no file, builds no batch and hands no pixels over."""
    order = np.random.default_rng(0).permutation(len(windows)).tolist()

    def decode_batch(start: int) -> dict[str, list[int]]:
        numbers = order[start : start + _BATCH_SIZE]
        for number in numbers:
            for picture in windows[number]:
                simplejpeg.decode_jpeg(picture)
        return {"index": numbers}

    return split_over_processes(range(0, len(windows), _BATCH_SIZE), decode_batch)


def _bytes_read(one_pass: Pass) -> int:
    """What this process reads in a second epoch, when nothing is left to import."""
    for _ in range(2):
        before = psutil.Process().io_counters().read_chars
        for _ in one_pass():
            pass
    return psutil.Process().io_counters().read_chars - before
