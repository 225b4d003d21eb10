"""JPEG records: decode, crop, mirror and normalise."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torchvision.transforms import v2

from benchmarks import image_data
from benchmarks.harness import Pass, compare
from benchmarks.image_data import MEAN, STD, WORKERS, Records

COUNT, BATCH_SIZE, CROP = 4096, 64, 224
LIMIT = "Limit: decoding whole images only"


def run(folder: Path) -> None:
    path = image_data.jpeg_database(folder, COUNT)
    files = [file for file, _ in Records(path, bytes)]

    def pixels(index: int) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(files[index]))).transpose(2, 0, 1)

    def check(name: str, batch: Any) -> None:
        if name != LIMIT:
            image_data.check_augmented(batch, pixels, CROP, 0)

    def decode(_: int, indices: np.ndarray) -> None:
        for index in indices:
            simplejpeg.decode_jpeg(files[index])

    compare(
        f"{COUNT:,} 256x256 JPEG records of {sum(map(len, files)) / COUNT / 1000:.0f} kB; crop {CROP}, mirror, "
        f"normalise; batch {BATCH_SIZE}; {WORKERS} workers",
        {
            "Feedline": partial(image_data.feedline_pass, path, batch_size=BATCH_SIZE, crop=CROP),
            LIMIT: partial(image_data.split_over_threads, COUNT, BATCH_SIZE, decode),
            "DALI on the CPU, decoding only the crop": partial(image_data.dali_pass, path, BATCH_SIZE, _dali_crop),
            "DataLoader, Pillow and torchvision": partial(_dataloader, path),
        },
        count=lambda batch: len(batch[1]),
        check=check,
        unit="images",
    )


def _dali_crop(files: Any) -> Any:
    from nvidia.dali import fn

    x, y = fn.random.uniform(range=(0, 1)), fn.random.uniform(range=(0, 1))
    return fn.decoders.image_crop(files, device="cpu", crop=(CROP, CROP), crop_pos_x=x, crop_pos_y=y)


def _dataloader(path: Path) -> Pass:
    augment = [v2.PILToTensor(), v2.RandomCrop(CROP), v2.RandomHorizontalFlip()]
    transform = v2.Compose([*augment, v2.ToDtype(torch.float32), v2.Normalize(MEAN, STD, inplace=True)])
    return image_data.dataloader_pass(Records(path, lambda file: transform(Image.open(io.BytesIO(file)))), BATCH_SIZE)
