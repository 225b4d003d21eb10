"""Tables of one row a file: Common Voice's, LJSpeech's, and any CSV or TSV."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.corpora.manifests import Manifest, Row
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.utterances import TITLES
from feedline.errors import DataError
from feedline.layouts.columns import pick_column, titled
from feedline.layouts.lines import lines_of
from feedline.layouts.text_tables import read_table
from feedline.storage.entries import Entry

SUFFIXES = (".csv", ".tsv")
PATH_TITLES = ("file_name", "filename", "file", "path", "filepath", "audio", "audio_filepath", "wav", "wav_filename")

_LJSPEECH_COLUMNS = ("id", "text", "normalized_text")
_PROBED_LINES = 20


def table_manifest(file: Entry, request: Request) -> Manifest | None:
    """None for a list of names."""
    with closing(lines_of(file)) as lines:
        first = [text for _, text in islice(lines, _PROBED_LINES)]
    if any({"client_id", "path", "sentence"} <= set(_titles(text)) for text in first):
        rows = partial(_common_voice, file, request.columns)
        return Manifest("Common Voice", [file], rows, file.parent / "clips", has_own_base=True)
    if request.has_inputs and not any(
        titled(text.replace("\t", ",").split(",")[:50], TITLES["text"]) for text in first[:1]
    ):
        return None
    barred = [text for text in first if "|" in text and not _is_audio(text.partition("|")[0])]
    if 2 * len(barred) > len(first) and not any(_is_audio(text.split(",")[0]) for text in first):
        folder = wavs if (wavs := file.parent / "wavs").is_folder else file.parent
        return Manifest("LJSpeech", [file], partial(_ljspeech, file, request.columns), folder, has_own_base=True)
    return Manifest("a table", [file], partial(_any_table, file, request.columns), file.parent)


def _titles(line: str) -> list[str]:
    return [title.strip().lower() for title in line.split("\t")]


def _is_audio(cell: str) -> bool:
    return cell.strip().lower().endswith(tuple(AUDIO))


def _chosen(titles: Iterable[str], columns: Mapping[str, Any], file: Entry) -> list[Any]:
    """The titles of the text, the speaker and the label."""
    stored = list(titles)
    return [pick_column(key, columns, stored, titled(stored, usual), file) for key, usual in TITLES.items()]


def _common_voice(file: Entry, columns: Mapping[str, Any]) -> Iterator[Row]:
    """Its quotation marks are text, and need not close."""
    lines = lines_of(file)
    titles = next(titles for _, text in lines if {"client_id", "path"} <= set(titles := _titles(text)))
    chosen = _chosen(titles, columns, file)
    for line, text in lines:
        cells = text.split("\t")
        row = dict(zip(titles, cells, strict=False))
        if any(cells[len(titles) :]) or not (path := row.get("path", "").strip()):
            yield Row(f"line {line}", flaw=f"has {len(cells)} cells for {len(titles)} columns. Correct it", line=line)
            continue
        path += "" if _is_audio(path) else ".mp3"  # the first releases list none
        sentence, speaker, label = (row.get(title) or None for title in chosen)
        yield Row(posixpath.splitext(path)[0], path, sentence, speaker, label, line=line)


def _ljspeech(file: Entry, columns: Mapping[str, Any]) -> Iterator[Row]:
    """Its quotation marks are text."""
    place = _LJSPEECH_COLUMNS.index(pick_column("text", columns, _LJSPEECH_COLUMNS, ["text"], file) or "text")
    for line, text in lines_of(file):
        name, *_ = cells = text.split("|")
        if len(cells) == 1 and line == 1:
            continue  # a title
        flaw = f"has {len(cells)} cells, where an id and up to two texts belong. Correct it" if cells[3:] else None
        yield Row(name := name.strip(), f"{name}.wav", "".join(cells[place : place + 1]) or None, flaw=flaw, line=line)


def _any_table(file: Entry, columns: Mapping[str, Any]) -> Iterator[Row]:
    cells = read_table(file, _is_audio, (*PATH_TITLES, *(title for usual in TITLES.values() for title in usual)))
    likely = [title for title, own in cells.items() if any(map(_is_audio, own[:200]))]
    paths = cells[pick_column("audio", columns, cells, titled(likely, PATH_TITLES) or likely, file)]
    if len(cells) > 1 and all(map(str.isdecimal, cells)) and not columns:
        raise DataError(f"{file} has no header. Add one, with titles such as file_name, text and speaker.")
    chosen = _chosen(cells, columns, file)
    for number, path in enumerate(paths):
        text, speaker, label = (cells[title][number] or None if title else None for title in chosen)
        name, flaw = posixpath.splitext(path)[0] or f"row {number + 1}", None if path else "has no audio. Add it"
        yield Row(name, path, text, speaker, label, flaw)
