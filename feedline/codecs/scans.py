"""LiDAR scans that have no header, and the files that hold a label for each point of another."""

from collections.abc import Sequence

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.npy import decode_npy
from feedline.codecs.point_text import read_columns
from feedline.codecs.text import decode_text
from feedline.errors import DecodeError, UnsupportedError


def decode_scan(content: Encoded, fields: Sequence[str] | None) -> np.ndarray:
    """float32 [N, fields]. The size of a file does not tell how many there are."""
    if not fields:
        raise UnsupportedError("it has no header, so fields must name its columns")
    if len(content) % (4 * len(fields)):
        raise DecodeError(
            f"its {len(content):,} bytes are no whole points of the {len(fields)} float32 that fields names"
        )
    return np.frombuffer(content, "<f4").reshape(-1, len(fields))


def decode_point_labels(suffix: str, content: Encoded, count: int) -> np.ndarray:
    """The labels of a cloud of `count` points: as `.npy`, as text, or in one of the binary forms."""
    content = bytes(content)
    may_be_any = suffix != ".label"  # which could pass for another form if it or its scan is cut
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        labels = decode_npy(content)
    elif may_be_any and len(content) == count > 1:  # nuScenes
        labels = np.frombuffer(content, np.uint8)
    elif b"\0" not in content:
        columns = read_columns(decode_text(content), 1, None, [0])
        labels = np.array([column for column in columns if column is not None]).T
    elif len(content) == 4 * count:  # SemanticKITTI, whose upper half numbers the instances
        labels = np.frombuffer(content, "<u4") & 0xFFFF
    elif may_be_any and len(content) == 8 * count:  # MMDetection3D
        labels = np.frombuffer(content, "<i8")
    else:
        raise DecodeError(f"its {len(content):,} bytes are not a label for each of the cloud's {count:,} points")
    if labels.shape not in ((count,), (count, 1)) or labels.dtype.kind not in "biuf":
        raise DecodeError(f"it holds {labels.dtype} {labels.shape}, and not a label for each of {count:,} points")
    return labels.ravel()
