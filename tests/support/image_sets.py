"""Reading a small set of images whole."""

from feedline.datamodules import ImageDataModule
from support.pictures import (
    encoded,
    picture,
)

PNG = encoded(picture(0))


def module(source, **options):
    return ImageDataModule(**{"train": source, "resize": 12, "dtype": "uint8"} | options)


def whole(source, split="train", **options):
    data = module(source, **options)
    return data.batch(split, range(len(data.dataset(split))))


def named_labels(source, split="train", **options):
    batch = whole(source, split, **options)
    return list(zip(batch["name"], batch["label"].tolist(), strict=True))
