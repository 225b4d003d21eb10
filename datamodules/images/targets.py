"""The masks and second images of a split's records."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from feedline.codecs import decode_image
from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.image_formats import open_image
from feedline.datamodules.images.decoding import DecodedImages
from feedline.datamodules.images.palette import Palette
from feedline.errors import DataError, DecodeError, UnsupportedError
from feedline.kernels.resampling import Size
from feedline.samples.targets import Targets
from feedline.storage.failures import result_or_damage
from feedline.util.arguments import MOST_PIXELS

_PROBED_RECORDS = 8


class StoredTargets:
    """Reads what lies beside each image. Opening decodes a few second images, to learn their channels and depth."""

    def __init__(self, images: DecodedImages, *, palette: Palette | None, mask_fill: int) -> None:
        self._records, self._palette = images.records, palette
        _, *others = self._records.files
        keys = [key for key in others if key != "mask" and key not in self._records.fields]
        self._formats = {key: self._probe(key, list(images.probed_sizes)) for key in keys}
        """The channels and the type of each second image."""
        first_type = np.float32 if images.has_float_pixels else np.uint8
        blended = tuple(key for key in keys if self._formats[key][1] == first_type)
        self.targets = Targets(
            has_mask="mask" in others,
            mask_fill=mask_fill,
            blended=blended,
            unblended=tuple(key for key in keys if key not in blended),
        )

    def read(self, index: int, size: Size) -> dict[str, np.ndarray]:
        """[C, H, W] arrays: the int32 mask, and each second image in RGB order, with its stored values."""
        found = {key: self._second_image(key, index) for key in self._formats}
        if self.targets.has_mask:
            found = {"mask": self._decode("mask", index, partial(_decode_mask, self._palette))[None]} | found
        for key, values in found.items():
            if values.shape[1:] != size:
                raise DataError(
                    f"{self._records.describe(index)} is {size[0]}x{size[1]} pixels, and its {key} "
                    f"{values.shape[1]}x{values.shape[2]}. Resize {self._records.files[key].describe(index)}, or set "
                    "on_error='skip'."
                )
        return found

    def _second_image(self, key: str, index: int) -> np.ndarray:
        channels, dtype = self._formats[key]
        pixels = self._decode(key, index, _decode_picture)
        if pixels.dtype != dtype or len(pixels) > channels:
            raise DataError(
                f"{self._records.files[key].describe(index)} has {len(pixels)} channel(s) of {_depth(pixels.dtype)}, "
                f"and other files of {key!r} have {channels} of {_depth(dtype)}. Save them all alike."
            )
        if len(pixels) < channels:  # a grey picture among coloured ones
            pixels = pixels.repeat(channels, axis=0)
        return pixels.astype(np.float32, copy=False) if key in self.targets.unblended else pixels

    def _probe(self, key: str, indices: list[int]) -> tuple[int, np.dtype]:
        spread = indices[:: math.ceil(len(indices) / _PROBED_RECORDS)]
        found = [result_or_damage(self._decode, key, index, _decode_picture) for index in spread]
        sound = [each for each in found if not isinstance(each, DataError)]
        if not sound:
            raise found[0]  # type: ignore[misc]
        return max(map(len, sound)), sound[0].dtype

    def _decode(self, key: str, index: int, codec: Callable[[Encoded], np.ndarray]) -> np.ndarray:
        try:
            return codec(self._records.read(key, index))
        except DecodeError as error:
            advice = "" if isinstance(error, UnsupportedError) else " Repair it, or set on_error='skip'."
            file = self._records.files[key].describe(index)
            raise DataError(f"{self._records.describe(index)} has, in {file}, {error}.{advice}") from error


def _decode_mask(palette: Palette | None, content: Encoded) -> np.ndarray:
    """int32 [H, W]: the classes of its colours, or else the stored numbers, which for a palette are its indices."""
    values, mode = _stored_values(content, in_colour=palette is not None)
    if values.dtype.kind == "f":
        raise UnsupportedError("a mask of floats. Give class numbers, or read it as a second image through columns")
    if palette is not None:
        return palette.classes_of(values)
    if values.ndim == 3:
        colours = values[..., :1] if mode == "LA" else values[..., :3]
        if (colours != colours[..., :1]).any():
            raise UnsupportedError(f"a mask of mode {mode}. Set palette to the colour of each class")
        values = values[..., 0]
    return values.astype(np.int32)


def _decode_picture(content: Encoded) -> np.ndarray:
    """[C, H, W]: uint8, or float32 for a deeper one."""
    if open_image(content).mode[0] in "IF":
        return _stored_values(content, in_colour=False)[0].astype(np.float32)[None]
    return decode_image(content, None, False).transpose(2, 0, 1)


def _stored_values(content: Encoded, *, in_colour: bool) -> tuple[np.ndarray, str]:
    """With the file's mode. A deep image has one channel, even `in_colour`."""
    image = open_image(content)
    if image.height * image.width > MOST_PIXELS:
        raise UnsupportedError(f"an image of {image.height}x{image.width} pixels, above the limit of {MOST_PIXELS:,}")
    with parsing(f"a damaged {image.format}"):
        converts = in_colour and image.mode[0] not in "IF"
        return np.asarray(image.convert("RGB") if converts else image), image.mode


def _depth(dtype: np.dtype) -> str:
    return "8 bits" if dtype == np.uint8 else "more than 8 bits"
