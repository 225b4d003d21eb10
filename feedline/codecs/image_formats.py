"""Which files are pictures, which of them are read, and opening those."""

import io
import re
from importlib.util import find_spec

from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.tiff_tags import Tags
from feedline.errors import DecodeError, UnsupportedError
from feedline.util.extras import import_extra

# Pillow's other formats are rare in datasets, and some hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")

_HEIC_SUFFIXES = (".heic", ".heif", ".hif")
_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw")
_UNDECODED_SUFFIXES = {
    **dict.fromkeys(_RAW_SUFFIXES, "camera RAW"),
    ".jxl": "JPEG XL",
    ".jxr": "JPEG XR",
    ".exr": "OpenEXR",
    ".dcm": "DICOM",
    ".psd": "Photoshop",
    ".tga": "Targa",
    ".qoi": "QOI",
    ".pam": "PAM",
}
_UNDECODED_STARTS = {
    "camera RAW": rb"II\*\0....CR\x02|....ftypcrx |II....HEAPCCDR|FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG XR": rb"II\xbc\x01",
    "OpenEXR": rb"v/1\x01",
    "DICOM": rb".{128}DICM",
    "Photoshop": rb"8BPS",
    "QOI": rb"qoif",
    "PAM": rb"P7\s",
}
_UNDECODED = re.compile(b"|".join(b"(%b)" % start for start in _UNDECODED_STARTS.values()), re.DOTALL)
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
_NEEDS_HEIC = "HEIC needs Feedline's 'heic' extra: pip install '.[heic]'"
_REDUCED_COPY, _SUB_IMAGES, _DNG_VERSION = 254, 330, 50706
RAW_TAGS = (_REDUCED_COPY, _SUB_IMAGES, _DNG_VERSION)
"""The TIFF tags that `refuse_raw` reads."""

RARER_IMAGE_SUFFIXES = (
    *(".avif", ".jpe", ".apng", ".mpo", ".jp2", ".j2k", ".jpf", ".jpx", ".pbm", ".pnm"),
    *_HEIC_SUFFIXES,
    *_UNDECODED_SUFFIXES,
)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *RARER_IMAGE_SUFFIXES,
)
"""The suffixes of every file that is a picture, whether or not it can be read."""


def unreadable_images() -> dict[str, str]:
    """For each suffix that cannot be read here, the reason, as in "a.jxl is not read, as {reason}."."""
    reasons = {suffix: _no_decoder(kind) for suffix, kind in _UNDECODED_SUFFIXES.items()}
    if find_spec("pi_heif") is None:
        reasons.update(dict.fromkeys(_HEIC_SUFFIXES, _NEEDS_HEIC))
    return reasons


def is_picture(content: Encoded) -> bool:
    """Whether these bytes are an image file, read here or not."""
    try:
        open_image(content)
    except DecodeError as error:
        return isinstance(error, UnsupportedError)
    return True


def open_image(content: Encoded) -> Image.Image:
    """The picture with its header read, and its pixels still to decode."""
    is_heic = _is_heic(content)
    with parsing("an image file with a damaged header"):
        if is_heic:
            return _open_heic(content)
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        except Image.DecompressionBombError as error:
            raise UnsupportedError(f"an image that is too large for Pillow ({error})") from None
        except UnidentifiedImageError:
            image = None
    if image is None:
        raise _why_unknown(content)
    return image


def _is_heic(content: Encoded) -> bool:
    """AVIF has the same container, and only the brands in the first box tell the two apart."""
    if content[4:8] != b"ftyp":
        return False
    end = min(int.from_bytes(content[:4]), 256)
    return any(bytes(content[place : place + 4]) in _HEIC_BRANDS for place in range(8, end, 4))


def _open_heic(content: Encoded) -> Image.Image:
    """Upright, as the format demands. The plugin is not registered, which would change the user's own Pillow."""
    if find_spec("pi_heif") is None:
        raise UnsupportedError(f"a picture that is not read, as {_NEEDS_HEIC}")
    return import_extra("pi_heif", extra="heic").HeifImageFile(io.BytesIO(content))


def refuse_raw(tags: Tags, content: Encoded) -> None:
    """Most RAW files are TIFFs, whose first page is a thumbnail that would pass for the photograph."""
    is_thumbnail = tags.get(_REDUCED_COPY) == (1,) and _SUB_IMAGES in tags
    if is_thumbnail or _DNG_VERSION in tags or content[4:11] == b"\x10\0\0\0CR\x02":
        raise _undecoded("camera RAW")


def _why_unknown(content: Encoded) -> DecodeError:
    found = _UNDECODED.match(content)
    if found:
        return _undecoded(list(_UNDECODED_STARTS)[(found.lastindex or 1) - 1])
    if bytes(content[:4]) in TiffImagePlugin.PREFIXES:
        with parsing("an image file with a damaged header"):
            try:
                TiffImagePlugin.TiffImageFile(io.BytesIO(content))
            except SyntaxError as error:
                if re.search("unknown pixel mode|samples per pixel|unknown data organization", str(error)):
                    return UnsupportedError("a TIFF whose bands or type of number Pillow does not read")
    return DecodeError(f"{len(content):,} bytes that are no image file ({', '.join(_FORMATS)}, HEIC)")


def _undecoded(kind: str) -> UnsupportedError:
    return UnsupportedError(f"a picture that is not read, as {_no_decoder(kind)}")


def _no_decoder(kind: str) -> str:
    return f"Feedline has no decoder for {kind} files, which must be converted to PNG or JPEG first"
