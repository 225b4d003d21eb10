"""Starting on annotations of COCO's size."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.detection import COUNT, SIZE, annotated_copies
from benchmarks.startup import print_startup
from feedline.datamodules import DetectionDataModule

IMAGES, OBJECTS, CORNERS = 118_000, 860_000, 32


def run(folder: Path) -> None:
    options = {"size": SIZE, "batch_size": 2, "num_workers": 0, "cache_dir": folder / "packs"}
    module = partial(DetectionDataModule, train=annotations(folder), **options)
    print_startup("Many objects: starting up", {f"{IMAGES:,} images, {OBJECTS:,} boxes": module}, folder, 20)


def annotations(folder: Path) -> Path:
    """Annotations for links to a few photographs, which repeat their objects with outlines of COCO's length."""
    file = folder / "many_objects" / "instances.json"
    if file.exists():
        return file
    few = annotated_copies(folder / "objects", COUNT)
    stored = json.loads(few.read_text())
    texts = defaultdict(list)
    for each in stored["annotations"]:
        corners = np.reshape(each["segmentation"], (-1, 2))
        outline = corners[:: 1 + len(corners) // CORNERS].ravel().tolist()
        own = {"category_id": each["category_id"], "bbox": each["bbox"], "segmentation": [outline]}
        texts[each["image_id"]].append(json.dumps(own).removeprefix("{"))
    file.parent.mkdir(exist_ok=True)
    images = [stored["images"][n % COUNT] | {"id": n, "file_name": f"{n}.jpg"} for n in range(IMAGES)]
    for number in range(IMAGES):
        link = file.with_name(f"{number}.jpg")
        if not link.exists():
            link.hardlink_to(few.with_name(f"{number % COUNT}.jpg"))
    objects = []
    for number in range(OBJECTS):
        turn, image = divmod(number, IMAGES)
        own_texts = texts[image % COUNT]
        objects.append(f'{{"id": {number}, "image_id": {image}, {own_texts[turn % len(own_texts)]}')
    start = json.dumps({"images": images, "categories": stored["categories"]}).removesuffix("}")
    file.write_text(f'{start}, "annotations": [{", ".join(objects)}]}}')
    return file
