"""Bytes to arrays. A codec knows no path, and raises `DecodeError` with a clause that says what it found.

Sources find their codecs in these tables, by a file's suffix in lower case or by its first bytes.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numpy as np

from feedline.codecs import audio, ffmpeg_audio, image_formats, images, meshes, npy, pcd, ply, point_text, surfaces
from feedline.codecs.guard import Encoded
from feedline.codecs.jpeg.segments import JPEG_START
from feedline.codecs.rasters import Asked, Depth, Picture
from feedline.errors import UnsupportedError

_SOUND_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".sph", ".aif", ".m4a"),
    *(".oga", ".w64", ".rf64", ".aifc", ".caf", ".au", ".snd", ".mp2"),
    *(".aac", ".m4b", ".mka", ".weba", ".wma", ".amr", ".awb", ".3ga", ".spx", ".ac3", ".eac3", ".dts", ".ra"),
    *(".wv", ".ape", ".tta", ".tak", ".shn", ".mpc"),
)
_VIDEO_SUFFIXES = (
    *(".mp4", ".webm", ".mkv", ".mov", ".m4v", ".3gp", ".3g2", ".avi", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts"),
)
_READ_WITHOUT_FFMPEG = {
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".sph", ".aif"),
    *(".oga", ".w64", ".rf64", ".aifc", ".caf", ".au", ".snd", ".mp2"),
}

AUDIO: dict[str, Callable[[Encoded], audio.Sound]] = {
    **dict.fromkeys(_SOUND_SUFFIXES + _VIDEO_SUFFIXES, audio.decode_audio),
    ".mp3": audio.decode_mp3,
}
"""The decoders of sound, by suffix. Of a video they read the first sound track. No suffix here may be one that people
give to files of raw features."""

FRAMES: dict[str, Callable[[Encoded], np.ndarray]] = {
    ".npy": npy.decode_npy,
}
"""The decoders of features over time, which give [frames, dim]."""

SHAPES: dict[str, Callable[[Encoded], surfaces.Shape]] = {
    ".off": partial(meshes.decode_mesh, kind="off"),
    ".obj": partial(meshes.decode_mesh, kind="obj"),
    ".ply": ply.decode_ply,
    ".stl": partial(meshes.decode_mesh, kind="stl"),
    ".xyz": point_text.decode_xyz,
    ".pcd": pcd.decode_pcd,
    ".npy": npy.decode_npy,
}
"""A mesh, a cloud, or columns without names. Where a name has files of several kinds, the first here is read."""

IMAGES: dict[bytes, Callable[[Encoded, Asked], Picture]] = {
    JPEG_START: images.decode_jpeg,
}
"""The decoders of pictures, by a file's first bytes. `images.decode_other` gets every other file."""


def unreadable_audio() -> dict[str, str]:
    """For each suffix that cannot be read here, the reason, as in "a.webm is not read, as {reason}."."""
    if find_spec("av") is not None:
        return {}
    return {suffix: ffmpeg_audio.NEEDS_FFMPEG for suffix in AUDIO if suffix not in _READ_WITHOUT_FFMPEG}


def decode_picture(content: Encoded, asked: Asked) -> Picture:
    for start, codec in IMAGES.items():
        if content[: len(start)] == start:
            return codec(content, asked)
    return images.decode_other(content, asked)


def decode_image(content: Encoded, channels: int | None = None, bgr: bool = False) -> np.ndarray:
    """Upright uint8 [H, W, channels], for a source that takes nothing else. Unset, `channels` is 1 for grey or 3."""
    picture = decode_picture(content, Asked(channels, bgr))
    if picture.depth is not Depth.BYTES or picture.has_bands:
        found = f"{picture.pixels.shape[2]} band(s) of {picture.depth.in_words}"
        raise UnsupportedError(f"an image with {found}, where grey or colour of 8 bits is expected")
    return picture.pixels


def is_image_file(content: Encoded) -> bool:
    if any(content[: len(start)] == start for start in IMAGES):
        return True
    return images.has_known_start(content) or image_formats.is_picture(content)
