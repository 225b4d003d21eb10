"""Which pieces of which documents make each row."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.datamodules.text.documents import Documents
from feedline.kernels.jit import jit
from feedline.util.indices import count_within

PACKINGS = ("concatenate", "best_fit", None)
IGNORED = -100
"""The label of a token that is no target."""

_EVENLY = np.empty(0, np.int64)
_ROOMS_A_BLOCK = 128


class Pieces(NamedTuple):
    """Runs of tokens, each from one document."""

    documents: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    def take(self, rows: np.ndarray) -> "Pieces":
        return Pieces(self.documents[rows], self.starts[rows], self.counts[rows])


class Rows:
    """Pieces end to end, and the cuts that make rows of them."""

    def __init__(self, documents: Documents, length: int, packing: str | None) -> None:
        self._length = length
        # An answer must not be cut off from its question.
        is_cut_anywhere = packing == "concatenate" and not len(documents.unlearned)
        if is_cut_anywhere:
            pieces = Pieces(np.arange(len(documents)), documents.starts, documents.lengths)
        else:
            pieces = pieces_within(documents, length)
        if is_cut_anywhere:
            numbers = None
        elif packing == "best_fit":
            pieces = pieces.take(np.argsort(-pieces.counts, kind="stable"))
            numbers = _best_fit(pieces.counts, length)
            pieces = pieces.take(np.argsort(numbers, kind="stable"))
            numbers.sort()
        elif packing == "concatenate":
            numbers = _next_fit(pieces.counts, length)
        else:
            numbers = np.arange(len(pieces.counts))
        self.documents = pieces.documents
        self.starts = pieces.starts
        self.borders = np.concatenate([[0], pieces.counts.cumsum()])
        if numbers is None:
            self._cuts = _EVENLY  # which takes no memory
            self.size = -(-int(self.borders[-1]) // length)
        else:
            self._cuts = self.borders[np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))]
            self.size = max(len(self._cuts) - 1, 0)

    def pieces(self, rows: np.ndarray) -> tuple[np.ndarray, Pieces]:
        """The pieces of these rows in order, each with its row's place among them."""
        places, numbers, starts, counts = _pieces(self.borders, self.starts, self._cuts, self._length, rows)
        return places, Pieces(self.documents[numbers], starts, counts)


def pieces_within(documents: Documents, length: int) -> Pieces:
    """Documents that are longer than a row become full rows and a rest."""
    counts = -(-documents.lengths // length)
    numbers = np.repeat(np.arange(len(documents)), counts)
    offsets = count_within(counts) * length
    sizes = np.minimum(documents.lengths[numbers] - offsets, length)
    if length > 2:  # a lone token has no target, so it takes the one before it along
        lone = np.flatnonzero((sizes == 1) & (offsets > 0))
        sizes[lone - 1] -= 1
        sizes[lone] += 1
        offsets[lone] -= 1
    return Pieces(numbers, documents.starts[numbers] + offsets, sizes)


@jit
def _next_fit(counts: np.ndarray, length: int) -> np.ndarray:
    numbers = np.empty(len(counts), np.int64)
    row = used = 0
    for piece, count in enumerate(counts):
        if used + count > length:
            row += 1
            used = 0
        numbers[piece] = row
        used += count
    return numbers


@jit
def _best_fit(counts: np.ndarray, length: int) -> np.ndarray:
    """Each piece's row: the fullest that has room. The rows with equal room are a linked list."""
    numbers = np.empty(len(counts), np.int64)
    following = np.empty(len(counts), np.int64)
    first = np.full(length + 1, -1, np.int64)
    rows_in_block = np.zeros(length // _ROOMS_A_BLOCK + 1, np.int64)
    rows = 0
    for piece, count in enumerate(counts):
        room = count
        while room <= length and first[room] < 0:
            block = room // _ROOMS_A_BLOCK
            room = room + 1 if rows_in_block[block] else (block + 1) * _ROOMS_A_BLOCK
        if room > length:
            row = rows
            rows += 1
            room = length
        else:
            row = first[room]
            first[room] = following[row]
            rows_in_block[room // _ROOMS_A_BLOCK] -= 1
        numbers[piece] = row
        room -= count
        if room:
            following[row] = first[room]
            first[room] = row
            rows_in_block[room // _ROOMS_A_BLOCK] += 1
    return numbers


@jit
def _cut(cuts: np.ndarray, total: int, length: int, row: int) -> int:
    if len(cuts):
        return cuts[row]
    if row and row * length == total - 1 and length > 2:  # as for a lone token of a document
        return total - 2
    return min(row * length, total)


@jit
def _pieces(borders: np.ndarray, starts: np.ndarray, cuts: np.ndarray, length: int, rows: np.ndarray) -> np.ndarray:
    """[4, pieces]: the row's place, the piece's number, its first token and its count."""
    extents = np.empty((len(rows), 4), np.int64)
    for place, row in enumerate(rows):
        left, right = _cut(cuts, borders[-1], length, row), _cut(cuts, borders[-1], length, row + 1)
        extents[place, 0], extents[place, 1] = left, right
        extents[place, 2] = np.searchsorted(borders, left, "right") - 1
        extents[place, 3] = np.searchsorted(borders, right)
    table = np.empty((4, (extents[:, 3] - extents[:, 2]).sum()), np.int64)
    column = 0
    for place in range(len(rows)):
        for piece in range(extents[place, 2], extents[place, 3]):
            left, right = max(extents[place, 0], borders[piece]), min(extents[place, 1], borders[piece + 1])
            table[0, column], table[1, column] = place, piece
            table[2, column], table[3, column] = starts[piece] + left - borders[piece], right - left
            column += 1
    return table


@partial(jit, nogil=True)
def fill_rows(
    tokens: np.ndarray,
    offsets: np.ndarray,
    places: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    unlearned: np.ndarray,
    rules: tuple[int, int, int, int],
    ids: np.ndarray,
    labels: np.ndarray,
    positions: np.ndarray,
) -> tuple[int, int]:
    """Write a batch. Returns the position and value of a token outside the vocabulary, or -1 twice.

    Args:
        offsets: Where each piece is in `tokens`, as `starts` says where it is in the whole source.
        rules: The two separators, the token that pads, and the size of the vocabulary.
    """
    begin, end, pad, size = rules
    column = 0
    for piece, place in enumerate(places):
        count, start = counts[piece], starts[piece]
        source = tokens[offsets[piece] : offsets[piece] + count]
        own_ids = ids[place, column : column + count]
        own_labels = labels[place, column : column + count]
        own_positions = positions[place, column : column + count]
        is_odd = has_separator = False
        for step in range(count):  # without a branch, so that it is vectorised
            token: Any = np.int64(source[step])
            own_ids[step] = token
            own_labels[step] = token
            own_positions[step] = step
            is_odd |= (token < 0) | (token >= size)
            has_separator |= (token == begin) | (token == end)
        if is_odd:
            for step in range(count):
                if not 0 <= own_ids[step] < size:
                    return start + step, own_ids[step]
        own_labels[0] = IGNORED
        if has_separator:
            first = 0
            for step in range(1, count):
                if own_ids[step] == begin or own_ids[step - 1] == end:
                    first = step
                    own_labels[step] = IGNORED
                own_positions[step] = step - first
        stretch = np.searchsorted(unlearned[:, 1], start, "right")
        while stretch < len(unlearned) and unlearned[stretch, 0] < start + count:
            own_labels[max(unlearned[stretch, 0] - start, 0) : unlearned[stretch, 1] - start] = IGNORED
            stretch += 1
        column += count
        if piece + 1 == len(places) or places[piece + 1] != place:
            ids[place, column:] = pad
            labels[place, column:] = IGNORED
            positions[place, column:] = 0
            column = 0
    return -1, -1
