"""Speech in the cells of Parquet and Arrow files."""

import posixpath
import warnings

from feedline.codecs.guard import Encoded
from feedline.datamodules.sequences.corpora.manifests import as_text
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.recordings import Recordings
from feedline.datamodules.sequences.utterances import TITLES, Source, Utterances
from feedline.errors import DataError, listed
from feedline.layouts.columns import pick_column, titled
from feedline.layouts.file_tables import FileTables
from feedline.layouts.texts import FlatTexts, flattened
from feedline.storage.cache.indexes import digest_of
from feedline.storage.containers.folder import entry_at
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span
from feedline.storage.network.urls import Place


class Cells(Recordings):
    def __init__(self, tables: FileTables, column: str, suffixes: FlatTexts) -> None:
        self._tables, self._column, self._suffixes = tables, column, suffixes

    def __len__(self) -> int:
        return len(self._tables)

    def content(self, number: int) -> Encoded:
        return self._tables.file_in(self._column, number)

    def describe(self, number: int) -> str:
        return self._tables.describe(number)

    def spans(self, number: int) -> list[Span]:
        return [Span(self._tables, (self._column, number))]

    def stamp(self) -> str:
        return digest_of([self._column, [[str(path), entry_at(path).stamp()] for path in self._tables.paths]])

    def suffix(self, number: int) -> str:
        return self._suffixes[number]

    def read_in_blocks(self) -> Blocks | None:
        return self._tables.read_in_blocks()

    def times_read_at_random(self) -> float:
        return self._tables.times_read_at_random()


def open_tables(paths: list[Place], root: Place, request: Request) -> Utterances:
    tables, columns = FileTables(paths, root), request.columns
    stored, files = tables.schema.names, tables.columns_of_files("Audio")
    if (audio := pick_column("audio", columns, stored, files, tables.origin)) not in files:
        raise DataError(
            f"{tables.origin} holds no audio files in {audio or 'any column'}. It has {listed(map(repr, stored))}. "
            "Arrays of samples are not read: cast their column to `datasets.Audio` first."
        )
    names, suffixes = zip(*map(posixpath.splitext, tables.names(audio)), strict=True) if len(tables) else ((), ())
    found = Utterances(
        sources=[Source(tables.origin, len(tables))],
        layout="Parquet or Arrow tables",
        names=FlatTexts(*flattened(names)),
        recordings=Cells(tables, audio, FlatTexts(*flattened(map(str.lower, suffixes)))),
    )
    others = [name for name in stored if name not in files]
    for key in ("text", "speaker"):
        if chosen := pick_column(key, columns, others, titled(others, TITLES[key]), tables.origin):
            values = list(map(as_text, tables.column(chosen)))
            texts, lacking = FlatTexts(*flattened(values)), [n for n, value in enumerate(values) if value is None]
            if key == "text":
                found.texts, found.untranscribed = texts, lacking
            elif lacking:
                warnings.warn(f"{tables.describe(lacking[0])} has no speaker, so the batches have none.", stacklevel=1)
            else:
                found.speakers = texts
    found.labels, unlabelled = tables.labels(columns, others, TITLES["label"])
    found.flaws = {n: f"{tables.describe(n)} has no label. Give it one." for n in unlabelled}
    return found
