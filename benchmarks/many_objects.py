"""Starting on annotations of COCO's size."""

import json
from functools import partial
from pathlib import Path

from benchmarks.detection import SIZE, annotated_copies
from benchmarks.startup import print_startup
from feedline.datamodules import DetectionDataModule

IMAGES, OBJECTS = 118_000, 860_000


def run(folder: Path) -> None:
    options = {"size": SIZE, "batch_size": 2, "num_workers": 0, "cache_dir": folder / "packs"}
    module = partial(DetectionDataModule, train=annotations(folder), targets=["masks"], **options)
    print_startup("Many objects: starting up", {f"{IMAGES:,} images, {OBJECTS:,} masks": module}, folder, 20)


def annotations(folder: Path) -> Path:
    """Each image repeats its own objects until there are enough."""
    file = folder / "many_objects" / "enough.json"
    if not file.exists():
        stored = json.loads(annotated_copies(file.parent, IMAGES).read_text())
        own = stored["annotations"]
        stored["annotations"] = [own[number % len(own)] | {"id": number} for number in range(OBJECTS)]
        file.write_text(json.dumps(stored))
    return file
