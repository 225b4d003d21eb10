"""What `feedline convert` reads, and how each image becomes a record."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from feedline.codecs.images import JPEG_START, decode, swapped_channels
from feedline.datamodules.images.geometry import Size, resize_image
from feedline.datamodules.images.writer import Sample
from feedline.errors import ConfigError, DataError
from feedline.storage.folder import files_below, is_visible

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_PNG_START = b"\x89PNG"


class Original(NamedTuple):
    image: Path | np.ndarray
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
            image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
            image.save(file, "JPEG" if content.startswith(JPEG_START) else "PNG", quality=95)
            content = file.getvalue()
        return Sample(content, *original[1:])

    def _read(self, image: Path | np.ndarray) -> tuple[bytes, np.ndarray]:
        """The file's bytes, if there is a file, and [C, H, W] pixels."""
        if isinstance(image, np.ndarray):
            converted = Image.fromarray(image).convert("L" if self.channels == 1 else "RGB")
            return b"", np.atleast_3d(np.asarray(converted)).transpose(2, 0, 1)
        try:
            content = image.read_bytes()
            return content, decode(content, self.channels).transpose(2, 0, 1)
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot convert {image}: {error}. Replace it, or move it away.") from error


def class_folders(root: Path, classes: list[str] | None = None) -> tuple[list[Original], list[str]]:
    """The images below each folder of `root`, and the class names, in sorted order unless `classes` gives one."""
    originals, others = [], []
    try:
        entries = sorted(entry for entry in root.iterdir() if is_visible(entry.name))
        folders = [entry for entry in entries if entry.is_dir()]
        others += [entry for entry in entries if not entry.is_dir()]
        classes = classes or [folder.name for folder in folders]
        labels = {name: label for label, name in enumerate(classes)}
        for folder in folders:
            if folder.name not in labels:
                raise DataError(f"{folder} is none of the classes that --classes names. Rename it, or move it away.")
            files = files_below(folder)
            images = [file for file in files if file.suffix.lower() in _SUFFIXES]
            others += [file for file in files if file.suffix.lower() not in _SUFFIXES]
            if not images:
                raise DataError(f"The class folder {folder} has no images ({' '.join(_SUFFIXES)}). Move it away.")
            originals += [Original(file, labels[folder.name], file.relative_to(root).as_posix()) for file in images]
    except OSError as error:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}. Give a folder of class folders.") from error
    if not folders:
        raise DataError(f"{root} holds no folders. Put each class's images in a folder named after the class.")
    if others:
        warnings.warn(f"Left out {len(others)} file(s) that are no class's images, such as {others[0]}.", stacklevel=2)
    return originals, classes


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
