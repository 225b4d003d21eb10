"""Bytes to arrays. A codec knows no path, and raises `DecodeError` with a clause that says what it found.

Sources find their codecs in these tables, by a file's suffix in lower case or by its first bytes.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from feedline.codecs import audio, image_formats, images, meshes, npy, ply, point_text, surfaces
from feedline.codecs.guard import Encoded

AUDIO: dict[str, Callable[[Encoded], audio.Sound]] = {
    ".wav": audio.decode_audio,
    ".flac": audio.decode_audio,
    ".ogg": audio.decode_audio,
    ".opus": audio.decode_audio,
    ".mp3": audio.decode_mp3,
    ".aiff": audio.decode_audio,
    ".sph": audio.decode_audio,
    ".aif": audio.decode_audio,
    ".m4a": audio.decode_audio,
}

FRAMES: dict[str, Callable[[Encoded], np.ndarray]] = {
    ".npy": npy.decode_npy,
}
"""Features over time, as [frames, dim]."""

SHAPES: dict[str, Callable[[Encoded], surfaces.Shape]] = {
    ".off": partial(meshes.decode_mesh, kind="off"),
    ".obj": partial(meshes.decode_mesh, kind="obj"),
    ".ply": ply.decode_ply,
    ".stl": partial(meshes.decode_mesh, kind="stl"),
    ".xyz": point_text.decode_xyz,
    ".pcd": point_text.decode_pcd,
    ".npy": npy.decode_npy,
}
"""A mesh, or points that normals may follow. Where a name has files of several kinds, the first here is read."""

IMAGES: dict[bytes, Callable[[Encoded, int | None, bool], np.ndarray]] = {
    images.JPEG_START: images.decode_jpeg,
}
"""These take the arguments of `decode_image`. Pillow gets every other file."""


def decode_image(content: Encoded, channels: int | None = None, bgr: bool = False) -> np.ndarray:
    """uint8 [H, W, channels]. With `channels` unset, 1 for a grey file and 3 for any other."""
    for start, codec in IMAGES.items():
        if content[: len(start)] == start:
            return codec(content, channels, bgr)
    return images.decode_with_pillow(content, channels, bgr)


def is_image_file(content: Encoded) -> bool:
    return any(content[: len(start)] == start for start in IMAGES) or image_formats.is_picture(content)
