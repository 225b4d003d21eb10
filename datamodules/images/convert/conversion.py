"""What `feedline convert` reads, and how each image becomes a record."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from feedline.codecs import decode_image
from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.codecs.images import JPEG_START, swapped_channels
from feedline.datamodules.images.convert.writer import Sample
from feedline.errors import ConfigError, DataError
from feedline.geometry import Size
from feedline.kernels.resampling import resize_image
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import to_pillow
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

_PNG_START = b"\x89PNG"


class Original(NamedTuple):
    image: Entry | np.ndarray
    """A file, or uint8 [H, W, 3] or [H, W] pixels."""
    label: int
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class Conversion:
    channels: int
    resize: Size | None
    encoded: bool
    bgr: bool

    def __post_init__(self) -> None:
        if self.bgr and self.encoded:
            raise ConfigError("--bgr orders raw pixels, and --encoded stores image files. Leave one out.")

    def apply(self, original: Original) -> Sample:
        content, pixels = self._read(original.image)
        if self.resize:
            pixels = resize_image(pixels, self.resize)
        if not self.encoded:
            return Sample(pixels[swapped_channels(len(pixels))] if self.bgr else pixels, *original[1:])
        if self.resize or self.channels == 1 or not content.startswith((JPEG_START, _PNG_START)):
            file = io.BytesIO()
            to_pillow(pixels).save(file, "JPEG" if content.startswith(JPEG_START) else "PNG", quality=95)
            content = file.getvalue()
        return Sample(content, *original[1:])

    def _read(self, image: Entry | np.ndarray) -> tuple[bytes, np.ndarray]:
        """The file's bytes, if there is a file, and [C, H, W] pixels."""
        if isinstance(image, np.ndarray):
            converted = Image.fromarray(image).convert("L" if self.channels == 1 else "RGB")
            return b"", np.atleast_3d(np.asarray(converted)).transpose(2, 0, 1)
        content = bytes(image.read())
        with reading(image):
            return content, decode_image(content, self.channels).transpose(2, 0, 1)


def class_folders(root: Entry, vocabulary: Vocabulary | None = None) -> tuple[list[Original], list[str]]:
    """The images below each folder of `root`, and the class names, in sorted order unless `vocabulary` gives one."""
    entries = list(root.children())
    if not (folders := [entry for entry in entries if entry.is_folder]):
        raise DataError(f"{root} holds no folders. Put each class's images in a folder named after the class.")
    vocabulary = vocabulary or Vocabulary(folder.name for folder in folders)
    originals, others = [], [entry for entry in entries if not entry.is_folder]
    places: dict[Any, Entry] = {root.identity(): root}
    for folder in folders:
        if (twin := places.setdefault(folder.identity(), folder)) is not folder:
            raise DataError(f"{folder} and {twin} are one folder through a link, which would add a class. Remove it.")
        if (label := vocabulary.number_of(folder.name)) is None:
            raise DataError(f"{folder} is none of the classes that --classes names. Rename it, or move it away.")
        files = folder.files()
        images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
        others += [file for file in files if file.suffix not in IMAGE_SUFFIXES]
        if not images:
            raise DataError(f"The class folder {folder} has no images ({' '.join(IMAGE_SUFFIXES)}). Move it away.")
        originals += [Original(file, label, file.name_below(root)) for file in images]
    if others:
        warnings.warn(f"Left out {len(others)} file(s) that are no class's images, such as {others[0]}.", stacklevel=2)
    return originals, vocabulary.names


def torchvision_split(name: str, root: Path, split: str, download: bool) -> tuple[list[Original], list[str]]:
    from torchvision import datasets  # takes seconds, and class folders do not need it

    # CIFAR-10 comes as pickles, which torchvision opens only if they have the published checksums.
    kind = {"cifar10": datasets.CIFAR10, "mnist": datasets.MNIST}[name]
    try:
        dataset = kind(root, train=split == "train", download=download)
    except (RuntimeError, OSError, AssertionError, ValueError, LookupError) as error:
        raise DataError(
            f"torchvision cannot read {name} under {root} ({str(error).split('.')[0]}). Give the folder that "
            "it downloaded to, or add --download."
        ) from error
    pairs = zip(np.asarray(dataset.data), np.asarray(dataset.targets).tolist(), strict=True)
    return [Original(pixels, label) for pixels, label in pairs], list(dataset.classes)
