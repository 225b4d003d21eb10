"""What a document is, in plain text and in the rows of a table."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

from feedline.codecs.text import decode_all_lines
from feedline.datamodules.text.messages import Chat, Completion, as_tools, chat_of, chat_of_instruction, parsed
from feedline.errors import DataError, DecodeError, StorageError, listed
from feedline.layouts.corpus_files import is_table, table_rows
from feedline.layouts.lines import objects_or_damage
from feedline.layouts.schema import SPLIT, Request, Schema
from feedline.storage.compression import COMPRESSED_SUFFIXES, Progress, inner_suffix, pieces_of
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

PLAIN_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TOKEN_SUFFIX = ".bin"

_SPREADSHEETS = (".csv", ".tsv")
_TITLES = {
    "text": ("text", "content", "document"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt",),
    "completion": ("completion",),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output", "response"),
    "history": ("history",),
    "tools": ("tools",),
    "functions": ("functions",),
    "system": ("system",),
}
_KINDS = {
    "text": ["text"],
    "messages": ["messages"],
    "completion": ["prompt", "completion"],
    "instruction": ["instruction", "output"],
}
"""The keys that each kind of document needs."""
_OPTIONAL_KEYS = {
    "messages": ["tools", "functions", "system"],
    "completion": ["tools"],
    "instruction": ["tools", "system", "input", "history"],
}
_VERDICT = "label"
"""The title under which preference sets for KTO say whether an answer is a good one."""
_VERDICT_KEY = "is a good answer"
_PART_CHARACTERS, _CONTEXT_CHARACTERS = 2**17, 64
_PROBED_LINES = 16
_SAFE_CUTS = (re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\S)"))
"""Places that tokenizers do not join across, from the surest on."""


@dataclass(frozen=True)
class TextSchema(Schema):
    """Documents and conversations."""

    batch_keys = ("input_ids", "labels", "position_ids", "length")

    def unreadable(self) -> Mapping[str, str]:
        return dict.fromkeys(_SPREADSHEETS, "is a kind of table that is not read. Save it as JSON Lines or Parquet.")

    def samples_among(self, names: list[str], request: Request) -> list[str]:
        """Token files were made from the text beside them."""
        return [name for name in names if name.lower().endswith(TOKEN_SUFFIX)] or names


_STREAMED = (*PLAIN_SUFFIXES, *JSON_SUFFIXES)
_COMPRESSED = tuple(inner + outer for inner in (*_STREAMED, *_SPREADSHEETS) for outer in COMPRESSED_SUFFIXES)
SCHEMA = TextSchema("text", (*_STREAMED, ".parquet", ".arrow", TOKEN_SUFFIX, *_SPREADSHEETS, *_COMPRESSED), _TITLES)

Content = str | Chat | Completion


class DocumentPart(NamedTuple):
    """A document, or a part of a long text."""

    file: int
    line: int
    """The document's line or row, from 1. 0 where the whole file is damaged."""
    content: Content | DataError
    cells: tuple[Any, ...] = ()
    """The cells of `own_keys`."""
    before: str | None = None
    """The end of the part before it. None for a document's first."""
    is_last: bool = True
    is_rejected: bool = False
    """Whether its row marks the answer as a bad one."""


def own_keys(columns: Mapping[str, Any]) -> list[str]:
    """The keys that the user has added."""
    return [key for key, name in columns.items() if name and key not in _TITLES]


def describe(file: Entry, line: int) -> str:
    return f"{'row' if is_table(file) else 'line'} {line:,} of {file}"


class Reader:
    """Reads the documents of files in order.

    Args:
        unit: What a document of a plain text file is.
        separator: A line of plain text that holds only this parts two documents.
    """

    def __init__(self, request: Request, unit: str, separator: str, progress: Progress) -> None:
        self._request = request
        self._unit = unit
        self._separator = separator
        self._progress = progress
        self._cell_keys = [*own_keys(request.columns), SPLIT]
        self._titles: dict[tuple[str, ...], dict[str, str]] = {}

    def parts(self, files: Sequence[Entry]) -> Iterator[DocumentPart]:
        for number, file in enumerate(files):
            is_plain = not is_table(file) and inner_suffix(file) not in JSON_SUFFIXES
            try:
                with reading(file):
                    yield from self._plain(number, file) if is_plain else self._rows(number, file)
            except StorageError:
                raise
            except DataError as error:
                yield DocumentPart(number, 0, error)

    def _plain(self, number: int, file: Entry) -> Iterator[DocumentPart]:
        self._titles_among(("text",), file)  # which refuses the columns that plain text cannot have
        border = 0

        def document_of(numbered: tuple[int, str]) -> int | None:
            """The number of a line's document, or None between documents."""
            nonlocal border
            text = numbered[1].strip()
            if text == self._separator or (not text and self._unit != "file"):
                border = numbered[0]
                return None
            return numbered[0] if self._unit == "line" else border

        lines = decode_all_lines(pieces_of(file, self._progress))
        first_lines = list(islice(lines, _PROBED_LINES))
        if _is_row(next((line for _, line in first_lines if line.strip()), "")):
            raise DataError(f"{file} holds JSON Lines, which its name does not say. Give it the suffix .jsonl.")
        for place, own in groupby(chain(first_lines, lines), document_of):
            if place is not None:
                first = DocumentPart(number, place if self._unit == "line" else place + 1, "")
                yield from cut_text(first, map(itemgetter(1), own), keeps_break=self._unit == "file")

    def _rows(self, number: int, file: Entry) -> Iterator[DocumentPart]:
        rows: Iterable[tuple[int, Any]]
        if is_table(file):
            rows = enumerate(table_rows(file, lambda stored: self._wanted(stored, file), self._progress), 1)
        else:
            rows = objects_or_damage(file, self._progress)
        for line, row in rows:
            part = (
                DocumentPart(number, line, row)
                if isinstance(row, DataError)
                else self._part_of(number, file, line, row)
            )
            if isinstance(part.content, str):
                yield from cut_text(part, [part.content], keeps_break=True)
            else:
                yield part

    def _part_of(self, number: int, file: Entry, line: int, row: dict[str, Any]) -> DocumentPart:
        cells: tuple[Any, ...] = ()
        try:
            titles = self._titles.get(tuple(row)) or self._titles_among(tuple(row), describe(file, line))
            values = {key: row[title] for key, title in titles.items()}
            cells = tuple(map(values.get, self._cell_keys))
            return DocumentPart(number, line, content_of(values), cells, is_rejected=values.get(_VERDICT_KEY) is False)
        except DecodeError as error:
            return DocumentPart(
                number, line, DataError(f"Cannot use {describe(file, line)}: {error}. Correct it."), cells
            )
        except DataError as error:
            return DocumentPart(number, line, error)

    def _wanted(self, stored: Sequence[str], file: Entry) -> list[str]:
        return list(dict.fromkeys(self._titles_among(tuple(stored), file).values()))

    def _titles_among(self, stored: tuple[str, ...], origin: object) -> dict[str, str]:
        if len(self._titles) > 1000:  # rows may each have keys of their own
            self._titles.clear()
        titles = titles_among(stored, self._request, origin)
        if _VERDICT in stored and "text" not in titles and _VERDICT not in titles.values():
            titles[_VERDICT_KEY] = _VERDICT
        self._titles[stored] = titles
        return titles


def titles_among(stored: Sequence[str], request: Request, origin: object) -> dict[str, str]:
    """The stored title of each key that is read: those of one kind of document, and the user's own."""
    named = {kind: keys for kind, keys in _KINDS.items() if any(map(request.columns.get, keys))}
    found = {}
    for kind, keys in (named or _KINDS).items():
        titles = {key: request.column(key, stored, origin) for key in keys}
        if all(titles.values()):
            found[kind] = titles
    if len(found) > 1 and not named:  # a text or messages beside an instruction were made from it
        found.pop("instruction", None)
    for kind, key in (("completion", "prompt"), ("instruction", "instruction")):
        if not found and request.may_lack_columns and request.column(key, stored, origin):
            found[kind] = {key: request.column(key, stored, origin)}
    if not found and named and request.may_lack_columns:  # new samples need not have training's titles
        usual = replace(request, columns={key: request.columns[key] for key in own_keys(request.columns)})
        return titles_among(stored, usual, origin)
    trained = [kind for kind in found if kind in request.preferred]
    if len(found) > 1 and not trained:
        candidates = listed(repr(titles[kind]) for kind, titles in found.items())
        choices = " or ".join(f"columns={titles}" for titles in found.values())
        raise DataError(f"In {origin}, {candidates} could each be the document. Set {choices}.")
    if not found:
        raise DataError(
            f"There is no text in {origin}, which has {listed(map(repr, stored))}. Set columns={{'text': NAME}}, or "
            "name its 'messages', its 'prompt' and 'completion', or its 'instruction', 'input' and 'output'."
        )
    kind = next(iter(trained or found))
    if kind == "messages" and not named and not request.may_lack_columns:
        _refuse_preference_pairs(str(found[kind][kind]), stored, origin)
    others = [*own_keys(request.columns), SPLIT, *_OPTIONAL_KEYS.get(kind, [])]
    titles = found[kind] | {key: request.column(key, stored, origin) for key in others}
    return {key: title for key, title in titles.items() if title}


def _refuse_preference_pairs(title: str, stored: Sequence[str], origin: object) -> None:
    """In ShareGPT's form of them, the conversation ends before the answers that are compared."""
    if title.lower() != "messages" and {"chosen", "rejected"} <= set(stored):
        raise DataError(
            f"{origin} holds preference pairs, whose 'chosen' answers are not read. Append each to its {title!r}, or "
            f"set columns={{'messages': {title!r}}} to learn only the turns before them."
        )


def content_of(values: Mapping[str, Any]) -> Content:
    """The text or conversation in a row's cells, which are given by their keys."""
    tools, functions = parsed(values.get("tools")), parsed(values.get("functions"))
    if not tools and isinstance(functions, list):
        tools = as_tools(functions)
    if "text" in values:
        if not isinstance(values["text"], str):
            raise DecodeError(f"its text is {str(values['text'])[:80]}, where a string is expected")
        return values["text"]
    if "messages" in values:
        return chat_of(parsed(values["messages"]), tools, system=values.get("system"))
    if "instruction" in values:
        return chat_of_instruction(values, tools)
    prompt, completion = values["prompt"], values.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str | None) and (prompt or completion):
        if tools:
            raise DecodeError(
                "its prompt is a string, which goes through no chat template, so its tools need the prompt and the "
                "completion as lists of messages, or columns={'tools': None} where the prompt describes them already"
            )
        return Completion(prompt, completion)
    if isinstance(prompt, list) and isinstance(completion, list | None):
        return chat_of(prompt + (completion or []), tools, prompt_turns=len(prompt))
    raise DecodeError("its prompt and its completion are neither two strings nor two lists of messages")


def _is_row(line: str) -> bool:
    """Whether it is a JSON object that has a document."""
    row = parsed(line)
    return isinstance(row, dict) and any(title.lower() in titles for title in row for titles in _TITLES.values())


def cut_text(first: DocumentPart, pieces: Iterable[str], *, keeps_break: bool) -> Iterator[DocumentPart]:
    """A text in parts that are tokenised apart, so that a long one takes all cores and little memory."""
    before = None
    waiting: list[str] = []
    size = 0
    for piece in pieces:
        waiting.append(piece)
        size += len(piece)
        if size <= 2 * _PART_CHARACTERS:
            continue
        text = "".join(waiting)
        start = 0
        while len(text) - start > 2 * _PART_CHARACTERS:
            end = _cut_near(text, start + _PART_CHARACTERS, start + 2 * _PART_CHARACTERS - 2)
            yield first._replace(content=text[start:end], before=before, is_last=False)
            before = text[end - _CONTEXT_CHARACTERS : end]
            start = end
        waiting = [text[start:]]
        size = len(waiting[0])
    text = "".join(waiting)
    if before is not None or (text and not text.isspace()):
        yield first._replace(content=text if keeps_break else text.removesuffix("\n"), before=before)


def _cut_near(text: str, start: int, end: int) -> int:
    found = (pattern.search(text, start, end) for pattern in _SAFE_CUTS)
    return next((each.start() for each in found if each), start)
