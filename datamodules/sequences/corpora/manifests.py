"""From the rows of any manifest to its utterances. A large one is parsed once, and then memory-mapped."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from feedline.datamodules.sequences.corpora.audio_paths import named_files
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.stretches import ALL_CHANNELS, STRETCH, Rule
from feedline.datamodules.sequences.utterances import Source, Utterances, repeated_name, warn_of_repeat
from feedline.errors import DataError
from feedline.layouts.label_columns import labels_from
from feedline.layouts.texts import FlatTexts, flattened
from feedline.storage.cache.packs import open_pack
from feedline.storage.entries import Entry

MOST_UTTERANCES, MOST_SECONDS = 100_000_000, 10**7
LEAST_KEPT_BYTES = 2**20

_TEXTS = ("name", "path", "text", "speaker", "label", "flaw")
_CHUNK = 512  # few rows live at once, or the garbage collector would keep walking the whole heap


class Row(NamedTuple):
    name: str
    path: str | None = None
    text: str | None = None
    speaker: str | None = None
    label: str | None = None
    flaw: str | None = None
    """The rest of a sentence that starts with the utterance's name and line, and the fix."""
    start: float = 0
    duration: float = math.nan
    channel: int = ALL_CHANNELS
    rule: int = Rule.WHOLE
    line: int = 0
    rate: int = 0


class Manifest(NamedTuple):
    layout: str
    files: list[Entry]
    """All that its rows come from. Lines count in the first."""
    rows: Callable[[], Iterable[Row]]
    folder: Entry
    """Where to start looking for its audio."""
    has_own_base: bool = False
    """Whether its format says that paths start at `folder`."""
    has_ids: bool = True
    """Or its names are paths, which another manifest may use for other files."""
    may_repeat: bool = False
    announces: Collection[str] = ()
    """The keys for which it has a column or a file."""


def open_manifest(manifest: Manifest, request: Request) -> Utterances:
    origin, columns = str(manifest.files[0]), _columns_of(manifest, request)
    if not columns:
        raise DataError(f"{origin} lists no utterances.")
    texts = {key: FlatTexts(columns[key], columns[f"{key}_sizes"]) for key in _TEXTS if _any_has(columns, key)}
    absent = {key: np.flatnonzero(columns[f"{key}_sizes"] < 0) for key in ("text", "speaker", "label") if key in texts}
    stretches = np.ascontiguousarray(columns["stretches"]).view(STRETCH)[:, 0]
    found = Utterances(
        sources=[Source(origin, len(stretches), origin)],
        layout=manifest.layout,
        names=texts["name"],
        stretches=stretches,
        has_ids=manifest.has_ids,
    )
    if "repeat" in columns:
        error = repeated_name(found, tuple(columns["repeat"].tolist()))
        if not manifest.may_repeat:
            raise error
        warn_of_repeat(error)
    for key in {"text", "speaker", "label"} - texts.keys():
        if request.columns.get(key) and request.wanted.role != "predict":
            raise DataError(f"columns[{key!r}] names {request.columns[key]!r}, which no line of {origin} has.")
        if key in manifest.announces and request.wants(key) and request.wanted.role != "predict":
            warnings.warn(f"Every {key} of {origin} is empty or no text, so the batches have none.", stacklevel=1)
    flawed = np.flatnonzero(columns["flaw_sizes"] >= 0)
    found.flaws = {n: f"{found.describe(n)} {texts['flaw'][n]}." for n in flawed.tolist()}
    if "text" in texts and request.wants("text"):
        found.texts, found.untranscribed = texts["text"], np.setdiff1d(absent["text"], flawed).tolist()
    if "speaker" in texts and request.wants("speaker"):
        if len(nameless := np.setdiff1d(absent["speaker"], flawed)):
            warnings.warn(f"{found.describe(nameless[0])} has no speaker, so the batches have none.", stacklevel=1)
        else:
            found.speakers = texts["speaker"]
    if "label" in texts and request.wants("label"):
        found.labels, unlabelled = labels_from("label", lambda _: list(texts["label"]), origin)
        found.flaws = {n: f"{found.describe(n)} has no label. Give it one." for n in unlabelled} | found.flaws
    if len(found.flaws) == len(found) or "path" not in texts:
        raise DataError(next(iter(found.flaws.values())))
    found.recordings = named_files(texts["path"], found, manifest.folder, manifest.has_own_base, request)
    return found


def as_text(value: Any) -> str | None:
    """Of a cell that should hold a name or a sentence."""
    return value if value is None or type(value) is str else str(value) if type(value) in (int, float, bool) else None


def seconds(value: Any) -> float:
    """-1 for anything that is no time."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return -1
    return number if 0 <= number <= MOST_SECONDS else -1


def _any_has(columns: Mapping[str, np.ndarray], key: str) -> bool:
    return bool((columns[f"{key}_sizes"] >= 0).any())


def _columns_of(manifest: Manifest, request: Request) -> dict[str, np.ndarray]:
    if sum(file.size() for file in manifest.files) < LEAST_KEPT_BYTES:
        chunks = list(_chunks(manifest))
        keys = {key for chunk in chunks for key in chunk}
        return {key: np.concatenate([chunk[key] for chunk in chunks if key in chunk]) for key in keys}
    options, source = [manifest.layout, request.columns], [str(manifest.files[0]), request.columns]
    pack = open_pack(
        "manifest-1",
        manifest.files,
        options,
        lambda: _chunks(manifest),
        size=None,
        cache_dir=request.cache_dir,
        source=source,
        doing="Reading the manifest",
    )
    return {key: column.rows for key, column in pack.columns.items()}


def _chunks(manifest: Manifest) -> Iterator[dict[str, np.ndarray]]:
    rows, count = iter(manifest.rows()), 0
    names: list[tuple[np.ndarray, np.ndarray]] = []
    while chunk := list(islice(rows, _CHUNK)):
        if (count := count + len(chunk)) > MOST_UTTERANCES:
            raise DataError(
                f"{manifest.files[0]} lists more than the limit of {MOST_UTTERANCES:,} utterances. Split it."
            )
        values, stretches = dict(zip(Row._fields, zip(*chunk, strict=True), strict=True)), np.empty(len(chunk), STRETCH)
        columns = {"stretches": stretches[:, None].view(np.uint8)}
        for key, own in values.items():
            if key in _TEXTS:
                columns[key], columns[f"{key}_sizes"] = flattened(own)
            else:
                stretches[key] = own
        names.append((columns["name"], columns["name_sizes"]))
        yield columns
    if names and (repeat := FlatTexts(*map(np.concatenate, zip(*names, strict=True))).first_repeat()):
        yield {"repeat": np.array(repeat)}
