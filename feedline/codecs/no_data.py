"""The value by which a GeoTIFF marks the pixels that were not measured."""

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.rasters import Depth, Raster, as_floats
from feedline.codecs.tiff import TIFF_STARTS
from feedline.codecs.tiff_tags import tags_of_pages

_PHOTOMETRIC, _GDAL_NODATA = 262, 42113  # tags
_PLAIN_LEVELS = ((1,), (2,), (6,))  # grey, RGB and YCbCr. In a palette's colours, the marked index is not found again.
_WRITTEN_PRECISION = 2e-6  # some programs write the lowest float with six digits
_BYTE_TO_16_BITS = 257


def is_tiff(content: Encoded) -> bool:
    return bytes(content[:4]) in TIFF_STARTS


def with_gaps(raster: Raster, mark: float | None) -> Raster:
    """The raster as floats, with NaN for its no-data value."""
    values = as_floats(raster.values)
    values[_gaps(raster.values, mark)] = np.nan
    if raster.white == 255:  # bytes could hold no NaN
        return raster._replace(values=values * _BYTE_TO_16_BITS, white=255 * _BYTE_TO_16_BITS)
    return raster._replace(values=values)


def filled(raster: Raster, mark: float | None) -> Raster:
    """A deep raster with each band's mean in its gaps, as NaN or a mark such as -9999 would ruin a loss."""
    if raster.depth is Depth.BYTES or (mark is None and raster.values.dtype.kind != "f"):
        return raster
    gaps = _gaps(raster.without_alpha(), mark)
    if not gaps.any():
        return raster
    values = as_floats(raster.values)
    for band in range(gaps.shape[2]):
        plane, is_gap = values[..., band], gaps[..., band]
        plane[is_gap] = 0 if is_gap.all() else plane[~is_gap].mean(dtype=np.float64)
    return raster._replace(values=values)


def _gaps(values: np.ndarray, mark: float | None) -> np.ndarray:
    if mark is None:
        return np.isnan(values)
    if values.dtype.kind != "f":
        return values == mark
    with np.errstate(over="ignore", invalid="ignore"):
        return np.isnan(values) | np.isclose(values, mark, rtol=_WRITTEN_PRECISION, atol=0)


def no_data_value(content: Encoded) -> float | None:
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
