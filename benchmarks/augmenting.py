"""One augmentation on both sides, by processor time, which other programs on the machine disturb least."""

import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2

from benchmarks import photo_data
from benchmarks.harness import Pass, print_table
from benchmarks.image_data import MEAN, STD, WORKERS, Records, dataloader_pass
from benchmarks.photo_data import BATCH_SIZE, CROP, feedline_pass
from benchmarks.usage import processor_seconds

COUNT, ROUNDS = 640, 5


def run(folder: Path) -> None:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    database = photo_data.lmdb(folder, COUNT)

    def changes() -> list[Any]:
        return [
            A.Affine(scale=(0.9, 1.1), rotate=(-15, 15), p=0.5),
            A.RandomBrightnessContrast(p=0.5),
            A.HueSaturationValue(p=0.5),
            A.GaussianBlur(p=0.2),
            A.CoarseDropout(p=0.25),
        ]

    def cutting() -> list[Any]:
        return [A.RandomResizedCrop((CROP, CROP)), A.HorizontalFlip()]

    whole = A.Compose([*cutting(), *changes(), A.Normalize(MEAN, STD, max_pixel_value=1), A.ToTensorV2()])

    def with_opencv(file: bytes) -> torch.Tensor:
        return whole(image=cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB))["image"]

    def with_simplejpeg(file: bytes) -> torch.Tensor:
        return whole(image=simplejpeg.decode_jpeg(file))["image"]

    uncut = {"random_resized_crop": False, "mirror": False, "resize": None, "keep_aspect": False, "crop": None}
    _compare(
        "Crop, mirror and five transforms of albumentations",
        {
            "Feedline": feedline_pass(database, folder, augment=A.Compose(changes())),
            "Feedline, with albumentations' crop too": feedline_pass(
                database, folder, augment=A.Compose([*cutting(), *changes()]), **uncut
            ),
            "`DataLoader`, OpenCV's decoder": dataloader_pass(Records(database, with_opencv), BATCH_SIZE),
            "`DataLoader`, simplejpeg": dataloader_pass(Records(database, with_simplejpeg), BATCH_SIZE),
        },
    )
    _compare(
        "Crop, mirror and RandAugment",
        {
            "Feedline": feedline_pass(database, folder, augment=v2.RandAugment()),
            "`DataLoader`, on tensors": dataloader_pass(Records(database, _rand_augment(pillow=False)), BATCH_SIZE),
            "`DataLoader`, on Pillow images": dataloader_pass(
                Records(database, _rand_augment(pillow=True)), BATCH_SIZE
            ),
        },
    )


def _rand_augment(*, pillow: bool) -> Callable[[bytes], torch.Tensor]:
    """torchvision decodes and crops tensors more quickly, and Pillow is quicker at most of RandAugment."""
    augment = [v2.ToPILImage(), v2.RandAugment(), v2.PILToTensor()] if pillow else [v2.RandAugment()]
    recipe = v2.Compose([v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip(), *augment])

    def convert(file: bytes) -> torch.Tensor:
        image = recipe(decode_jpeg(torch.frombuffer(file, dtype=torch.uint8), ImageReadMode.RGB))
        return v2.functional.normalize(image.contiguous().float(), MEAN, STD, inplace=True)

    return convert


def _compare(title: str, passes: dict[str, Pass]) -> None:
    """The first contender's rate as a multiple of each other's, after two epochs to warm up."""
    for name, one_pass in [*passes.items()] * 2:
        for images, _ in one_pass():
            if images.dtype != torch.float32 or images.shape != (BATCH_SIZE, 3, CROP, CROP):
                raise AssertionError(f"The batches of {name} are {images.dtype} {tuple(images.shape)}")
    rates: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(ROUNDS):
        for name, one_pass in passes.items():
            start = processor_seconds()
            count = sum(len(labels) for _, labels in one_pass())
            rates[name].append(count / (processor_seconds() - start))
    ours, rows = next(iter(rates.values())), []
    for name, own in rates.items():
        ratios = sorted(mine / theirs for mine, theirs in zip(ours, own, strict=True))
        ratio = "" if own is ours else f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        rows.append([name, f"{statistics.median(own):,.0f}", ratio])
    header = ["Contender", "Images a processor second", "Feedline is"]
    print_table(f"{title}; batch {BATCH_SIZE}; {WORKERS} workers", header, rows)
