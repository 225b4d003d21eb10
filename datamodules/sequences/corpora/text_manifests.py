"""Tables of one row a file: Common Voice's and LJSpeech's, told from any other CSV or TSV."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.corpora import speechbrain
from feedline.datamodules.sequences.corpora.targets import with_usual_targets
from feedline.errors import DataError
from feedline.layouts.columns import titled
from feedline.layouts.lines import lines_of
from feedline.layouts.readers.listed import manifest_of_paths, open_table
from feedline.layouts.readers.manifests import Manifest, Notes, Row, open_manifest
from feedline.layouts.readers.paths import named_files
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.storage.entries import Entry

SUFFIXES = (".csv", ".tsv")

COMMON_VOICE = "Common Voice"
COMMON_VOICE_TABLES = ("validated.tsv", "invalidated.tsv", "other.tsv", "train.tsv", "dev.tsv", "test.tsv")

_LJSPEECH_PLACES = {"id": 0, "text": 1, "normalized_text": 2, "0": 0, "1": 1, "2": 2}
_QUOTED_BY_A_CSV_WRITER = re.compile(r'"(?:[^"]*"")+[^"]*"')
_PROBED_LINES = 20


def open_text_manifest(file: Entry, request: Request, *, has_inputs: bool) -> Records | None:
    """The records of a CSV or TSV file, or None for a list of names."""
    manifest = table_manifest(file, request, has_inputs=has_inputs)
    if manifest and manifest.notes.layout == "a table" and not has_inputs:
        with closing(lines_of(file)) as lines:
            titles = _header_of(next(lines, (0, ""))[1])
        request = speechbrain.with_its_titles(with_usual_targets(request, titles), titles)
        return open_table(file, request)  # which also finds files that are named by less than their paths
    return manifest and open_manifest(manifest, request)


def table_manifest(file: Entry, request: Request, *, has_inputs: bool = False) -> Manifest | None:
    """The manifest in a CSV or TSV file, or None for a list of names."""
    with closing(lines_of(file)) as lines:
        first = [text for _, text in islice(lines, _PROBED_LINES)]
    clips = file.parent / "clips"
    if any({"client_id", "path", "sentence"} <= set(_titles(text)) for text in first):
        return _with_literal_quotes(COMMON_VOICE, file, clips, _common_voice, request)
    header = _header_of(first[0]) if first else []
    if has_inputs and not titled(header, request.schema.titles["text"]):
        return None
    barred = [text for text in first if "|" in text and not _is_audio(text.partition("|")[0])]
    if 2 * len(barred) > len(first) and not any(_is_audio(text.split(",")[0]) for text in first):
        if "text" not in request.columns:
            _refuse_speakers_as_text(file, barred)
        wavs = file.parent / "wavs"
        return _with_literal_quotes("LJSpeech", file, wavs if wavs.is_folder else file.parent, _ljspeech, request)
    manifest, folder = manifest_of_paths(file, request), file.parent
    if file.name.lower() in COMMON_VOICE_TABLES and clips.is_folder and "clips/" not in "".join(first):
        manifest.notes.layout, folder = COMMON_VOICE, clips  # as a spreadsheet has saved it again
    return manifest._replace(locate=partial(named_files, folder, request, search=not has_inputs))


def _with_literal_quotes(
    layout: str, file: Entry, folder: Entry, rows: Callable[[Entry, Request], Iterable[Row]], request: Request
) -> Manifest:
    def checked_rows() -> Iterator[Row]:
        for row in rows(file, request):
            is_doubled = any(_QUOTED_BY_A_CSV_WRITER.fullmatch(cell) for cell in row.cells if cell)
            if is_doubled and not notes.warnings:
                notes.warnings.append(
                    f"Line {row.line:,} of {file} has doubled quotation marks, as a spreadsheet writes them. In this "
                    "format they are text, so they stay. If they should not, save the file without quoting."
                )
            yield row

    notes = Notes(layout, announced=["text"])
    return Manifest(notes, [file], checked_rows, partial(named_files, folder, request, search=False))


def _header_of(line: str) -> list[str]:
    return [title.strip() for title in re.split(r'"?[\t,;|]"?|"', line, maxsplit=50)]


def _titles(line: str) -> list[str]:
    return [title.strip().lower() for title in line.split("\t")]


def _is_audio(cell: str) -> bool:
    return cell.strip().lower().endswith(tuple(AUDIO))


def _common_voice(file: Entry, request: Request) -> Iterator[Row]:
    """The rows of Common Voice's table, whose quotation marks are text and need not close."""
    lines = lines_of(file)
    headings = (_titles(text) for _, text in lines)
    titles = next(heading for heading in headings if {"client_id", "path"} <= set(heading))
    chosen = [request.column(key, titles, file) or "" for key in request.keys]
    for line, text in lines:
        cells = text.split("\t")
        row = dict(zip(titles, cells, strict=False))
        path = row.get("path", "").strip()
        surplus = cells[len(titles) :]
        if any(surplus) or not path:
            flaw = f"has {len(cells)} cells for {len(titles)} columns" if surplus else "has no audio"
            yield Row(f"line {line}", flaw=f"{flaw}. Correct it", line=line)
            continue
        if not _is_audio(path):
            path += ".mp3"  # the first releases list no extension
        yield Row(posixpath.splitext(path)[0], path, [row.get(title) or None for title in chosen], line=line)


def _ljspeech(file: Entry, request: Request) -> Iterator[Row]:
    """The rows of LJSpeech's table, whose quotation marks are text."""
    chosen = [request.column(key, _LJSPEECH_PLACES, file) for key in request.keys]
    for line, text in lines_of(file):
        cells = [cell.strip() for cell in text.split("|")]
        if len(cells) == 1 and line == 1:
            continue  # a title
        flaw = f"has {len(cells)} cells, where an id and up to two texts belong. Correct it" if cells[3:] else None
        filled = {place: cell for place, cell in enumerate(cells) if cell}
        values = [filled.get(_LJSPEECH_PLACES[title]) if title else None for title in chosen]
        yield Row(cells[0], f"{cells[0]}.wav", values, flaw, line=line)


def _refuse_speakers_as_text(file: Entry, lines: list[str]) -> None:
    """Corpora of several speakers often borrow LJSpeech's form, as id|speaker|text."""
    cut_lines = (line.split("|") for line in lines)
    rows = [(cells[1].strip(), cells[2].strip()) for cells in cut_lines if len(cells) == 3]
    if not rows or any(" " in second for second, _ in rows):
        return
    # One raw text has one normalised form, which seldom has many more words.
    if len(set(rows)) > len(dict(rows)) or 2 * sum(third.count(" ") > 1 for _, third in rows) > len(rows):
        raise DataError(
            f"The second column of {file} looks like a speaker, where LJSpeech has the text. If it is, set "
            "columns={'speaker': '1', 'text': '2'}, and otherwise columns={'text': '1'}."
        )
