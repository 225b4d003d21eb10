"""The headers of files of tokens: llm.c's own, and the index beside Megatron's."""

import struct
from typing import NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.errors import DecodeError, UnsupportedError

LLM_C_HEADER_BYTES = 1024

_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""The tokens' types, by the magic number and the version."""
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenLayout(NamedTuple):
    """The type of a file's tokens, where they start, and any borders of its documents."""

    dtype: np.dtype
    header_bytes: int = 0
    count: int | None = None  # type: ignore[assignment]
    """The number of the tokens, where a header states it."""
    borders: np.ndarray | None = None
    """Each document's first token, and then the count, where an index states them."""


def decode_llm_c_header(start: bytes) -> TokenLayout | None:
    """The layout that llm.c's header states, or None for a file that has no such header."""
    magic, version, count = struct.unpack_from("<3i", start.ljust(12, b"\0"))
    if all(magic != known for known, _ in _LLM_C_TYPES):
        return None
    if (magic, version) not in _LLM_C_TYPES:
        raise UnsupportedError(f"its llm.c header has the version {version}, which is not read")
    return TokenLayout(np.dtype(_LLM_C_TYPES[magic, version]), LLM_C_HEADER_BYTES, count)


def decode_megatron_index(content: Encoded) -> TokenLayout:
    with parsing("it is cut within its header"):
        magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack_from(content)
    if magic != _MEGATRON_MAGIC:
        raise DecodeError("it is no index of Megatron's")
    if version != 1 or code not in _MEGATRON_TYPES:
        raise UnsupportedError(f"it has the version {version} and the type code {code}, which are not read as tokens")
    start = _MEGATRON_HEADER.size
    needed = start + 12 * sequences + 8 * documents
    if len(content) not in (needed, needed + sequences):  # a byte for each sequence's mode may follow
        raise DecodeError(f"it has {len(content):,} bytes, and its header counts {needed:,}")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    lengths = np.frombuffer(content, "<i4", sequences, start)
    offsets = np.frombuffer(content, "<i8", sequences, start + 4 * sequences)
    firsts = np.frombuffer(content, "<i8", documents, start + 12 * sequences)
    starts = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    if (lengths < 0).any() or not np.array_equal(offsets, starts[:-1] * dtype.itemsize):
        raise DecodeError("its lengths and its offsets disagree")
    if documents < 2:  # its writer has ended no document
        return TokenLayout(dtype, 0, int(starts[-1]), starts)
    if firsts[0] != 0 or firsts[-1] != sequences or firsts.min() < 0 or (np.diff(firsts) < 0).any():
        raise DecodeError("its documents do not cover its sequences")
    return TokenLayout(dtype, 0, int(starts[-1]), starts[firsts])
