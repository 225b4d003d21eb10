"""The token files of nanoGPT, llm.c and Megatron, read in place."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import xxhash
from tqdm.auto import tqdm

from feedline.codecs.token_files import TokenLayout, decode_llm_c_header, decode_megatron_index
from feedline.datamodules.text.documents import Documents, as_number, place_of
from feedline.datamodules.text.encoding import Encoder
from feedline.datamodules.text.reading import TOKEN_SUFFIX
from feedline.errors import ConfigError, DataError, DecodeError
from feedline.layouts.corpus_files import CorpusFiles
from feedline.storage.cache.policy import Packing
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.indexing import map_on_cores
from feedline.storage.number_files import NumberFile, NumberFiles

INDEX_SUFFIX = ".idx"
TOKEN_TYPES = ("uint8", "uint16", "uint32", "int32", "int64")
PROBED_BYTES = 4096

_SEARCHED_TOKENS = 2**20
_LEAST_PROBED_TOKENS = 32


class StoredTokens(NumberFiles):
    """The tokens of token files, end to end."""

    def gather(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.read(starts, counts), counts.cumsum() - counts


def is_token_file(file: Entry) -> bool:
    return file.suffix in (TOKEN_SUFFIX, INDEX_SUFFIX)


def beyond_vocabulary(token: int, place: str, size: int) -> str:
    return (
        f"The token {token:,} at {place} is outside the vocabulary of {size:,}. Give the tokenizer that wrote the "
        "file, and check token_dtype."
    )


def open_token_files(
    found: CorpusFiles, encoder: Encoder | None, dtype: str | None, packing: Packing, *, workers: int, searched: bool
) -> Documents:
    """The documents of token files.

    Only headers and indexes are read, unless the files are to be `searched` for documents, copies and damage.
    """
    entries, layouts, flaws = [], [], {}
    for file in {str(each): each for each in (beside(file, TOKEN_SUFFIX) for file in found.files)}.values():
        layout = result_or_damage(_layout_of, file, dtype)
        if isinstance(layout, DataError):
            flaws[str(file)] = str(layout)
        else:
            entries.append(file)
            layouts.append(layout)
    if not entries:
        raise DataError(next(iter(flaws.values())))
    pairs = zip(entries, layouts, strict=True)
    tokens = StoredTokens([NumberFile.at(file, layout.dtype, layout.header_bytes) for file, layout in pairs])
    borders = [
        np.array([0, file.size]) if layout.borders is None else layout.borders
        for file, layout in zip(tokens.files, layouts, strict=True)
    ]
    has_indexes = all(layout.borders is not None for layout in layouts)
    documents = Documents(
        origin=found.origin,
        tokens=tokens,
        starts=np.concatenate([start + own[:-1] for start, own in zip(tokens.starts, borders, strict=False)]),
        lengths=np.concatenate([np.diff(own) for own in borders]),
        places=np.repeat([place_of(file) for file in entries], [len(own) - 1 for own in borders]),
        hashes=None,
        separators=(-1, -1) if has_indexes or encoder is None else _separators(encoder),
        flaws=flaws,
    )
    if searched:
        search = _Search(tokens, borders, documents.separators, encoder.size if encoder else np.iinfo(np.int64).max)
        documents = search.documents(documents, entries, packing, workers)
    return documents if documents.lengths.all() else documents.select(np.flatnonzero(documents.lengths))


def beside(file: Entry, suffix: str) -> Entry:
    return file if file.suffix == suffix else file.parent / (file.name[: -len(file.suffix)] + suffix)


def stated_layout(file: Entry) -> TokenLayout | None:
    """The layout that a file's index or header states, or None if it has neither."""
    index = beside(file, INDEX_SUFFIX)
    if index.is_file:
        return index.decode(decode_megatron_index)
    with reading(file):
        return decode_llm_c_header(file.start(PROBED_BYTES))


def has_wider_tokens(start: bytes, dtype: np.dtype) -> bool:
    """Whether every second number is 0, as the upper halves of wider ones are."""
    tokens = np.frombuffer(start, dtype, len(start) // dtype.itemsize)
    return bool(len(tokens) >= _LEAST_PROBED_TOKENS and tokens[::2].any() and np.mean(tokens[1::2] <= 3) > 0.99)


def _layout_of(file: Entry, dtype: str | None) -> TokenLayout:
    layout = stated_layout(file)
    if layout is None:
        if dtype is None:
            raise DataError(
                f"{file} has no header and no .idx beside it, so its tokens' type is unknown. Set token_dtype, which "
                "is 'uint16' for nanoGPT's files."
            )
        layout = TokenLayout(np.dtype(dtype).newbyteorder("<"))
        if has_wider_tokens(file.start(PROBED_BYTES), layout.dtype):
            raise ConfigError(f"As {dtype}, every second token of {file} is next to 0. Set a wider token_dtype.")
    count, rest = divmod(file.size() - layout.header_bytes, layout.dtype.itemsize)
    with reading(file):
        if layout.count not in (None, count) or count < 0:
            raise DecodeError(f"it holds {max(count, 0):,} tokens, where {layout.count:,} are stated")
        if rest:
            raise DecodeError(f"it ends within a token of {layout.dtype.name}")
    return layout


def _separators(encoder: Encoder) -> tuple[int, int]:
    begin = encoder.special.get(encoder.settings["special_tokens"].get("bos_token"), -1)
    return -1 if begin == encoder.end else begin, encoder.end


class _Search:
    """Reads all tokens once, and keeps a table of the documents in the cache folder."""

    def __init__(self, tokens: StoredTokens, borders: list[np.ndarray], separators: tuple[int, int], size: int) -> None:
        self._tokens = tokens
        self._borders = borders
        self._separators = separators
        self._size = size

    def documents(self, whole: Documents, entries: list[Entry], packing: Packing, workers: int) -> Documents:
        options = [self._separators, self._size, [file.dtype.str for file in self._tokens.files]]
        files = [*entries, *(beside(file, INDEX_SUFFIX) for file in entries)]
        source = [whole.origin, entries[0].name, options]
        pack = packing.of_files("token-index-1", files, options, partial(self._tables, workers), source)
        table, offsets = pack.columns["documents"]
        lengths, hashes, odd_places, odd_tokens = table.T.copy()
        starts = lengths.cumsum() - lengths
        for first in offsets[1:-1].tolist():  # what follows a file's last separator goes on in the next file
            if self._separators[1] >= 0 and lengths[first - 1] and lengths[first]:
                hashes[first] = hashes[first - 1]
        for row in np.flatnonzero(odd_places >= 0).tolist():
            place = self._tokens.describe(int(odd_places[row]))
            whole.flaws[place] = beyond_vocabulary(odd_tokens[row], place, self._size)
        places = np.repeat([place_of(file) for file in entries], np.diff(offsets))
        found = replace(whole, starts=starts, lengths=lengths, places=places, hashes=hashes, separators=(-1, -1))
        return found.select(np.flatnonzero(odd_places < 0))

    def _tables(self, workers: int) -> Iterator[dict[str, np.ndarray]]:
        numbers = range(len(self._tokens.files))
        tables = map_on_cores(self._table_of, numbers, workers)
        for table in tqdm(tables, "Finding documents", len(numbers), unit="file", delay=2, leave=False):
            yield {"documents": table}

    def _table_of(self, number: int) -> np.ndarray:
        """Each document's length, its hash, and the place and value of a token outside the vocabulary or -1."""
        file, borders = self._tokens.files[number], self._borders[number][1:-1]
        tables = []
        digest = xxhash.xxh3_64()
        first = 0
        odd = (-1, -1)
        for start in range(0, file.size, _SEARCHED_TOKENS):
            block = file.read(start, min(_SEARCHED_TOKENS, file.size - start)).astype(np.int64)
            cuts = borders[slice(*borders.searchsorted([start, start + len(block)]))] - start
            if self._separators[1] >= 0:
                begins, ends = (np.flatnonzero(block == token) for token in self._separators)
                cuts = np.union1d(cuts, np.concatenate([begins, ends + 1]))
            is_sound = block.min() >= 0 and block.max() < self._size
            rows = []
            for place, (left, right) in enumerate(zip([0, *cuts.tolist()], [*cuts.tolist(), len(block)], strict=True)):
                if place:
                    rows.append((start + left - first, as_number(digest), *odd))
                    digest.reset()
                    first = start + left
                    odd = (-1, -1)
                own = block[left:right]
                digest.update(own.data)
                if not is_sound and odd[0] < 0:
                    for wrong in np.flatnonzero((own < 0) | (own >= self._size))[:1].tolist():
                        odd = (self._tokens.starts[number] + start + left + wrong, int(own[wrong]))
            tables.append(np.array(rows, np.int64).reshape(-1, 4))
        return np.concatenate([*tables, np.array([(file.size - first, as_number(digest), *odd)], np.int64)])
