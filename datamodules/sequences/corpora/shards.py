"""Speech in WebDataset's tar shards."""

import io
import os
import posixpath
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from feedline.codecs import AUDIO
from feedline.codecs.audio_parts import AudioFile
from feedline.codecs.guard import Encoded
from feedline.datamodules.sequences.corpora.manifests import as_text
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.recordings import Recordings, Result
from feedline.datamodules.sequences.utterances import TITLES, Source, Utterances
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts import webdataset
from feedline.layouts.label_columns import labels_from
from feedline.layouts.texts import FlatTexts, flattened
from feedline.layouts.webdataset import field_of, value_in
from feedline.storage.cache.indexes import Index, as_bytes, digest_of, from_bytes, kept_index
from feedline.storage.containers.tar_archive import TarArchive
from feedline.storage.entries import MOST_FILE_BYTES
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span
from feedline.storage.network.urls import Url
from feedline.util.threads import scan

_USUAL = {key: [f"json.{title}" for title in titles] for key, titles in TITLES.items()}
_USUAL = _USUAL | {"text": ["txt", *_USUAL["text"]], "label": ["cls", "json.label"]}
_TEXTS = ("name", "suffix", *_USUAL)
_MOST_PEEKED_BYTES, _UNKNOWN = 2**26, (0, 0, 0, 0, 0)


class Shards(Recordings):
    def __init__(self, shards: list[TarArchive], index: Index) -> None:
        self._shards, self._starts, self._places, self._headers = (
            shards,
            index["starts"],
            index["places"],
            index["headers"],
        )
        self._names, self._suffixes = (FlatTexts(index[key], index[f"{key}_sizes"]) for key in ("name", "suffix"))

    def __len__(self) -> int:
        return len(self._places)

    def content(self, number: int) -> Encoded:
        shard = self._shard_of(number)
        return retried(shard.path, partial(shard.unpack, *self._places[number].tolist()))

    def describe(self, number: int) -> str:
        return f"{self._names[number]}{self._suffixes[number]} of {self._shard_of(number).path}"

    def spans(self, number: int) -> list[Span]:
        size, start = self._places[number].tolist()
        return [self._shard_of(number).span_at(size, start)] if 0 < size <= MOST_FILE_BYTES else []

    def stamp(self) -> str:
        stamps = [[str(shard.path), shard.stamp(b"")] for shard in self._shards]
        return digest_of([stamps, self._places[:: len(self) // 64 + 1].tolist()])

    def suffix(self, number: int) -> str:
        return self._suffixes[number]

    def read_in_parts(self, number: int, read: Callable[[BinaryIO], Result]) -> Result:
        shard, (size, start) = self._shard_of(number), self._places[number].tolist()
        return retried(shard.path, lambda: read(shard.plain.stretch(start, size)))

    def header(self, number: int) -> Sequence[int] | None:
        return self._headers[number] if self._headers[number, 0] else None

    def read_in_blocks(self) -> Blocks | None:
        return webdataset.blocks_of(self._shards, self._starts, self._places[:, 1])

    def _shard_of(self, number: int) -> TarArchive:
        return self._shards[int(self._starts.searchsorted(number, "right")) - 1]


def are_shards(first: TarArchive) -> bool:
    """Or packed folders. The first members tell."""
    with reading(first.path):
        keys = [os.fsdecode(key).lower() for key in retried(first.path, first.first_keys)]
    stems = {posixpath.splitext(key)[0] for key in keys if key.endswith(tuple(AUDIO))}
    return any(key.endswith((".txt", ".json", ".cls")) and posixpath.splitext(key)[0] in stems for key in keys)


def open_shards(shards: list[TarArchive], request: Request) -> Utterances:
    origin = str(shards[0].path) + f" and {len(shards) - 1:,} more shard(s)" * (len(shards) > 1)
    stamps = [shard.stamp(b"") for shard in shards]
    index = kept_index(
        "speech-shards",
        [origin, [str(shard.path) for shard in shards], request.columns],
        lambda: (_build_index(shards, request) | {"stamps": as_bytes(stamps)}, True),
        lambda kept: from_bytes(kept["stamps"]) == stamps,
        request.cache_dir,
    )
    texts = {key: FlatTexts(index[key], index[f"{key}_sizes"]) for key in _TEXTS}
    absent = {key: np.flatnonzero(index[f"{key}_sizes"] < 0).tolist() for key in _TEXTS}
    held = {key for key in _TEXTS if len(absent[key]) < len(texts[key])}
    if lacking := [key for key in _USUAL if request.columns.get(key) and key not in held]:
        raise DataError(f"columns[{lacking[0]!r}] names {request.columns[lacking[0]]!r}, which {origin} lacks.")
    if "suffix" not in held:
        raise DataError(f"{origin} holds no audio ({' '.join(AUDIO)}). Name its extension in columns['audio'].")
    sources = [
        Source(str(shard.path), size) for shard, size in zip(shards, np.diff(index["starts"]).tolist(), strict=True)
    ]
    found = Utterances(
        sources=sources, layout="WebDataset shards", names=texts["name"], recordings=Shards(shards, index)
    )
    if "text" in held:
        found.texts, found.untranscribed = texts["text"], absent["text"]
    if "speaker" in held and absent["speaker"]:
        warnings.warn(f"{found.describe(absent['speaker'][0])} has no speaker, so the batches have none.", stacklevel=1)
    elif "speaker" in held:
        found.speakers = texts["speaker"]
    if "label" in held:
        found.labels, unlabelled = labels_from("label", lambda _: list(texts["label"]), origin)
        found.flaws = {n: f"{found.describe(n)} has no label. Give it one." for n in unlabelled}
    found.flaws |= {n: f"{found.describe(n)} has no audio. Add it, or remove the sample." for n in absent["suffix"]}
    return found


def _build_index(shards: list[TarArchive], request: Request) -> Index:
    def scanned(numbers: range) -> Index:
        with reading((shard := shards[numbers[0]]).path):
            return retried(shard.path, partial(_scan, shard, request.columns))

    workers = webdataset.REMOTE_SCANS if isinstance(shards[0].path, Url) else request.workers
    parts = list(scan(scanned, range(len(shards)), workers, "Indexing shards", chunk=1))
    starts = np.cumsum([0, *(len(part["places"]) for part in parts)])
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]} | {"starts": starts}


def _scan(shard: TarArchive, columns: dict[str, Any]) -> Index:
    def peek(key: bytes, place: tuple[int, ...], read: Callable[[], bytes]) -> None:
        """Texts and headers are taken on the way, as coming back for each would be a request."""
        name = os.fsdecode(key).lower()
        if place[0] <= _MOST_PEEKED_BYTES and name.endswith(endings):
            peeked[place] = read()
        elif place[0] <= _MOST_PEEKED_BYTES and (decode := AUDIO.get(posixpath.splitext(name)[1])):
            with suppress(DecodeError), AudioFile(io.BytesIO(read()), decode) as file:  # damage is named later
                headers[place] = file.header()

    def value(fields: dict[str, Any], key: str) -> str | None:
        for name in (name for name in names[key] if field_of(name) in fields):
            place = fields[field_of(name)]
            if (found := as_text(value_in(name, peeked.get(place) or shard.unpack(*place)))) is not None:
                return found.strip()
        return None

    names = {
        key: [columns[key]] if columns.get(key) else [] if key in columns else usual for key, usual in _USUAL.items()
    }
    endings = tuple(f".{field_of(name)}" for own in names.values() for name in own)
    peeked: dict[tuple[int, ...], bytes] = {}
    headers: dict[tuple[int, ...], Sequence[int]] = {}
    webdataset.refuse_scattered(
        samples := list(webdataset.samples_of(shard.members(peek=peek), shard.path)), shard.path
    )
    rows, places = [], []
    for key, fields in samples:
        audio = _audio_field(fields, columns, f"{os.fsdecode(key)!r} of {shard.path}")
        with reading(f"the sample {os.fsdecode(key)!r} of {shard.path}"):
            described = [value(fields, each) for each in _USUAL]
        if audio or any(described):
            rows.append((os.fsdecode(key), audio and f".{audio.rpartition('.')[2]}", *described))
            places.append(fields.get(audio or "", (0, 0)))
    index = {
        "places": np.array(places, np.int64).reshape(-1, 2),
        "headers": np.array([headers.get(place, _UNKNOWN) for place in places], np.int64).reshape(-1, len(_UNKNOWN)),
    }
    for place, name in enumerate(_TEXTS):
        index[name], index[f"{name}_sizes"] = flattened(row[place] for row in rows)
    return index


def _audio_field(fields: dict[str, Any], columns: dict[str, Any], sample: str) -> str | None:
    if name := columns.get("audio"):
        return field_of(name) if field_of(name) in fields else None
    if len(found := [field for field in fields if f".{field}".endswith(tuple(AUDIO))]) > 1:
        raise DataError(
            f"{listed(map(repr, found))} could each be the audio of {sample}. Set columns={{'audio': EXTENSION}}."
        )
    return next(iter(found), None)
