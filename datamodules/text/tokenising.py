"""Tokenising a split's text once, on all cores, into a pack."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import xxhash
from tqdm.auto import tqdm

from feedline.datamodules.text.chat import encode_chat, encode_completion
from feedline.datamodules.text.documents import NO_STRETCHES, Documents, as_number, place_of
from feedline.datamodules.text.encoding import Encoder
from feedline.datamodules.text.messages import Chat, Completion
from feedline.datamodules.text.reading import DocumentPart, Reader, describe, own_keys
from feedline.errors import ConfigError, DataError, DecodeError
from feedline.layouts.cells import Cells
from feedline.layouts.corpus_files import CorpusFiles, is_table, rows_in_split
from feedline.layouts.schema import Request
from feedline.storage.cache.packs import pack_in_memory
from feedline.storage.cache.policy import Packing
from feedline.storage.columns import ColumnStorage
from feedline.storage.compression import COMPRESSED_SUFFIXES
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import Span
from feedline.workers import map_on_processes

Chunk = dict[str, np.ndarray]

_KIND = "text-2"
_CHUNK_CHARACTERS, _CHARACTERS_A_PART, _CHARACTERS_A_CHAT = 2**17, 32, 2048
_LEAST_BYTES_FOR_PROCESSES = 2**20
_USUAL_COMPRESSION = 2.5
_PARALLELISM = "TOKENIZERS_PARALLELISM"


class _State(IntEnum):
    """What tokenising has made of a document."""

    SOUND = 0
    UNANSWERED = 1
    DAMAGED = 2
    CONTINUED = 3
    """A later part of a long text."""
    REJECTED = 4
    """An answer that its row marks as a bad one."""


@dataclass(frozen=True)
class PackedTokens:
    """The tokens in a pack."""

    pack: ColumnStorage
    is_mapped = True

    def gather(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.pack.columns["tokens"].rows, starts

    def spans(self, starts: np.ndarray, counts: np.ndarray) -> list[Span]:
        return self.pack.spans_of_rows("tokens", starts, counts)

    def describe(self, position: int) -> str:
        return f"position {position:,} of a damaged pack in the cache folder"


def tokenised(found: CorpusFiles, request: Request, encoder: Encoder, unit: str, packing: Packing) -> Documents:
    """The documents of the requested split."""
    keys = own_keys(request.columns)
    lacks_columns = request.may_lack_columns and bool(request.columns)
    options = [encoder.version, unit, request.columns, dict(request.preferred), lacks_columns]
    parse = partial(_chunks, found, request, encoder, unit, packing)
    pack = packing.of_files(_KIND, found.files, options, parse, [found.origin, found.files[0].name, options])
    documents, states, files, lines = documents_in(pack, found.origin)
    documents.places = np.array([place_of(file) for file in found.files])[files]

    *own_cells, splits = _cells(pack, len(keys) + 1)
    is_sound = states != _State.DAMAGED
    is_wanted = np.ones(len(documents), bool)
    in_split = rows_in_split(splits.select(np.flatnonzero(is_sound)), found, request)
    if in_split is not None:
        is_wanted[is_sound] = in_split
    messages = chain.from_iterable(_values(pack, "flaws"))
    flaws = dict(zip(np.flatnonzero(~is_sound).tolist(), messages, strict=True))
    if request.split.role != "predict":
        for row in np.flatnonzero(is_wanted & (states == _State.UNANSWERED)).tolist():
            place = describe(found.files[files[row]], lines[row])
            flaws[row] = f"There is no assistant's turn or completion to learn in {place}. Add one."
        for row in np.flatnonzero(is_wanted & (states == _State.REJECTED)).tolist():
            place = describe(found.files[files[row]], lines[row])
            flaws[row] = (
                f"The label of {place} is false, which marks an answer not to imitate. For a loss that reads it, "
                "such as KTO, set columns={'label': 'label'}."
            )
    for row, message in sorted(flaws.items()):
        file = found.files[files[row]]
        documents.flaws[describe(file, lines[row]) if lines[row] else str(file)] = message
    is_wanted[list(flaws)] = False
    is_wanted &= ~np.isin(files, files[lines == 0])
    rows = np.flatnonzero(is_wanted)
    documents = documents.select(rows)
    for key, cells in zip(keys, own_cells, strict=True):
        cells = cells.select(rows)
        if any(value is not None for value in cells.values):
            documents.fields[key] = cells.as_field()
    return documents


def given_document(encoder: Encoder, parts: Sequence[DocumentPart]) -> Documents:
    """One that comes from no file."""
    pack = pack_in_memory([encode_parts(encoder, [], parts)])
    flaws = next(_values(pack, "flaws"))
    if flaws:
        raise DataError(flaws[0])
    return documents_in(pack, "the given sample")[0]


def documents_in(pack: ColumnStorage, origin: str) -> tuple[Documents, np.ndarray, np.ndarray, np.ndarray]:
    """All of a pack, damaged ones too, with the state, the file and the line of each."""
    lengths, hashes, states, files, lines = pack.columns["parts"].rows.T
    firsts = np.flatnonzero(states != _State.CONTINUED)
    borders = np.concatenate([[0], lengths.cumsum()])[np.append(firsts, len(lengths))]
    unlearned = pack.columns["unlearned"]
    chunk_starts = np.repeat(pack.columns["tokens"].offsets[:-1], np.diff(unlearned.offsets))
    documents = Documents(
        origin=origin,
        tokens=PackedTokens(pack),
        starts=borders[:-1],
        lengths=np.diff(borders),
        places=files[firsts],
        hashes=np.add.reduceat(hashes, firsts),
        unlearned=unlearned.rows + chunk_starts[:, None],
    )
    return documents, states[firsts], files[firsts], lines[firsts]


def _values(pack: ColumnStorage, name: str) -> Iterator[Any]:
    return (json.loads(pack.columns[name].of(chunk).tobytes()) for chunk in range(pack.size))


def _cells(pack: ColumnStorage, count: int) -> list[Cells]:
    parts: list[list[Cells]] = [[] for _ in range(count)]
    for size, rows in _values(pack, "cells"):
        for place, own in enumerate(parts):
            if rows:
                own.append(Cells.of([row[place] if row else None for row in rows]))
            else:
                own.append(Cells([None], np.zeros(size, np.int32)))
    return list(map(Cells.joined, parts))


def _chunks(found: CorpusFiles, request: Request, encoder: Encoder, unit: str, packing: Packing) -> Iterator[Chunk]:
    """The tokens, chunk by chunk. This process reads, and the workers tokenise."""
    sizes = [file.size() for file in found.files]
    text_bytes = sum(size * _swelling(file) for file, size in zip(found.files, sizes, strict=True))
    processes = request.workers + 1 if request.workers and text_bytes >= _LEAST_BYTES_FOR_PROCESSES else 0
    encode = partial(encode_parts, encoder, found.files)
    bar = tqdm(total=sum(sizes), desc="Tokenising", unit="B", unit_scale=True, delay=2, leave=False)
    with bar, one_thread():
        jobs = _jobs(Reader(request, unit, encoder.decode([encoder.end]), bar.update).parts(found.files))
        first_job = next(jobs, None)
        if first_job is None:
            raise DataError(f"{found.origin} holds no text.")
        if encoder.spelled is None:
            _refuse_framed_texts(encoder, first_job, found.origin)
        first = encode(first_job)  # here, so that the workers inherit the tokenizer
        characters = sum(len(str(part.content)) for part in first_job)
        packing.announce(text_bytes * sum(rows.nbytes for rows in first.values()) / characters, found.origin)
        yield first
        with closing(map_on_processes(encode, jobs, processes)) as others:
            yield from others


def _refuse_framed_texts(encoder: Encoder, parts: Sequence[DocumentPart], origin: str) -> None:
    """A stray special token is text, but where most documents have them they are likely meant as tokens."""
    texts = [part.content for part in parts if isinstance(part.content, str)]
    pairs = [part.content for part in parts if isinstance(part.content, Completion)]
    texts += [pair.prompt + (pair.completion or "") for pair in pairs]
    tokens = list(filter(None, map(encoder.framing_token, texts)))
    if 2 * len(tokens) > len(texts):
        raise ConfigError(
            f"The documents of {origin} spell out special tokens, such as {tokens[0]}. Set special_tokens='tokens' if "
            "they are meant as those tokens, or special_tokens='text' to keep them as text."
        )


def _swelling(file: Entry) -> float:
    return _USUAL_COMPRESSION if file.suffix in COMPRESSED_SUFFIXES or is_table(file) else 1


@contextmanager
def one_thread() -> Iterator[None]:
    """The tokenizers library would start threads of its own, which no forked worker has."""
    before = os.environ.get(_PARALLELISM)
    os.environ[_PARALLELISM] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_PARALLELISM, None)
        else:
            os.environ[_PARALLELISM] = before


def _jobs(parts: Iterable[DocumentPart]) -> Iterator[list[DocumentPart]]:
    job: list[DocumentPart] = []
    size = 0
    for part in parts:
        job.append(part)
        size += len(part.content) + _CHARACTERS_A_PART if isinstance(part.content, str) else _CHARACTERS_A_CHAT
        if size >= _CHUNK_CHARACTERS:
            yield job
            job = []
            size = 0
    if job:
        yield job


def encode_parts(encoder: Encoder, files: Sequence[Entry], parts: Sequence[DocumentPart]) -> Chunk:
    """The columns of a pack for these parts."""
    texts = iter(encoder.encode([(part.before or "") + part.content for part in parts if type(part.content) is str]))
    arrays, table, flaws = [], [], []
    unlearned = [NO_STRETCHES]
    start = 0
    for part in parts:
        ids: list[int] = []
        state = _State.SOUND if part.before is None else _State.CONTINUED
        try:
            if isinstance(part.content, DataError):
                flaws.append(str(part.content))
                state = _State.DAMAGED
            elif isinstance(part.content, str):
                ids = _framed(encoder, part, next(texts))
            else:
                ids, is_learned = _encode_exchange(encoder, part.content)
                unlearned.append(start + np.flatnonzero(np.diff(np.r_[True, is_learned, True])).reshape(-1, 2))
                state = _State.SOUND if is_learned.any() else _State.UNANSWERED
                if part.is_rejected:
                    state = _State.REJECTED
        except DecodeError as error:
            origin = describe(files[part.file], part.line) if files else "the given sample"
            flaws.append(f"Cannot use {origin}: {error}. Correct it.")
            state = _State.DAMAGED
        arrays.append(np.array(ids, np.int64))
        table.append((len(ids), as_number(xxhash.xxh3_64(arrays[-1].data)), state, part.file, part.line))
        start += len(ids)
    cells = [part.cells for part in parts if part.before is None]
    has_cells = any(cell is not None for row in cells for cell in row)
    return {
        "tokens": np.concatenate(arrays).astype(np.uint16 if encoder.size <= 2**16 else np.uint32),
        "parts": np.array(table, np.int64),
        "unlearned": np.concatenate(unlearned),
        "flaws": _as_json(flaws),
        "cells": _as_json([len(cells), cells if has_cells else None]),
    }


def _encode_exchange(encoder: Encoder, content: Chat | Completion) -> tuple[list[int], np.ndarray]:
    return encode_chat(encoder, content) if isinstance(content, Chat) else encode_completion(encoder, content)


def _framed(encoder: Encoder, part: DocumentPart, ids: list[int]) -> list[int]:
    """A later part was tokenised after the end of the one before, as many tokenizers treat a text's start apart."""
    if part.before is None:
        ids = encoder.begin_for(ids) + ids
    else:
        [context] = encoder.encode([part.before])
        ids = ids[len(context) :] if ids[: len(context)] == context else encoder.encode([str(part.content)])[0]
    return ids + encoder.end_for(ids) if part.is_last else ids


def _as_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)
