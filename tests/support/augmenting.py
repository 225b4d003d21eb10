"""albumentations, kept from asking PyPI for its latest version, and images that show their own targets."""

import os
from importlib import import_module
from itertools import chain

import numpy as np

from support.pictures import encoded, write_files

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


def albumentations():
    return import_module("albumentations")


def epochs(data, count=1):
    return list(chain(*[data.train_dataloader()] * count))


def painted(root, sizes=((48, 60), (64, 50), (55, 55), (70, 90))):
    """Each image is its own `clean`, and is made of blocks. One of class k has red 20k + 20, and depth 1000k + 1000."""
    for number, (height, width) in enumerate(sizes):
        blocks = np.random.default_rng(number).permutation(9).reshape(3, 3).astype(np.uint8)
        mask = blocks[np.arange(height)[:, None] * 3 // height, np.arange(width) * 3 // width]
        pixels = np.dstack([mask * 20 + 20, mask * 0 + 200, 180 - mask * 20])
        files = {"images": pixels, "clean": pixels, "masks": mask, "depth": mask.astype(np.uint16) * 1000 + 1000}
        write_files(root, {f"{folder}/{number}.png": encoded(each) for folder, each in files.items()})
    columns = {"clean": "clean/{stem}.png", "depth": "depth/{stem}.png"}
    return {"train": root / "images", "masks": root / "masks", "columns": columns, "dtype": "uint8", "num_workers": 0}
