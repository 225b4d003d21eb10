"""Tables of one row a file: Common Voice's, LJSpeech's, and any CSV or TSV."""

import posixpath
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.corpora.manifests import Manifest, Row
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.corpora.row_times import row_times
from feedline.datamodules.sequences.utterances import TITLES
from feedline.errors import DataError
from feedline.layouts.columns import pick_column, titled
from feedline.layouts.lines import lines_of
from feedline.layouts.text_tables import read_table
from feedline.storage.entries import Entry

SUFFIXES = (".csv", ".tsv")
PATH_TITLES = ("file_name", "filename", "file", "path", "filepath", "audio", "audio_filepath", "wav", "wav_filename")

COMMON_VOICE = "Common Voice"
COMMON_VOICE_TABLES = ("validated.tsv", "invalidated.tsv", "other.tsv", "train.tsv", "dev.tsv", "test.tsv")

_LJSPEECH_PLACES = {"id": 0, "text": 1, "normalized_text": 2, "0": 0, "1": 1, "2": 2}
_QUOTED_BY_A_CSV_WRITER = re.compile(r'"(?:[^"]*"")+[^"]*"')
_PROBED_LINES = 20


def table_manifest(file: Entry, request: Request) -> Manifest | None:
    """None for a list of names."""
    with closing(lines_of(file)) as lines:
        first = [text for _, text in islice(lines, _PROBED_LINES)]
    columns, clips = request.columns, file.parent / "clips"
    if any({"client_id", "path", "sentence"} <= set(_titles(text)) for text in first):
        rows = partial(_noting_quotes, file, partial(_common_voice, file, columns))
        return Manifest(COMMON_VOICE, [file], rows, clips, has_own_base=True, announces=["text"])
    has_text = [bool(titled(re.split(r'"?[\t,;|]"?|"', text, maxsplit=50), TITLES["text"])) for text in first]
    if request.has_inputs and not any(has_text[:1]):
        return None
    barred = [text for text in first if "|" in text and not _is_audio(text.partition("|")[0])]
    if 2 * len(barred) > len(first) and not any(_is_audio(text.split(",")[0]) for text in first):
        if "text" not in columns:
            _refuse_speakers_as_text(file, barred)
        folder = wavs if (wavs := file.parent / "wavs").is_folder else file.parent
        rows = partial(_noting_quotes, file, partial(_ljspeech, file, columns))
        return Manifest("LJSpeech", [file], rows, folder, has_own_base=True, announces=["text"])
    is_resaved = file.name.lower() in COMMON_VOICE_TABLES and clips.is_folder and "clips/" not in "".join(first)
    return Manifest(
        COMMON_VOICE if is_resaved else "a table",
        [file],
        partial(_any_table, file, columns),
        clips if is_resaved else file.parent,
        has_ids=False,
        announces=["text"] * any(has_text),
    )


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
            flaw = f"has {len(cells)} cells for {len(titles)} columns" if cells[len(titles) :] else "has no audio"
            yield Row(f"line {line}", flaw=f"{flaw}. Correct it", line=line)
            continue
        path += "" if _is_audio(path) else ".mp3"  # the first releases list none
        sentence, speaker, label = (row.get(title) or None for title in chosen)
        yield Row(posixpath.splitext(path)[0], path, sentence, speaker, label, line=line)


def _ljspeech(file: Entry, columns: Mapping[str, Any]) -> Iterator[Row]:
    """Its quotation marks are text."""
    chosen = [pick_column(key, columns, _LJSPEECH_PLACES, ["text"] * (key == "text"), file) for key in TITLES]
    for line, text in lines_of(file):
        name, *_ = cells = [cell.strip() for cell in text.split("|")]
        if len(cells) == 1 and line == 1:
            continue  # a title
        flaw = f"has {len(cells)} cells, where an id and up to two texts belong. Correct it" if cells[3:] else None
        sentence, speaker, label = ((title and [*cells, "", ""][_LJSPEECH_PLACES[title]]) or None for title in chosen)
        yield Row(name, f"{name}.wav", sentence, speaker, label, flaw, line=line)


def _refuse_speakers_as_text(file: Entry, lines: list[str]) -> None:
    """Corpora of several speakers often borrow LJSpeech's form, as id|speaker|text."""
    rows = [(cells[1].strip(), cells[2].strip()) for line in lines if len(cells := line.split("|")) == 3]
    if not rows or any(" " in second for second, _ in rows):
        return
    # One raw text has one normalised form, which seldom has many more words.
    if len(set(rows)) > len(dict(rows)) or 2 * sum(third.count(" ") > 1 for _, third in rows) > len(rows):
        raise DataError(
            f"The second column of {file} looks like a speaker, where LJSpeech has the text. If it is, set "
            "columns={'speaker': '1', 'text': '2'}, and otherwise columns={'text': '1'}."
        )


def _noting_quotes(file: Entry, rows: Callable[[], Iterable[Row]]) -> Iterator[Row]:
    has_warned = False
    for row in rows():
        if not has_warned and _QUOTED_BY_A_CSV_WRITER.fullmatch(row.text or ""):
            has_warned = True
            warnings.warn(
                f"Line {row.line:,} of {file} has doubled quotation marks, as a spreadsheet writes them. In this "
                "format they are text, so they stay. If they should not, save the file without quoting.",
                stacklevel=1,
            )
        yield row


def _any_table(file: Entry, columns: Mapping[str, Any]) -> Iterator[Row]:
    cells = read_table(file, _is_audio, (*PATH_TITLES, *(title for usual in TITLES.values() for title in usual)))
    likely = [title for title, own in cells.items() if any(map(_is_audio, own[:200]))]
    paths = cells[pick_column("audio", columns, cells, titled(likely, PATH_TITLES) or likely, file)]
    if len(cells) > 1 and all(map(str.isdecimal, cells)) and not columns:
        raise DataError(f"{file} has no header. Add one, with titles such as file_name, text and speaker.")
    chosen, times = _chosen(cells, columns, file), row_times(cells, columns, file)
    for number, path in enumerate(paths):
        text, speaker, label = (cells[title][number] or None if title else None for title in chosen)
        name, flaw = posixpath.splitext(path)[0] or f"row {number + 1}", None if path else "has no audio. Add it"
        row = Row(name, path, text, speaker, label, flaw)
        yield times.applied(row, {title: cells[title][number] for title in times if title}.get) if times else row
