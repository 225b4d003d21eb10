"""Real photographs under the standard ImageNet recipes, from each container.

The rates are those after the warm-up, which builds the JPEG index. A first epoch starts without one.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
from torchvision.transforms import v2

from benchmarks import photo_data, photo_peers
from benchmarks.image_data import split_over_threads
from benchmarks.photo_data import BATCH_SIZE, COUNT, CROP, RESIZE, compare_on_photographs, feedline_pass


def run(folder: Path) -> None:
    files, database = [file for file, _ in photo_data.copies()], photo_data.lmdb(folder)
    ours = partial(feedline_pass, folder=folder)

    def decode(_: int, indices: np.ndarray) -> None:
        for index in indices:
            simplejpeg.decode_jpeg(files[index])

    def forget() -> None:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        (folder / "photos.beton").unlink(missing_ok=True)

    for training, title in ((True, f"Random-resized crop {CROP}, mirror"), (False, f"Resize {RESIZE}, crop {CROP}")):
        contenders = {
            "Feedline": partial(ours, database, training=training),
            "Feedline, `pack=True`": partial(ours, database, training=training, pack=True),
            "Limit: decoding whole images only": partial(split_over_threads, COUNT, BATCH_SIZE, decode),
            "DALI on the CPU": partial(photo_peers.dali, database, training=training),
            "FFCV, normalising in its own kernel": partial(photo_peers.ffcv, folder, training=training, in_torch=False),
            "FFCV, normalising in torch": partial(photo_peers.ffcv, folder, training=training, in_torch=True),
            "`DataLoader`, torchvision's decoder": partial(photo_peers.dataloader, database, training=training),
            "`DataLoader`, Pillow": partial(photo_peers.dataloader, database, training=training, pillow=True),
        }
        pairs = [("Feedline, `pack=True`", "DALI on the CPU")]
        compare_on_photographs(title, contenders, training=training, pairs=pairs, forget=forget)

    augmenting = partial(photo_peers.dataloader, database, augment=v2.RandAugment())
    contenders = {
        "Feedline": partial(ours, database, augment=v2.RandAugment()),
        "`DataLoader`, torchvision's decoder": augmenting,
        "`DataLoader`, Pillow": partial(augmenting, pillow=True),
    }
    compare_on_photographs("The training recipe with RandAugment", contenders, augmented=True)

    root, shards = photo_data.class_folders(folder), photo_data.shards(folder)
    contenders = {
        "Feedline, LMDB": partial(ours, database),
        "Feedline, class folders": partial(ours, root),
        "Feedline, tar shards": partial(ours, shards),
        "`ImageFolder`": partial(photo_peers.image_folder, root),
        "`webdataset`": partial(photo_peers.webdataset, shards),
    }
    pairs = [("Feedline, class folders", "`ImageFolder`"), ("Feedline, tar shards", "`webdataset`")]
    pairs += [(name, "Feedline, LMDB") for name in list(contenders)[1:3]]
    compare_on_photographs("The training recipe from each container", contenders, pairs=pairs)
