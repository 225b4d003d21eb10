"""A processor's call on one 640x480 picture, beside the same work in Pillow and torchvision. All on one thread."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2

from benchmarks.harness import Pass, compare
from benchmarks.real_data import real_files
from feedline.datamodules import ImageDataModule, TrajectoryDataModule

_WIDTH, _HEIGHT, _COUNT = 640, 480, 16
_MEAN, _STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
_CAMERA, _STATE, _JOINTS = "obs/front_image", "obs/joints", 7
_MOST_LEVELS = 2  # by which torchvision's resizing of tensors differs from Pillow's

Call = Callable[[Any], torch.Tensor]


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    for title, contenders, samples in comparisons(folder):
        expected = contenders["Pillow and torchvision"](samples[1])
        passes: Any = {name: partial(_pass_of, call, samples) for name, call in contenders.items()}
        compare(title, passes, count=len, check=partial(_check, expected), unit="calls")


def comparisons(folder: Path) -> list[tuple[str, dict[str, Call], list[Any]]]:
    """Each title with its contenders and their samples."""
    photographs = real_files("photos/*.JPEG", "photographs")[:_COUNT]
    frames = [np.array(Image.open(file).convert("RGB").resize((_WIDTH, _HEIGHT))) for file in photographs]
    options: dict[str, Any] = {"resize": 256, "keep_aspect": True, "crop": 224, "mean": _MEAN, "std": _STD}
    processor = ImageDataModule(predict=photographs[0].parent, cache_dir=folder / "packs", **options).processor()
    cut = [v2.Resize(256), v2.CenterCrop(224)]
    normalized = [v2.ToDtype(torch.float32), v2.Normalize(_MEAN, _STD, inplace=True)]
    on_pillow, on_tensor = v2.Compose([*cut, v2.PILToTensor(), *normalized]), v2.Compose([*cut, *normalized])
    from_array: dict[str, Call] = {
        "Feedline": lambda frame: processor(frame)["image"],
        "Pillow and torchvision": lambda frame: on_pillow(Image.fromarray(frame))[None],
        "torchvision on tensors": lambda frame: on_tensor(torch.from_numpy(frame).permute(2, 0, 1))[None],
    }
    from_file: dict[str, Call] = {
        "Feedline": lambda file: processor(file)["image"],
        "Pillow and torchvision": lambda file: on_pillow(Image.open(io.BytesIO(file)))[None],
        "torchvision on tensors": lambda file: on_tensor(_decoded(file))[None],
    }
    robot = _robots_processor(frames, folder)
    state = np.linspace(0, 1, _JOINTS, dtype=np.float32)
    observation = dict(from_array)
    observation["Feedline"] = lambda frame: robot({_CAMERA: frame, _STATE: state})[_CAMERA]
    work = "resized to 256, cropped to 224 and normalised"
    return [
        (f"A camera's 640x480 array, {work}", from_array, frames),
        (f"A robot's 640x480 observation, {work}. Only Feedline normalises a state too", observation, frames),
        (f"A 640x480 JPEG's bytes, {work}", from_file, list(map(_as_jpeg, frames))),
    ]


def _robots_processor(frames: list[np.ndarray], folder: Path) -> Any:
    """A processor for one demonstration in robomimic's layout."""
    joints = np.random.default_rng(0).random((len(frames), _JOINTS), np.float32)
    with h5py.File(folder / "observations.hdf5", "w") as file:
        file.create_group("data/demo_0").update({"actions": joints, _STATE: joints, _CAMERA: np.stack(frames)})
    return TrajectoryDataModule(
        train=folder / "observations.hdf5",
        resize=256,
        keep_aspect=True,
        crop=224,
        normalize={_CAMERA: "imagenet", _STATE: "mean_std"},
        cache_dir=folder / "packs",
    ).processor()


def _as_jpeg(frame: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=90)
    return file.getvalue()


def _decoded(file: bytes) -> torch.Tensor:
    return decode_jpeg(torch.frombuffer(bytearray(file), dtype=torch.uint8), ImageReadMode.RGB)


def _pass_of(call: Call, samples: list[Any]) -> Pass:
    return lambda: map(call, samples)


def _check(expected: torch.Tensor, name: str, batch: torch.Tensor) -> None:
    torch.testing.assert_close(batch, expected, atol=(_MOST_LEVELS + 0.1) / min(_STD), rtol=0, msg=f"{name} differs")
