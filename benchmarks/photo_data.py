"""Real photographs, copied byte for byte into each container. A label is the number of its photograph."""

import io
import pickle
import tarfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from benchmarks.harness import Pass, compare
from benchmarks.image_data import MEAN, STD, WORKERS
from benchmarks.real_data import real_files
from feedline.datamodules import ImageDataModule
from feedline.datamodules.images.convert.writer import Sample, write_lmdb

COUNT, BATCH_SIZE, CROP, RESIZE, SHARDS = 1920, 64, 224, 256, 6


@cache
def photographs() -> list[bytes]:
    return [file.read_bytes() for file in real_files("photos/*.JPEG", "some of ImageNet's photographs")]


def copies(count: int = COUNT) -> Iterator[tuple[bytes, int]]:
    return ((photographs()[label], label) for label in (number % len(photographs()) for number in range(count)))


def lmdb(folder: Path, count: int = COUNT) -> Path:
    path = folder / f"photos_{count}_lmdb"
    if not path.exists():
        write_lmdb(path, (Sample(*copy) for copy in copies(count)))
    return path


def class_folders(folder: Path) -> Path:
    for number, (file, label) in enumerate(copies()):
        path = folder / f"photos/{label:04}/{number}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file)
    return folder / "photos"


def shards(folder: Path, count: int = COUNT) -> list[str]:
    """Tar shards with a pax record before each member, as webdataset writes them."""
    paths = [folder / f"photos_{count}_{number}.tar" for number in range(SHARDS)]
    for place, path in enumerate(paths):
        if not path.exists():
            with tarfile.open(path, "w") as archive:
                for number, (file, label) in list(enumerate(copies(count)))[place::SHARDS]:
                    for field, content in (("cls", b"%d" % label), ("jpg", file)):
                        member = tarfile.TarInfo(f"{number}.{field}")
                        member.size, member.mtime = len(content), 1e9 + 0.5
                        archive.addfile(member, io.BytesIO(content))
    return list(map(str, paths))


def parquet(folder: Path, count: int = COUNT, rows_in_a_group: int = 960) -> Path:
    """A file as `datasets` 5 writes it: row groups of about 100 MB, with no compression or dictionary."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    path = folder / f"photos_{count}_{rows_in_a_group}.parquet"
    if not path.exists():
        table = pa.Table.from_pylist([{"image": {"bytes": file, "path": ""}, "label": n} for file, n in copies(count)])
        pq.write_table(table, path, rows_in_a_group, compression="none", use_dictionary=False, write_page_index=True)
    return path


def module(source: Any, folder: Path, *, training: bool = True, **options: Any) -> ImageDataModule:
    recipe = {"random_resized_crop": True, "mirror": True, "resize": RESIZE, "keep_aspect": True, "crop": CROP}
    options = recipe | {"mean": MEAN, "std": STD, "batch_size": BATCH_SIZE, "num_workers": WORKERS} | options
    return ImageDataModule(**{"train" if training else "val": source, "cache_dir": folder / "cache"} | options)


def feedline_pass(source: Any, folder: Path, *, training: bool = True, **options: Any) -> Pass:
    data = module(source, folder, training=training, **options)
    loader = data.train_dataloader() if training else data.val_dataloader()
    return lambda: ((batch["image"], batch["label"]) for batch in loader)


def first_pass(source: Any, folder: Path, **options: Any) -> Pass:
    """Each pass is that of a copy, which has no blocks in memory from the pass before."""
    data = module(source, folder, **options)
    data.setup()
    stored = pickle.dumps(data)
    return lambda: ((batch["image"], batch["label"]) for batch in pickle.loads(stored).train_dataloader())


def compare_on_photographs(
    title: str, contenders: dict[str, Any], *, training: bool = True, augmented: bool = False, **options: Any
) -> None:
    setting = (
        f"photographs of {np.mean(list(map(len, photographs()))) / 1000:.0f} kB; batch {BATCH_SIZE}; {WORKERS} workers"
    )
    check = _checker(training=training, augmented=augmented)
    options |= {"count": lambda batch: len(batch[1]), "check": check, "unit": "images"}
    compare(f"{title}; {setting}", contenders, **options)


def _checker(*, training: bool, augmented: bool) -> Callable[[str, Any], None]:
    def check(name: str, batch: Any) -> None:
        if name.startswith("Limit"):
            return
        images, labels = batch[0], batch[1].flatten().tolist()
        if images.dtype != torch.float32 or images.shape != (BATCH_SIZE, 3, CROP, CROP):
            raise AssertionError(f"The batches of {name} are {images.dtype} {tuple(images.shape)}")
        pixels = images.permute(0, 2, 3, 1).numpy() * STD + MEAN
        gaps = [abs(image - _central_crop(label)).mean() for image, label in zip(pixels, labels, strict=True)]
        foreign = [_foreign_share(image, label) for image, label in zip(pixels, labels, strict=True)]
        # The peers' decoders and filters differ from Pillow's, and FFCV has compressed its files again.
        has_new_colours = np.mean(foreign) > 0.01
        if has_new_colours != augmented or (np.median(gaps) < 20 if training else np.median(gaps) > 10):
            raise AssertionError(f"{name} gives other crops: gap {np.median(gaps)}, foreign {np.mean(foreign)}")

    return check


def _central_crop(label: int) -> np.ndarray:
    return np.asarray(v2.CenterCrop(CROP)(v2.Resize(RESIZE)(Image.open(io.BytesIO(photographs()[label])))))


def _foreign_share(image: np.ndarray, label: int) -> float:
    """The share of an image's pixels whose colour the photograph lacks."""

    def colours(pixels: np.ndarray) -> np.ndarray:
        return pixels.round().clip(0, 255).astype(int) // 8 @ [1024, 32, 1]

    return 1 - np.isin(colours(image), colours(np.asarray(Image.open(io.BytesIO(photographs()[label]))))).mean()
