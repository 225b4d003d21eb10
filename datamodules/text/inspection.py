"""`feedline inspect` for text and token files."""

from contextlib import closing
from typing import Any

import numpy as np

from feedline.codecs import AUDIO, SHAPES
from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.datamodules.text.datamodule import TextDataModule
from feedline.datamodules.text.documents import Documents
from feedline.datamodules.text.reading import (
    JSON_SUFFIXES,
    PLAIN_SUFFIXES,
    SCHEMA,
    TOKEN_SUFFIX,
    content_of,
    titles_among,
)
from feedline.datamodules.text.rows import pieces_within
from feedline.datamodules.text.token_files import PROBED_BYTES, beside, has_wider_tokens, is_token_file, stated_layout
from feedline.errors import DataError, DecodeError, StorageError
from feedline.inspection import Report, Source, preview_of, spread
from feedline.layouts.corpus_files import data_files, is_table, table_rows
from feedline.layouts.lines import objects_in
from feedline.layouts.readers.folders import MOST_ILLUSTRATIONS
from feedline.layouts.schema import Request
from feedline.layouts.split_names import SplitChoice
from feedline.storage.compression import inner_suffix
from feedline.storage.entries import Entry
from feedline.tokenizers import BYTES
from feedline.util.indices import evenly_spaced

DESCRIPTION = "text (plain, JSON Lines or Parquet, or the token files of nanoGPT, llm.c or Megatron)"

_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *AUDIO, *SHAPES, ".npy", ".npz", ".mp4", ".mkv", ".avi", ".mov")
_MEDIA_WORDS = ("audio", "image", "video", "wav", "recording")
_LEAST_WORDS_A_LINE = 4
_LENGTH, _MOST_CHAT_LENGTH = 256, 2048
_SHOWN_ROWS = 4
_SCANNED_TOKENS = 2**20
_MOST_VOCABULARY = 2**19


def is_corpus_file(source: Source) -> bool:
    """Whether it is a file of prose or of documents, and no list of other files."""
    file = source.entry
    if not file.is_file:
        return False
    if inner_suffix(file) in JSON_SUFFIXES:
        return _has_documents(file)
    return file.suffix in PLAIN_SUFFIXES and _is_prose(source.start)


def recognises(source: Source) -> bool:
    file = _first_file(source)
    if file is None:
        return False
    if is_table(file) or inner_suffix(file) in JSON_SUFFIXES:
        return _has_documents(file)
    most_media = min(MOST_ILLUSTRATIONS, source.listing.count(PLAIN_SUFFIXES) / 2)
    has_media = source.listing.count(_MEDIA_SUFFIXES) > most_media
    return not has_media and (is_token_file(file) or inner_suffix(file) in PLAIN_SUFFIXES)


def inspect(source: Source) -> Report:
    """Tokenises all text whatever `--sample` says, since training needs the same pack."""
    file = _first_file(source)
    assert file is not None
    options, facts = _token_options(file) if is_token_file(file) else _text_options(source.tokenizer)
    arguments = source.splits(TextDataModule, **options, length=_LENGTH, batch_size=16)
    documents: Documents = TextDataModule(**arguments, num_workers=source.workers).found("train")
    if len(documents.unlearned):  # a conversation should fit in a row
        most = max(_MOST_CHAT_LENGTH, np.median(documents.lengths))  # longer ones are left out
        arguments |= {"length": int(np.clip(documents.lengths.max(), _LENGTH, most)), "batch_size": 4}
    data = source.opened(TextDataModule, **arguments)
    preview = preview_of(data, _SHOWN_ROWS)
    facts |= _describe(documents)
    vocabulary = data.encoder.size if data.encoder else _largest_token(documents, source.most_records) + 1
    is_known = data.encoder is not None or source.most_records is None
    if data.encoder is None:
        facts["largest token" if is_known else "largest sampled token"] = f"{vocabulary - 1:,}"
        vocabulary = -(-vocabulary // 2**14) * 2**14  # evaluation may have larger ones
    return Report(
        facts=facts,
        datamodule=TextDataModule,
        arguments=arguments,
        preview=preview,
        model="language_model.LanguageModel" if is_known and vocabulary <= _MOST_VOCABULARY else None,
        model_arguments={"vocabulary": vocabulary},
    )


def _first_file(source: Source) -> Entry | None:
    if source.entry.is_file:
        return source.entry
    paths = SCHEMA.samples_among(data_files(source.listing, SCHEMA.endings), _request())
    return source.listing.file(paths[0]) if paths else None


def _request() -> Request:
    return Request(schema=SCHEMA, split=SplitChoice("train"))


def _is_prose(start: str) -> bool:
    """Lists of files have paths, numbers or single words on their lines."""
    lines = [line.split() for line in start.splitlines() if line.strip()]
    words = [word for line in lines for word in line]
    spelled = sum(word.strip(".,:;!?\"'()").isalpha() for word in words)
    listing = sum(not _is_word(line[0]) for line in lines)
    return spelled > max(_LEAST_WORDS_A_LINE * len(lines), len(words) / 2) and 2 * listing < len(lines)


def _is_word(word: str) -> bool:
    return not any(letter.isdigit() or letter in "/_|" for letter in word) and not _is_media(word)


def _has_documents(file: Entry) -> bool:
    """Whether a table's first row is a document. A text beside a picture or a sound is a caption."""
    try:
        row = _first_row(file)
        titles = titles_among(list(row), _request(), file)
        content_of({key: row[title] for key, title in titles.items()})
    except StorageError:
        raise
    except (DataError, DecodeError):
        return False
    others = {title: cell for title, cell in row.items() if title not in titles.values() and title != "url"}
    names_files = any(word in title.lower() for title in others for word in _MEDIA_WORDS)
    return not names_files and not any(map(_is_media, others.values()))


def _first_row(file: Entry) -> dict[str, Any]:
    if is_table(file):
        return next(table_rows(file, list, lambda _: None), {})
    with closing(objects_in(file)) as objects:
        return next((row for _, row in objects), {})


def _is_media(cell: Any) -> bool:
    if isinstance(cell, dict):
        return any(map(_is_media, cell.values()))
    return isinstance(cell, bytes) or (isinstance(cell, str) and cell.lower().endswith(_MEDIA_SUFFIXES))


def _text_options(tokenizer: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Arguments, and the facts that explain them."""
    if tokenizer:
        return {"tokenizer": tokenizer}, {"tokenizer": "the model's"}
    return {"tokenizer": BYTES}, {"tokenizer": "one token a byte. For a pretrained model, give its name as --model"}


def _token_options(file: Entry) -> tuple[dict[str, Any], dict[str, str]]:
    facts = {"tokenizer": "not stored. Give it below, so that the ends of documents are found and previews are text"}
    layout = stated_layout(beside(file, TOKEN_SUFFIX))
    if layout is not None:
        return {}, facts | {"type": layout.dtype.name}
    dtype = "uint32" if has_wider_tokens(file.start(PROBED_BYTES), np.dtype("<u2")) else "uint16"
    return {"token_dtype": dtype}, facts | {"type": f"not stored, and taken to be {dtype}"}


def _describe(documents: Documents) -> dict[str, str]:
    facts = {"tokens": f"{documents.lengths.sum():,}"}
    facts["documents"] = f"{len(documents):,}, with tokens from {spread(documents.lengths)}"
    copies = documents.copies()
    if copies is not None:
        facts["copies of an earlier document"] = f"{len(copies) - len(np.unique(copies)):,}"
    if len(documents.unlearned):
        facts["targets"] = "only the assistant's turns, or the completions"
    return facts


def _largest_token(documents: Documents, most_rows: int | None) -> int:
    pieces = pieces_within(documents, _SCANNED_TOKENS)
    pieces = pieces.take(evenly_spaced(len(pieces.counts), most_rows or len(pieces.counts)))
    cuts = np.flatnonzero(np.diff(pieces.counts.cumsum() // _SCANNED_TOKENS)) + 1
    blocks = zip(np.split(pieces.starts, cuts), np.split(pieces.counts, cuts), strict=True)
    return max(int(documents.tokens.gather(starts, counts)[0].max()) for starts, counts in blocks)
