"""Clips of 16 frames cropped to 224, on real videos and by processor time, beside torchcodec and PyAV alone."""

import gc
import statistics
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import av
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from benchmarks.harness import median_ratio, print_table
from benchmarks.image_data import MEAN, STD, WORKERS
from benchmarks.real_data import real_files
from benchmarks.usage import processor_seconds
from feedline.datamodules import VideoDataModule

COPIES, BATCH_SIZE, FRAMES, CROP, ROUNDS = 8, 4, 16, 224, 3

Clip = tuple[str, int, int]
"""A file, a first frame and a stride."""


def run(folder: Path) -> None:
    root = _copies(folder / "videos")
    ways: dict[str, Callable[[Clip], torch.Tensor]] = {"PyAV, decoding alone": _decoded_alone}
    if not find_spec("torchcodec"):
        print("torchcodec is missing")
    else:
        _check_values(root)
        ways = {"torchcodec, cropping after": _cropped_after, "torchcodec, with its own crop": _own_crop} | ways
    for stride in (1, 4):
        _compare(root, stride, ways)


def _compare(root: Path, stride: int, ways: dict[str, Callable[[Clip], torch.Tensor]]) -> None:
    """A first epoch includes indexing and starting workers. The very first compiles, and does not count."""
    firsts = []
    for number in range(1 + ROUNDS):
        race = _Race(root, stride, ways, root.parent / f"cache-{stride}-{number}")
        firsts.append(race.epoch())
    later = [race.epoch() for _ in range(ROUNDS)]
    rows = [[name, *_cells(later, name), *_cells(firsts[1:], name)] for name in later[0]]
    title = f"Clips of {FRAMES} frames at stride {stride}, cropped to {CROP}; batch {BATCH_SIZE}; {WORKERS} workers"
    header = ["Contender", "Clips a processor second", "Feedline is", "In the first epoch", "Feedline is"]
    print_table(title, header, rows)


def _cells(rounds: list[dict[str, float]], name: str) -> list[str]:
    own, others = ([rates[each] for rates in rounds] for each in ("Feedline", name))
    return [f"{statistics.median(others):.1f}", "" if name == "Feedline" else median_ratio(own, others)]


class _Race:
    """A clip's cost depends on how far it lies from a key frame, so the others get the very clips that we drew."""

    def __init__(self, root: Path, stride: int, ways: dict[str, Callable[[Clip], torch.Tensor]], cache: Path) -> None:
        self._root, self._stride = root, stride
        self._data = VideoDataModule(
            train=root,
            frames=FRAMES,
            stride=stride,
            crop=CROP,
            mirror=True,
            mean=MEAN,
            std=STD,
            batch_size=BATCH_SIZE,
            num_workers=WORKERS,
            cache_dir=cache,
        )
        self._ours: Any = None
        self._clips: list[Clip] = []
        options: dict[str, Any] = {"sampler": self._clips, "num_workers": WORKERS, "persistent_workers": True}
        self._others = {name: DataLoader(_Clips(way), BATCH_SIZE, **options) for name, way in ways.items()}

    def epoch(self) -> dict[str, float]:
        """Each contender's clips for a second of processor time."""
        self._clips.clear()
        gc.collect()  # which ends earlier workers, whose exit is no contender's work
        start = processor_seconds()
        if self._ours is None:
            self._ours = self._data.train_dataloader()
        for batch in self._ours:
            _check("Feedline", batch["video"])
            firsts = zip(batch["name"], batch["start"].tolist(), strict=True)
            self._clips += [(str(self._root / name), first, self._stride) for name, first in firsts]
        rates = {"Feedline": len(self._clips) / (processor_seconds() - start)}
        for name, loader in self._others.items():
            start = processor_seconds()
            for video in loader:
                _check(name, video)
            rates[name] = len(self._clips) / (processor_seconds() - start)
        return rates


def _check_values(root: Path) -> None:
    """Builds of FFmpeg may round colours differently. In AVI, torchcodec's frames are not those of PyAV in order."""
    data = VideoDataModule(
        train=root / "0_*.mp4", stride=2, eval_clips=2, crop=CROP, dtype="uint8", cache_dir=root.parent
    )
    batch = data.batch("train", range(len(data.dataset("train"))))
    for name, starts, clips in zip(batch["name"], batch["start"].tolist(), batch["video"], strict=True):
        expected = v2.CenterCrop(CROP)(_by_torchcodec((str(root / name), starts[1], 2), []))
        if (clips[1].float() - expected).abs().mean() > 1:
            raise AssertionError(f"Feedline and torchcodec give different clips of {name}")


def _check(name: str, video: torch.Tensor) -> None:
    if "alone" not in name and (video.dtype != torch.float32 or video.shape != (BATCH_SIZE, FRAMES, 3, CROP, CROP)):
        raise AssertionError(f"The batches of {name} are {video.dtype} {tuple(video.shape)}")


def _copies(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    for video in real_files("video/*.[am][vp][i4]", "a few videos of at least 224x224 pixels"):
        for number in range(COPIES):
            (root / f"{number}_{video.name}").write_bytes(video.read_bytes())
    return root


class _Clips(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, way: Callable[[Clip], torch.Tensor]) -> None:
        self._way = way

    def __getitem__(self, clip: Any) -> torch.Tensor:
        return self._way(clip)


def _by_torchcodec(clip: Clip, transforms: list[Any]) -> torch.Tensor:
    """torchcodec's clip. It trusts the header, which spares it a scan, and has one thread in each worker."""
    from torchcodec.decoders import VideoDecoder

    path, first, stride = clip
    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1, transforms=transforms)
    frames = decoder.get_frames_in_range(first, min(first + stride * (FRAMES - 1) + 1, len(decoder)), stride).data
    return frames if len(frames) == FRAMES else frames[torch.arange(FRAMES).clamp(max=len(frames) - 1)]


def _finished(frames: torch.Tensor) -> torch.Tensor:
    """The recipe's steps, on bytes until the end."""
    frames = v2.RandomHorizontalFlip()(frames.contiguous())
    return v2.functional.normalize(frames.float(), MEAN, STD, inplace=True)


def _cropped_after(clip: Clip) -> torch.Tensor:
    return _finished(v2.RandomCrop(CROP)(_by_torchcodec(clip, [])))


def _own_crop(clip: Clip) -> torch.Tensor:
    return _finished(_by_torchcodec(clip, [v2.RandomCrop(CROP)]))


def _decoded_alone(clip: Clip) -> torch.Tensor:
    """Decode from the key frame before the clip to its last frame, and convert nothing."""
    path, first, stride = clip
    with av.open(path) as container:
        video = container.streams.video[0]
        video.codec_context.thread_count = 1
        ticks: Any = 1 / (video.average_rate * video.time_base)  # type: ignore[operator]
        container.seek(int(first * ticks), stream=video)
        for frame in container.decode(video):
            if frame.pts >= (first + stride * (FRAMES - 1)) * ticks:
                break
    return torch.zeros(1)
