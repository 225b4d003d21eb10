"""The standard ImageNet recipes in other loaders, each with the quickest settings that we know."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2

from benchmarks import image_data
from benchmarks.harness import Pass
from benchmarks.image_data import MEAN, STD, WORKERS, Records
from benchmarks.photo_data import BATCH_SIZE, CROP, RESIZE, copies


def from_bytes(*, training: bool = True, pillow: bool = False, augment: Any = None) -> Callable[[bytes], torch.Tensor]:
    """torchvision's own decoder and uint8 resizing are quicker than Pillow's."""
    if training:
        cutting = v2.Compose([v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip()])
    else:
        cutting = v2.Compose([v2.Resize(RESIZE), v2.CenterCrop(CROP)])
    if augment is not None:
        cutting = v2.Compose([cutting, augment])

    def convert(file: bytes) -> torch.Tensor:
        if pillow:
            image = v2.functional.pil_to_tensor(cutting(Image.open(io.BytesIO(file)).convert("RGB")))
        else:
            image = cutting(decode_jpeg(torch.frombuffer(file, dtype=torch.uint8), ImageReadMode.RGB))
        return v2.functional.normalize(image.contiguous().float(), MEAN, STD, inplace=True)

    warnings.filterwarnings("ignore", "The given buffer is not writable")
    return convert


def dataloader(database: Path, **options: Any) -> Pass:
    return image_data.dataloader_pass(Records(database, from_bytes(**options)), BATCH_SIZE)


def image_folder(root: Path) -> Pass:
    files = datasets.ImageFolder(root, from_bytes(), loader=lambda path: Path(path).read_bytes())
    return image_data.dataloader_pass(files, BATCH_SIZE)


def webdataset(shards: list[str], *, shuffled: bool = True) -> Pass:
    import webdataset as wds

    samples = wds.WebDataset(shards, shardshuffle=len(shards) * shuffled)
    samples = (samples.shuffle(200) if shuffled else samples).to_tuple("jpg", "cls").map_tuple(from_bytes(), int)
    loader = torch.utils.data.DataLoader(samples, BATCH_SIZE, num_workers=WORKERS, persistent_workers=True)
    return lambda: loader


def dali(database: Path, *, training: bool) -> Pass:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=WORKERS, device_id=None)
    def define() -> Any:
        files, labels = fn.readers.caffe(path=str(database), random_shuffle=training, name="reader")
        if training:
            images = fn.resize(fn.decoders.image_random_crop(files, device="cpu"), size=[CROP, CROP])
        else:
            images = fn.resize(fn.decoders.image(files, device="cpu"), resize_shorter=RESIZE)
        mirror = fn.random.coin_flip() if training else 0
        return fn.crop_mirror_normalize(images, crop=[CROP, CROP], mean=MEAN, std=STD, mirror=mirror), labels

    return image_data.pipeline_pass(define(), BATCH_SIZE)


def ffcv(folder: Path, *, training: bool, in_torch: bool) -> Pass:
    """FFCV on its own file, for which it compresses each photograph again, as in its ImageNet recipe."""
    from ffcv import DatasetWriter, Loader, transforms
    from ffcv.fields import IntField, RGBImageField, decoders
    from ffcv.loader import OrderOption

    file = folder / "photos.beton"
    if not file.exists():
        samples = [(Image.open(io.BytesIO(content)), label) for content, label in copies()]
        fields = {"image": RGBImageField(write_mode="jpg", max_resolution=500, jpeg_quality=90), "label": IntField()}
        DatasetWriter(str(file), fields, num_workers=WORKERS).from_indexed_dataset(samples)
    if training:
        cutting = [decoders.RandomResizedCropRGBImageDecoder((CROP, CROP)), transforms.RandomHorizontalFlip()]
    else:
        cutting = [decoders.CenterCropRGBImageDecoder((CROP, CROP), CROP / RESIZE)]
    to_torch = [transforms.ToTensor(), transforms.ToTorchImage()]
    if in_torch:
        finish = [*to_torch, transforms.Convert(torch.float32), v2.Normalize(MEAN, STD, inplace=True)]
    else:
        finish = [transforms.NormalizeImage(np.array(MEAN), np.array(STD), np.float32), *to_torch]
    pipelines = {"image": [*cutting, *finish], "label": [decoders.IntDecoder(), transforms.ToTensor()]}
    order = OrderOption.RANDOM if training else OrderOption.SEQUENTIAL
    loader = Loader(str(file), BATCH_SIZE, WORKERS, os_cache=True, order=order, pipelines=pipelines)
    return lambda: loader


def hugging_face(files: list[Path], cache: Path) -> Pass:
    """`datasets` after its conversion to Arrow, which it reads through a memory map."""
    import datasets as hub

    rows = hub.Dataset.from_parquet(list(map(str, files)), cache_dir=str(cache))
    return image_data.dataloader_pass(_Rows(rows, from_bytes()), BATCH_SIZE)


class _Rows(torch.utils.data.Dataset):
    def __init__(self, rows: Any, convert: Callable[[bytes], torch.Tensor]) -> None:
        self.rows, self.convert = rows, convert

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        batch = self.rows[indices]
        return [(self.convert(cell["bytes"]), n) for cell, n in zip(batch["image"], batch["label"], strict=True)]
