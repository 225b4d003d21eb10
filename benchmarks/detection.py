"""Large-scale jitter at 640 on COCO's photographs, by processor time, beside `CocoDetection` with torchvision v2."""

import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from benchmarks.harness import Pass, median_ratio, print_table
from benchmarks.image_data import MEAN, STD, WORKERS
from benchmarks.real_data import real_files
from benchmarks.usage import processor_seconds
from feedline.datamodules import DetectionDataModule

COUNT, BATCH_SIZE, SIZE, JITTER, ROUNDS = 160, 8, 640, (0.1, 2.0), 3


def run(folder: Path) -> None:
    file = annotated_copies(folder / "objects", COUNT)
    for targets in (["boxes"], ["boxes", "masks"]):
        passes = {"Feedline": _ours(file, targets), "`CocoDetection`, torchvision v2": _theirs(file, targets)}
        for name, one_pass in passes.items():
            for images in one_pass():  # also the warm-up
                if images.dtype != torch.float32 or images.shape != (BATCH_SIZE, 3, SIZE, SIZE):
                    raise AssertionError(f"The batches of {name} are {images.dtype} {tuple(images.shape)}")
        rates: dict[str, list[float]] = {name: [] for name in passes}
        for _ in range(ROUNDS):
            for name, one_pass in passes.items():
                start = processor_seconds()
                rates[name].append(sum(map(len, one_pass())) / (processor_seconds() - start))
        ours = rates["Feedline"]
        rows = [
            [name, f"{statistics.median(own):,.0f}", "" if own is ours else median_ratio(ours, own)]
            for name, own in rates.items()
        ]
        title = f"{' and '.join(targets).capitalize()} at {SIZE}; batch {BATCH_SIZE}; {WORKERS} workers"
        print_table(title, ["Contender", "Images a processor second", "Feedline is"], rows)


def annotated_copies(root: Path, count: int) -> Path:
    """COCO's JSON for links to a few of its photographs, with their own outlines."""
    file = root / "instances.json"
    if file.exists():
        return file
    root.mkdir(parents=True, exist_ok=True)
    originals = []
    for photo in real_files("targets/yolo/images/*/*.jpg", "some of COCO's photographs, with YOLO's polygons"):
        (root / photo.name).write_bytes(photo.read_bytes())
        outlines = photo.parents[2] / "polygons" / photo.parent.name / f"{photo.stem}.txt"
        size = Image.open(photo).size
        rows = outlines.read_text().splitlines() if outlines.exists() else []
        originals.append((photo.name, size, [_annotation(row, size) for row in rows]))
    originals = [each for each in originals if each[2]]  # torchvision's wrapper fails without an object
    images, annotations = [], []
    for number in range(count):
        name, (width, height), own = originals[number % len(originals)]
        (root / f"{number}.jpg").hardlink_to(root / name)
        images.append({"id": number, "file_name": f"{number}.jpg", "height": height, "width": width})
        annotations += [each | {"id": len(annotations) + n, "image_id": number} for n, each in enumerate(own)]
    categories = [{"id": number, "name": str(number)} for number in range(91)]
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return file


def _annotation(row: str, size: tuple[int, int]) -> dict[str, Any]:
    label, *values = row.split()
    corners = (np.array(values, float).reshape(-1, 2) * size).round(2)
    box = [*corners.min(0).tolist(), *np.ptp(corners, axis=0).round(2).tolist()]
    return {"category_id": int(label), "bbox": box, "segmentation": [corners.ravel().tolist()], "iscrowd": 0}


def _ours(file: Path, targets: list[Any]) -> Pass:
    loader = DetectionDataModule(
        train=file,
        targets=targets,
        size=SIZE,
        scale_jitter=JITTER,
        mirror=True,
        mean=MEAN,
        std=STD,
        batch_size=BATCH_SIZE,
        num_workers=WORKERS,
        cache_dir=file.parent.parent / "packs",
    ).train_dataloader()
    return lambda: (batch["image"] for batch in loader)


def _theirs(file: Path, targets: list[str]) -> Pass:
    """The "lsj" recipe of torchvision's references, on bytes until the end."""
    recipe = v2.Compose(
        [
            v2.ToImage(),
            v2.ScaleJitter((SIZE, SIZE), JITTER),
            _cropped_and_padded,
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}),
            v2.Normalize(MEAN, STD, inplace=True),
        ]
    )
    stored = datasets.CocoDetection(file.parent, str(file), transforms=recipe)
    dataset = datasets.wrap_dataset_for_transforms_v2(stored, target_keys=[*targets, "labels"])
    loader = torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, shuffle=True, num_workers=WORKERS, persistent_workers=True, collate_fn=_collated
    )
    return lambda: (images for images, _ in loader)


def _cropped_and_padded(image: torch.Tensor, target: dict[str, Any]) -> Any:
    height, width = (min(side, SIZE) for side in image.shape[1:])
    return v2.Pad([0, 0, SIZE - width, SIZE - height])(*v2.RandomCrop((height, width))(image, target))


def _collated(samples: list[Any]) -> tuple[torch.Tensor, list[Any]]:
    images, targets = zip(*samples, strict=True)
    return torch.utils.data.default_collate([each.as_subclass(torch.Tensor) for each in images]), list(targets)
