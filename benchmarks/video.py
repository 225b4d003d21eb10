"""Clips of 16 frames cropped to 224, on real videos and by processor time, beside torchcodec and PyAV alone."""

import statistics
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import av
import torch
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
    if find_spec("torchcodec"):
        ways = {"torchcodec, cropping after": _cropped_after, "torchcodec, with its own crop": _own_crop} | ways
    for stride in (1, 4):
        _compare(root, stride, ways)


def _compare(root: Path, stride: int, ways: dict[str, Callable[[Clip], torch.Tensor]]) -> None:
    """A clip's cost depends on how far it lies from a key frame, so the others get the very clips that we drew."""
    ours = VideoDataModule(
        train=root,
        frames=FRAMES,
        stride=stride,
        crop=CROP,
        mirror=True,
        mean=MEAN,
        std=STD,
        batch_size=BATCH_SIZE,
        num_workers=WORKERS,
        cache_dir=root.parent / "packs",
    ).train_dataloader()
    clips: list[Clip] = []
    options: dict[str, Any] = {"sampler": clips, "num_workers": WORKERS, "persistent_workers": True}
    loaders = {name: torch.utils.data.DataLoader(_Clips(way), BATCH_SIZE, **options) for name, way in ways.items()}
    rates: dict[str, list[float]] = {name: [] for name in ("Feedline", *loaders)}
    for _ in range(1 + ROUNDS):  # the first is the warm-up
        clips.clear()
        start = processor_seconds()
        for batch in ours:
            _check("Feedline", batch["video"])
            firsts = zip(batch["name"], batch["start"].tolist(), strict=True)
            clips += [(str(root / name), first, stride) for name, first in firsts]
        rates["Feedline"].append(len(clips) / (processor_seconds() - start))
        for name, loader in loaders.items():
            start = processor_seconds()
            for video in loader:
                _check(name, video)
            rates[name].append(len(clips) / (processor_seconds() - start))
    own = rates.pop("Feedline")[1:]
    rows = [["Feedline", f"{statistics.median(own):.1f}", ""]]
    rows += [[name, f"{statistics.median(each[1:]):.1f}", median_ratio(own, each[1:])] for name, each in rates.items()]
    title = (
        f"Clips of {FRAMES} frames at a stride of {stride}, cropped to {CROP}; batch {BATCH_SIZE}; {WORKERS} workers"
    )
    print_table(title, ["Contender", "Clips a processor second", "Feedline is"], rows)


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
    """It trusts the header, which spares it a scan of the file, and has one thread in each worker."""
    from torchcodec.decoders import VideoDecoder

    path, first, stride = clip
    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1, transforms=transforms)
    frames = decoder.get_frames_in_range(first, min(first + stride * (FRAMES - 1) + 1, len(decoder)), stride).data
    return frames if len(frames) == FRAMES else frames[torch.arange(FRAMES).clamp(max=len(frames) - 1)]


def _finished(frames: torch.Tensor) -> torch.Tensor:
    """On bytes until the end."""
    frames = v2.RandomHorizontalFlip()(frames.contiguous())
    return v2.functional.normalize(frames.float(), MEAN, STD, inplace=True)


def _cropped_after(clip: Clip) -> torch.Tensor:
    return _finished(v2.RandomCrop(CROP)(_by_torchcodec(clip, [])))


def _own_crop(clip: Clip) -> torch.Tensor:
    return _finished(_by_torchcodec(clip, [v2.RandomCrop(CROP)]))


def _decoded_alone(clip: Clip) -> torch.Tensor:
    """From the key frame before the clip to its last frame, with nothing converted."""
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
