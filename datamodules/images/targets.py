"""The masks and second images of a split's records."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.codecs import decode_picture
from feedline.codecs.guard import Encoded
from feedline.codecs.images import decode_raster
from feedline.codecs.jpeg.segments import JPEG_START
from feedline.codecs.lossy import lossy_format
from feedline.codecs.png import PNG_START
from feedline.codecs.rasters import Asked, Depth, as_floats
from feedline.datamodules.images.decoding import DecodedImages
from feedline.datamodules.images.palette import Palette
from feedline.errors import DataError, DecodeError, UnsupportedError
from feedline.kernels.resampling import Size
from feedline.samples.targets import Targets
from feedline.storage.failures import result_or_damage

Decoded = TypeVar("Decoded")

_PROBED_RECORDS = 8
_PNG_COLOUR_TYPE, _INDEXED = slice(25, 26), b"\x03"


class SecondImage(NamedTuple):
    """An image that goes with a sample's own, such as a depth map."""

    pixels: np.ndarray
    """The stored values as [C, H, W]: uint8, or float32 for a deeper file."""
    depth: Depth
    white: int | None = 255
    is_indexed: bool = False


class StoredTargets:
    """Reads what lies beside each image. Opening decodes a few second images, to learn their channels and depth."""

    def __init__(
        self, images: DecodedImages, *, palette: Palette | None, mask_fill: int, blend: Mapping[str, bool]
    ) -> None:
        self._records, self._palette, self._exif = images.records, palette, images.exif
        _, *others = self._records.files
        keys = [key for key in others if key != "mask" and key not in self._records.fields]
        probed = {key: self._probe(key, list(images.probed_sizes)) for key in keys}
        self._formats = {key: (len(each.pixels), each.depth) for key, each in probed.items()}
        """The channels and the depth of each second image."""
        blended = tuple(key for key in keys if blend.get(key, _is_like(images, probed[key])))
        self.targets = Targets(
            has_mask="mask" in others,
            mask_fill=mask_fill,
            blended=blended,
            unblended=tuple(key for key in keys if key not in blended),
            whites={key: each.white for key, each in probed.items() if each.white and each.depth is Depth.DEEP},
        )

    def describe(self) -> dict[str, dict[str, Any]]:
        """What opening has learned of each second image, as plain values."""
        blended, whites = self.targets.blended, self.targets.whites
        return {
            key: {"channels": channels, "depth": int(depth), "blend": key in blended, "white": whites.get(key)}
            for key, (channels, depth) in self._formats.items()
        }

    def expect(self, described: Mapping[str, Mapping[str, Any]]) -> None:
        """Hold the second images to what `describe` gave for other records."""
        self._formats = {key: (described[key]["channels"], Depth(described[key]["depth"])) for key in self._formats}

    def holds_bytes(self, key: str) -> bool:
        """Whether a second image's files have 8 bits."""
        return self._formats[key][1] is Depth.BYTES

    def read(self, index: int, size: Size) -> dict[str, np.ndarray]:
        """[C, H, W] arrays: the int32 mask, and each second image in RGB order, with its stored values."""
        found = {key: self._second_image(key, index) for key in self._formats}
        if self.targets.has_mask:
            found = {"mask": self._decode("mask", index, self._decode_mask)[None]} | found
        for key, values in found.items():
            if values.shape[1:] != size:
                raise DataError(
                    f"{self._records.describe(index)} is {size[0]}x{size[1]} pixels, and its {key} "
                    f"{values.shape[1]}x{values.shape[2]}. Resize {self._records.files[key].describe(index)}, or set "
                    f"on_error='skip'.{self._turning_advice(values, size)}"
                )
        return found

    def _decode_mask(self, content: Encoded, exif: bool) -> np.ndarray:
        lossy = lossy_format(content)
        if self._palette is None and lossy:
            raise UnsupportedError(
                f"{lossy}, whose blurred edges hold numbers that are no class. For black and white, set "
                "palette=[0, 255]. Otherwise export the masks again as PNG, or for soft levels, read them as a second "
                "image through columns"
            )
        return decode_mask(self._palette, content, exif)

    def _turning_advice(self, values: np.ndarray, size: Size) -> str:
        if self._exif and values.shape[1:] == size[::-1]:
            return " If it was drawn on a photograph that lay on its side, as stored, set exif=False."
        return ""

    def _second_image(self, key: str, index: int) -> np.ndarray:
        channels, depth = self._formats[key]
        pixels, own_depth, *_ = self._decode(key, index, _decode_picture)
        if own_depth is not depth or (len(pixels) != channels and (len(pixels), channels) != (1, 3)):
            raise DataError(
                f"{self._records.files[key].describe(index)} has {len(pixels)} channel(s) of {own_depth.in_words}, "
                f"and other files of {key!r} have {channels} of {depth.in_words}. Save them all alike."
            )
        if len(pixels) < channels:  # a grey picture among coloured ones
            pixels = pixels.repeat(channels, axis=0)
        return pixels

    def _probe(self, key: str, indices: list[int]) -> SecondImage:
        """The first of those with the most channels."""
        spread = indices[:: math.ceil(len(indices) / _PROBED_RECORDS)]
        found = [result_or_damage(self._decode, key, index, _decode_picture) for index in spread]
        sound = [each for each in found if not isinstance(each, DataError)]
        if not sound:
            raise found[0]
        return max(sound, key=lambda each: len(each.pixels))

    def _decode(self, key: str, index: int, codec: Callable[[Encoded, bool], Decoded]) -> Decoded:
        try:
            return codec(self._records.read(key, index), self._exif)
        except DecodeError as error:
            advice = "" if isinstance(error, UnsupportedError) else " Repair it, or set on_error='skip'."
            file = self._records.files[key].describe(index)
            raise DataError(f"{self._records.describe(index)} has, in {file}, {error}.{advice}") from error


def _is_like(images: DecodedImages, second: SecondImage) -> bool:
    """Whether a second image is a picture as the first is, and no map that blending would falsify."""
    if second.is_indexed:
        return False
    if second.depth is Depth.BYTES and len(second.pixels) == 3:
        return True
    return second.depth is images.depth and len(second.pixels) == images.channels


def decode_mask(palette: Palette | None, content: Encoded, exif: bool) -> np.ndarray:
    """int32 [H, W]: the classes of its colours, or else the stored numbers, which for a palette are its indices."""
    raster = decode_raster(content, exif=exif, indices=palette is None)
    values = raster.without_alpha()
    if values.dtype.kind == "f":
        raise UnsupportedError("a mask of floats. Give class numbers, or read it as a second image through columns")
    if values.shape[2] not in (1, raster.colours):
        raise UnsupportedError(f"a mask of {values.shape[2]} bands. Read it as a second image through columns")
    if raster.has_alpha and np.ptp(raster.values[..., -1]) and (values == values[0, 0]).all():
        raise UnsupportedError("a mask of one colour, whose shape is in its alpha. Save the alpha as a grey image")
    if palette is not None:
        if raster.depth is not Depth.BYTES:
            raise UnsupportedError("a mask of more than 8 bits, which holds class numbers. Leave palette unset")
        colours = np.broadcast_to(values, (*values.shape[:2], 3))
        return palette.classes_of(colours, is_lossy=lossy_format(content) is not None)
    if values.shape[2] > 1 and (values != values[..., :1]).any():
        raise UnsupportedError("a mask of mode RGB. Set palette to the colour of each class")
    return values[..., 0].astype(np.int32)


def _decode_picture(content: Encoded, exif: bool) -> SecondImage:
    if content[: len(JPEG_START)] == JPEG_START:  # whose own decoder is quicker, and sees damage
        picture = decode_picture(content, Asked(exif=exif))
        if picture.depth is Depth.BYTES:
            return SecondImage(picture.pixels.transpose(2, 0, 1), picture.depth)
    raster = decode_raster(content, exif=exif)
    values = raster.without_alpha().transpose(2, 0, 1)
    is_indexed = content[: len(PNG_START)] == PNG_START and content[_PNG_COLOUR_TYPE] == _INDEXED
    pixels = values if raster.depth is Depth.BYTES else as_floats(values)
    return SecondImage(pixels, raster.depth, raster.white, is_indexed)
