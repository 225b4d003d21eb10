"""The value by which a GeoTIFF marks the pixels that were not measured."""

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.images import decode_raster
from feedline.codecs.rasters import Asked, as_floats
from feedline.codecs.tiff import TIFF_STARTS
from feedline.codecs.tiff_tags import tags_of_pages

_PHOTOMETRIC, _GDAL_NODATA = 262, 42113  # tags
_PLAIN_LEVELS = ((1,), (2,), (6,))  # grey, RGB and YCbCr. In a palette's colours, the marked index is not found again.
_WRITTEN_PRECISION = 2e-6  # some programs write the lowest float with six digits
_BYTE_TO_16_BITS = 257


def is_tiff(content: Encoded) -> bool:
    return bytes(content[:4]) in TIFF_STARTS


def decode_with_gaps(content: Encoded, asked: Asked) -> np.ndarray | None:
    """A picture's pixels as float32 [C, H, W], with NaN for its no-data value. None for a file that states none."""
    mark = _no_data_value(content)
    if mark is None:
        return None
    raster = decode_raster(content, exif=asked.exif)
    values = as_floats(raster.values)
    with np.errstate(over="ignore", invalid="ignore"):
        values[np.isclose(raster.values, mark, rtol=_WRITTEN_PRECISION, atol=0)] = np.nan
    if raster.white == 255:  # bytes could hold no NaN
        values *= _BYTE_TO_16_BITS
        raster = raster._replace(white=255 * _BYTE_TO_16_BITS)
    return raster._replace(values=values).picture(asked).pixels.transpose(2, 0, 1)


def _no_data_value(content: Encoded) -> float | None:
    if not is_tiff(content):
        return None
    tags = next(tags_of_pages(content, (_PHOTOMETRIC, _GDAL_NODATA)), {})
    text = tags.get(_GDAL_NODATA)
    if not isinstance(text, bytes) or tags.get(_PHOTOMETRIC) not in _PLAIN_LEVELS:
        return None
    try:
        return float(text.rstrip(b"\0").replace(b",", b"."))
    except ValueError:
        return None
