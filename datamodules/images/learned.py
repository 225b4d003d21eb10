"""What evaluation learns from the images themselves, and a processor must be told."""

from typing import Any

from feedline.codecs.rasters import Depth
from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.datamodules.images.batches.samples import SampleDataset
from feedline.datasets.scaling import Scaling
from feedline.serving.processor import Settings

_NAMES = ("channels", "has_bands", "depth", "has_floats", "sizes", "second_images")


def learned_of_images(main: ImageDataset, opened: list[ImageDataset], saved: Settings) -> dict[str, Any]:
    """What the open datasets have learned.

    A checkpoint's settings add what only training had, such as second images.
    """
    images = main.images
    stored = [each.stored for each in opened if isinstance(each, SampleDataset)]
    second_images = dict(saved.get("second_images", {}))
    for each in stored:
        second_images = each.describe() | second_images
    sizes = {tuple(size) for size in saved.get("sizes", ())}
    sizes |= {each.size for each in opened if each.geometry.output_size is None}
    has_raw_floats = images.has_raw_pixels and images.has_float_pixels  # which are on 0-255, as files of bytes are
    return {
        "channels": images.channels,
        "has_bands": images.has_bands or (images.has_raw_pixels and images.channels not in (1, 3)),
        "depth": int(images.depth),
        "has_floats": None if has_raw_floats else images.has_float_files,
        "sizes": [[int(height), int(width)] for height, width in sorted(sizes)],
        "second_images": second_images,
    }


def assumed_of_images(saved: Settings, channels: int | None, scaling: Scaling) -> dict[str, Any]:
    """The same settings without data. An old checkpoint may not tell the channels, and images then keep their own."""
    if saved:
        return {name: saved[name] for name in _NAMES} | {"channels": channels or saved["channels"]}
    return {
        "channels": channels or scaling.channels_without_data(),
        "has_bands": False,
        "depth": int(Depth.BYTES),
        "has_floats": False,
        "sizes": [],
        "second_images": {},
    }
