"""LeRobot's images and videos that are not in colour. They get the values that its own reader gives."""

from math import isfinite, log
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.images import decode_raster
from feedline.datamodules.trajectories.formats.base import Key
from feedline.errors import DecodeError

_TOP_CODE, _MOST_MILLIMETRES = 2**12 - 1, 2**16 - 1
_MOST_CHANNELS = 4
_USUAL_RANGE = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5}
"""The range of depths in metres, for a video that does not state its own."""


class PictureSides(NamedTuple):
    """The size of a stored picture."""

    height: int
    width: int
    channels: int


def sides_of(shape: tuple[int, ...]) -> PictureSides | None:
    """The sides in a declared shape, which has its channels last, first or not at all."""
    if len(shape) == 2:
        return PictureSides(shape[0], shape[1], 1)
    if len(shape) != 3:
        return None
    if shape[2] == 3 or shape[2] <= _MOST_CHANNELS < shape[0]:
        return PictureSides(*shape)
    return PictureSides(shape[1], shape[2], shape[0])


def picture_key(feature: dict[str, Any], sides: PictureSides) -> Key:
    """Colour, or else float32 [C, H, W]. A grey video decodes to colour."""
    is_video = feature["dtype"] == "video"
    if not is_depth(feature) and (is_video or sides.channels == 3):
        return Key((sides.height, sides.width, 3), "uint8")
    return Key((1 if is_video else sides.channels, sides.height, sides.width), "float32")


def is_depth(feature: dict[str, Any]) -> bool:
    details = _details(feature)
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def depth_of_codes(feature: dict[str, Any]) -> np.ndarray:
    """The millimetres that each of a depth video's 12-bit codes stands for."""
    details, metres = _details(feature), []
    for name, usual in _USUAL_RANGE.items():
        value = details.get(f"video.{name}")
        if value is not None and not (isinstance(value, int | float) and abs(value) < 2**20 and isfinite(value)):
            raise DecodeError(f"its video.{name} is {value!r:.80}")
        metres.append(usual if value is None else value)
    nearest, farthest, shift = metres
    is_logarithmic = details.get("video.use_log") is not False
    if farthest <= nearest or (is_logarithmic and nearest + shift <= 0):
        raise DecodeError(f"its depths run from {nearest} to {farthest} m with a shift of {shift}")
    codes = np.arange(_TOP_CODE + 1, dtype=np.float32)  # LeRobot rounds to float32 at each step
    if is_logarithmic:
        low, high = log(nearest + shift), log(farthest + shift)
        depths = np.exp(codes * ((high - low) / _TOP_CODE) + low, dtype=np.float64).astype(np.float32) - shift
    else:
        depths = codes * ((farthest - nearest) / _TOP_CODE) + nearest
    return np.rint(depths.clip(nearest, farthest) * 1000).clip(0, _MOST_MILLIMETRES)


def decode_planes(content: bytes, feature: dict[str, Any]) -> np.ndarray:
    """float32 [C, H, W]. Bytes become 0 to 1, and depth becomes millimetres."""
    stored = decode_raster(content, exif=True).values
    planes = stored.transpose(2, 0, 1).astype(np.float32)
    if stored.dtype == np.uint8:
        planes /= 255
    if is_depth(feature) and _details(feature).get("depth_unit") == "m":
        planes *= 1000
    return planes


def _details(feature: dict[str, Any]) -> dict[str, Any]:
    """Older sets have them under `video_info`."""
    details: dict[str, Any] = {}
    for name in ("video_info", "info"):
        if isinstance(feature.get(name), dict):
            details |= feature[name]
    return details
