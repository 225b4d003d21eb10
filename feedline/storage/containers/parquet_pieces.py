"""Large row groups of files, read a few pages at a time where those are plain and indexed, as `datasets` has them."""

from collections.abc import Iterator

import numpy as np

from feedline.errors import DecodeError
from feedline.storage.containers.parquet_footer import Footer
from feedline.storage.containers.parquet_pages import files_in, have_plain_pages, page_starts
from feedline.storage.files import File

PIECE_BYTES = 2**21

PIECE = np.dtype([(name, np.int64) for name in ("group", "rows", "start", "stored_bytes", "size")])
"""Some pages of a row group, or all of it, in which case `start` is 0. `size` is about what it takes in memory."""


def pieces_of(file: File, footer: Footer, name: str | None) -> np.ndarray:
    """The pieces of the column `name`. Without one, each row group is a piece."""
    column, pages = _column_number(footer, name), {}
    if column is not None:
        chunks = footer.chunks[:, column]
        is_large = (chunks["stored_bytes"] > 2 * PIECE_BYTES) & (footer.rows > 0)
        cut = np.flatnonzero(is_large & have_plain_pages(chunks) & (chunks["index_bytes"] > 0)).tolist()
        if cut:
            pages = dict(zip(cut, page_starts(file.read, file.size, chunks[cut]), strict=True))
    pieces = [np.empty(0, PIECE)]
    for group, rows in enumerate(footer.rows.tolist()):
        if group in pages:
            pieces.append(_cut(group, rows, chunks[group], pages[group]))
        else:
            pieces.append(np.array([(group, rows, 0, 0, footer.sizes[group])], PIECE))
    return np.concatenate(pieces)


def files_of_piece(file: File, footer: Footer, name: str, piece: np.void) -> Iterator[bytes | None]:
    column = _column_number(footer, name)
    codec = int(footer.chunks["codec"][piece["group"], column])
    content = file.fetch(int(piece["start"]), int(piece["stored_bytes"]))
    file.check_unchanged()
    return files_in(content, codec, footer.metadata.schema.column(column).max_definition_level, int(piece["rows"]))


def _column_number(footer: Footer, name: str | None) -> int | None:
    for number, column in enumerate(footer.columns() if name else []):
        is_flat = column.physical_type == "BYTE_ARRAY" and not column.max_repetition_level
        if is_flat and column.path in (name, f"{name}.bytes"):
            return number
    return None


def _cut(group: int, rows: int, chunk: np.void, pages: np.ndarray) -> np.ndarray:
    start, stored = int(chunk["start"]), int(chunk["stored_bytes"])
    bounds = np.append(pages, [[start + stored, rows]], axis=0)
    if bounds[0].tolist() != [start, 0] or (np.diff(bounds, axis=0) < 0).any():
        raise DecodeError("its page index is damaged")
    firsts = np.unique((pages[:, 0] - start) // PIECE_BYTES, return_index=True)[1]
    offsets, first_rows = bounds[[*firsts, -1]].T
    pieces = np.empty(len(firsts), PIECE)
    pieces["group"], pieces["rows"] = group, np.diff(first_rows)
    pieces["start"], pieces["stored_bytes"] = offsets[:-1], np.diff(offsets)
    pieces["size"] = np.diff(offsets) * min(max(chunk["unpacked_bytes"] / stored, 1), 1000)
    return pieces
