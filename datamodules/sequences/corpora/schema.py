"""What every container must know of speech, and which of its own layouts a source is."""

import io
import os
import posixpath
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from typing import Any, ClassVar

from feedline.codecs import AUDIO, unreadable_audio
from feedline.codecs.audio_parts import AudioFile
from feedline.datamodules.sequences.corpora import json_manifests, speechbrain, text_manifests
from feedline.datamodules.sequences.corpora.folders import WITHOUT_TEXT, needs_text, open_folder
from feedline.datamodules.sequences.corpora.kaldi import RECORDINGS, kaldi_manifest
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.names import USUAL_AUDIO, canonical
from feedline.errors import ConfigError, DataError, DecodeError
from feedline.layouts.finding import BULK_SUFFIXES
from feedline.layouts.names import read_names, refuse_repeats
from feedline.layouts.readers.listed import table_in
from feedline.layouts.readers.manifests import open_manifest, report_repeat
from feedline.layouts.records import Records, end_to_end
from feedline.layouts.schema import Request, Schema, Usual
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, suffix_of
from feedline.util.texts import FlatTexts, JoinedTexts

UNSAVED = "the list of names"
"""The origin of names that are given in Python."""

_TITLES = {
    "text": ("text", "transcription", "transcript", "sentence"),
    "speaker": ("speaker", "speaker_id", "client_id", "spk", "speaker_name"),
    "label": ("label", "class", "target", "category"),
}
_MEMBERS = {
    "text": ["txt", *(f"json.{title}" for title in _TITLES["text"])],
    "speaker": [f"json.{title}" for title in _TITLES["speaker"]],
    "label": ["cls", "json.label"],
}
_MANIFESTS = (*json_manifests.SUFFIXES, *text_manifests.SUFFIXES, RECORDINGS)
_SOURCE_FILES = (*BULK_SUFFIXES, *_MANIFESTS, ".zip")


@dataclass(frozen=True)
class SpeechSchema(Schema):
    """Recordings, with their transcripts, speakers and labels."""

    key: str = "audio"
    suffixes: Collection[str] = field(default_factory=lambda: AUDIO)
    titles: Usual = field(default_factory=lambda: _TITLES)
    members: Usual = field(default_factory=lambda: _MEMBERS)
    class_folders: bool = False
    root: Any = None  # type: ignore[misc]
    features: Sequence[Feature] = ()
    has_inputs: bool = False
    """Whether features give the values, so that a source need only give names."""
    finds_targets: bool = False
    """Whether the usual columns of target audio are read unasked."""

    batch_keys: ClassVar[tuple[str, ...]] = (
        *("input", "input_length", "input_mask", "output_length", "output_mask"),
        *("tokens", "tokens_length", "length"),
    )
    rarer_suffixes: ClassVar[Collection[str]] = [suffix for suffix in AUDIO if suffix not in USUAL_AUDIO]
    required: ClassVar[tuple[str, ...]] = ("text",)
    manifest_suffixes: ClassVar[tuple[str, ...]] = _MANIFESTS
    is_timed: ClassVar[bool] = True
    paths_start_anywhere: ClassVar[bool] = True

    def unreadable(self) -> Mapping[str, str]:
        return unreadable_audio()

    def name_of(self, path: str) -> str:
        return path[: len(path) - len(suffix_of(path))]

    def samples_among(self, names: list[str], request: Request) -> list[str]:
        """The names without the targets that lie beside them, as "a.clean.wav" beside "a.wav"."""
        endings = tuple(f".{request.columns[key].lstrip('.')}".lower() for key in self.other_files)
        return [name for name in names if not name.lower().endswith(endings)] if endings else names

    def text_of(self, member: Any) -> Any:
        return member.strip() if isinstance(member, str) else member

    def header_of(self, suffix: str, read: Callable[[], bytes]) -> Sequence[int] | None:
        with suppress(DecodeError), AudioFile(io.BytesIO(read()), AUDIO[suffix]) as file:  # damage is named later
            return file.header()
        return None

    def open_source(self, source: Any, request: Request) -> Records | None:
        if not isinstance(source, list | tuple):
            return None
        # Without inputs, a list that holds one source is a list of sources, and one that is missing is named as that.
        are_sources = all(map(self._is_source, source)) if self.has_inputs else any(map(self._is_source, source))
        return None if source and are_sources else self._named(source, UNSAVED)

    def open_path(self, entry: Entry, request: Request) -> Records | None:
        name = entry.name.lower()
        if entry.is_folder or (entry.suffix in AUDIO and entry.is_file):
            return None
        records = None
        if speechbrain.is_json_manifest(entry) or speechbrain.needs_its_own_reader(entry, request):
            records = speechbrain.open_speechbrain(entry, request, has_inputs=self.has_inputs)
        elif name.endswith(json_manifests.SUFFIXES):
            manifest = json_manifests.json_manifest(entry, request, has_inputs=self.has_inputs)
            records = manifest and open_manifest(manifest, request)
        elif name.endswith(text_manifests.SUFFIXES):
            records = text_manifests.open_text_manifest(entry, request, has_inputs=self.has_inputs)
        elif name == RECORDINGS and (not self.has_inputs or len(read_names(entry)[0].split()) > 1):
            records = open_manifest(kaldi_manifest(entry.parent, request, search=not self.has_inputs), request)
        elif entry.suffix == ".txt" and not self.has_inputs and suffix_of(read_names(entry)[0]) in AUDIO:
            return None  # a table of paths
        return self._named(read_names(entry), str(entry)) if records is None else records

    def open_folder(self, listing: Listing, request: Request) -> Records | None:
        is_kaldi = RECORDINGS in listing.names()
        if not listing.count(AUDIO) or (self.other_files and (is_kaldi or table_in(listing))):
            return self.open_path(listing.file(RECORDINGS), request) if is_kaldi else None
        if is_kaldi and "text" not in request.columns:
            problem = f"{listing} is read as a folder of audio. For Kaldi's utterances, give its {RECORDINGS}."
            if "text" in listing.names() and needs_text(request):
                raise DataError(f"{problem} {WITHOUT_TEXT}")
            warnings.warn(problem, stacklevel=1)
        return open_folder(listing, request, self.features)

    def joined(self, parts: list[Records]) -> list[Records]:
        """No utterance may come twice unnoticed."""
        for part in parts:
            if not part.files:
                raise ConfigError(
                    f"{part} is a list of names, which cannot be joined to other sources. Join the lists."
                )
        for outer, inner in pairwise(sorted(f"{part}/" for part in parts if part.is_plain)):
            if inner.startswith(outer):
                raise ConfigError(f"{outer[:-1]} already holds the files of {inner[:-1]}. List one of the two.")
        repeat = JoinedTexts([part.names for part in parts]).first_repeat()
        if not repeat:
            return parts
        if all(part.is_plain for part in parts):
            return _named_by_folder(parts)
        whole = end_to_end(parts)
        is_one_file = len({posixpath.normpath(whole.main.describe(row)) for row in repeat}) == 1
        have_ids = all(part.has_ids for part in parts)
        if have_ids or is_one_file:
            report_repeat(whole, repeat, is_error=have_ids)
        return [whole]

    def _is_source(self, item: Any) -> bool:
        if not isinstance(item, str | os.PathLike) or not os.fspath(item).strip():
            return False
        if not self.has_inputs and os.fspath(item).lower().endswith((*_SOURCE_FILES, *AUDIO)):
            return True  # a pattern, or a file to report
        entry = open_source(item)
        return entry.is_folder or (entry.is_file and entry.name.lower().endswith(_SOURCE_FILES))

    def _named(self, given: Any, origin: str) -> Records:
        """Sorted, so that a list in another order is the same data."""
        if not all(isinstance(name, str) for name in given):
            raise ConfigError("A list given as a source must hold names as strings, or folders and files that exist.")
        names = sorted(canonical(name, self.features) for name in given)
        refuse_repeats(names, origin)
        return Records(origin=origin, layout="names", names=FlatTexts.of(names), files={}, is_plain=True)


def _named_by_folder(parts: list[Records]) -> list[Records]:
    folders = [str(part).split("/") for part in parts]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    prefixes = ["".join(f"{name}/" for name in folder[shared:]) for folder in folders]
    named = (FlatTexts.of(prefix + name for name in part.names) for prefix, part in zip(prefixes, parts, strict=True))
    return [replace(part, names=names) for part, names in zip(parts, named, strict=True)]
