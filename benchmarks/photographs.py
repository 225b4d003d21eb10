"""Real photographs under the standard ImageNet recipes, from each container."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

from benchmarks import photo_data, photo_peers
from benchmarks.harness import compare
from benchmarks.image_data import WORKERS, split_over_threads
from benchmarks.photo_data import BATCH_SIZE, COUNT, CROP, RESIZE, feedline_pass


def run(folder: Path) -> None:
    files, database = [file for file, _ in photo_data.copies()], photo_data.lmdb(folder)
    setting = (
        f"{COUNT:,} photographs of {sum(map(len, files)) / COUNT / 1000:.0f} kB; batch {BATCH_SIZE}; {WORKERS} workers"
    )
    ours = partial(feedline_pass, folder=folder)

    def table(title: str, contenders: dict[str, Any], *, training: bool = True, **options: Any) -> None:
        check = photo_data.checker(training=training)
        compare(
            f"{title}; {setting}", contenders, count=lambda batch: len(batch[1]), check=check, unit="images", **options
        )

    def decode(_: int, indices: np.ndarray) -> None:
        for index in indices:
            simplejpeg.decode_jpeg(files[index])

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
        table(title, contenders, training=training, pairs=[("Feedline, `pack=True`", "DALI on the CPU")])

    contenders = {
        "Feedline, LMDB": partial(ours, database),
        "Feedline, class folders": partial(ours, root := photo_data.class_folders(folder)),
        "Feedline, tar shards": partial(ours, shards := photo_data.shards(folder)),
        "Feedline, Parquet": lambda: ours(photo_data.parquet(folder)),
        "`ImageFolder`": partial(photo_peers.image_folder, root),
        "`webdataset`": partial(photo_peers.webdataset, shards),
    }
    pairs = [("Feedline, class folders", "`ImageFolder`"), ("Feedline, tar shards", "`webdataset`")]
    pairs += [(name, "Feedline, LMDB") for name in list(contenders)[1:4]]
    table("The training recipe from each container", contenders, pairs=pairs)
