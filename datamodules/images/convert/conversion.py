"""What `feedline convert` reads, and how each image becomes a record."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from feedline.codecs import decode_picture
from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.codecs.jpeg.segments import JPEG_START
from feedline.codecs.png import PNG_START
from feedline.codecs.rasters import Asked, Depth, Picture, swapped_channels
from feedline.datamodules.images.convert.writer import Sample
from feedline.errors import ConfigError, DataError
from feedline.geometry import Size
from feedline.kernels.resampling import resize_image
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import to_pillow
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.util.extras import import_extra


class Original(NamedTuple):
    """An image to convert, with its label."""

    image: Entry | np.ndarray
    """A file, or uint8 [H, W, 3] or [H, W] pixels."""
    label: int
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The arguments of `feedline convert` that change an image."""

    channels: int
    resize: Size | None
    encoded: bool
    bgr: bool
    exif: bool = True

    def __post_init__(self) -> None:
        if self.bgr and self.encoded:
            raise ConfigError("--bgr orders raw pixels, and --encoded stores image files. Leave one out.")

    def apply(self, original: Original) -> Sample:
        content, picture = self._read(original.image)
        pixels = picture.pixels.transpose(2, 0, 1)
        if self.resize:
            pixels = resize_image(pixels, self.resize)
        kind = f"{len(pixels)} channel(s) " + ("of floats" if picture.depth is Depth.FLOATS else "on 0-255")
        if self.encoded:
            return Sample(self._file(content, pixels, picture), original.label, original.name, kind)
        return Sample(
            pixels[swapped_channels(len(pixels))] if self.bgr else pixels, original.label, original.name, kind
        )

    def _file(self, content: bytes, pixels: np.ndarray, picture: Picture) -> bytes:
        """A file that is kept has its orientation, and one that is written again has its pixels and none."""
        is_changed = self.resize or self.channels == 1 or self._would_be_turned(content, picture)
        if picture.depth is not Depth.BYTES or picture.has_bands:
            return _as_tiff(pixels, picture) if is_changed else content
        if not is_changed and content.startswith((JPEG_START, PNG_START)):
            return content
        file = io.BytesIO()
        to_pillow(pixels).save(file, "JPEG" if content.startswith(JPEG_START) else "PNG", quality=95)
        return file.getvalue()

    def _would_be_turned(self, content: bytes, picture: Picture) -> bool:
        """Whether readers would follow an orientation that is to be ignored."""
        if self.exif or not content:
            return False
        upright = decode_picture(content, self._asked()._replace(exif=True))
        return not np.array_equal(upright.pixels, picture.pixels, equal_nan=True)

    def _asked(self) -> Asked:
        return Asked(self.channels, exif=self.exif, keeps_bands=self.channels != 1)

    def _read(self, image: Entry | np.ndarray) -> tuple[bytes, Picture]:
        """The file's bytes, if there is a file, and its pixels."""
        if isinstance(image, np.ndarray):
            converted = Image.fromarray(image).convert("L" if self.channels == 1 else "RGB")
            return b"", Picture(np.atleast_3d(np.asarray(converted)))
        content = bytes(image.read())
        with reading(image):
            return content, decode_picture(content, self._asked())


def _as_tiff(pixels: np.ndarray, picture: Picture) -> bytes:
    """A TIFF file of pixels [C, H, W]."""
    if picture.depth is Depth.DEEP:
        pixels = (pixels.clip(0, 255) * 257).round().astype(np.uint16)
    is_rgb = len(pixels) == 3 and not picture.has_bands
    file = io.BytesIO()
    import_extra("tifffile", extra="deep").imwrite(
        file,
        pixels,
        photometric="rgb" if is_rgb else "minisblack",
        planarconfig="separate" if len(pixels) > 1 else None,
        compression="zlib",
    )
    return file.getvalue()


def class_folders(root: Entry, vocabulary: Vocabulary | None = None) -> tuple[list[Original], list[str]]:
    """The images below each folder of `root`, and the class names, in sorted order unless `vocabulary` gives one."""
    entries = list(root.children())
    folders = [entry for entry in entries if entry.is_folder]
    if not folders:
        raise DataError(f"{root} holds no folders. Put each class's images in a folder named after the class.")
    vocabulary = vocabulary or Vocabulary(folder.name for folder in folders)
    originals, others = [], [entry for entry in entries if not entry.is_folder]
    places: dict[Any, Entry] = {root.identity(): root}
    for folder in folders:
        twin = places.setdefault(folder.identity(), folder)
        if twin is not folder:
            raise DataError(f"{folder} and {twin} are one folder through a link, which would add a class. Remove it.")
        label = vocabulary.number_of(folder.name)
        if label is None:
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
