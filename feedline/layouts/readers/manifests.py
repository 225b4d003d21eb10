"""From the rows of any manifest or table to its records. A large one is parsed once, and then memory-mapped."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.errors import DataError
from feedline.layouts.cells import CellWriter, cells_from
from feedline.layouts.files import Files
from feedline.layouts.records import Records, SourcePart
from feedline.layouts.schema import Request
from feedline.layouts.stretches import ALL_CHANNELS, STRETCH, Rule
from feedline.storage.cache.indexes import Index, as_bytes, from_bytes
from feedline.storage.cache.packs import open_pack
from feedline.storage.entries import Entry
from feedline.util.texts import FlatTexts, text_arrays

MOST_ROWS = 100_000_000
LEAST_KEPT_BYTES = 2**20

_CHUNK = 512  # few rows live at once, or the garbage collector would keep walking the whole heap


class Row(NamedTuple):
    """One sample of a manifest."""

    name: str
    path: str | None = None
    cells: Sequence[Any] = ()
    """One for each of the request's keys, or none."""
    flaw: str | None = None
    """The rest of a sentence that starts with the row's name and line, and the fix."""
    start: float = 0
    duration: float = math.nan
    channel: int = ALL_CHANNELS
    rule: int = Rule.WHOLE
    line: int = 0
    rate: int = 0
    takes_mono: bool = False
    other_paths: Mapping[str, str | None] = {}
    """The paths of those of the schema's other files that the manifest has, by their keys."""


@dataclass
class Notes:
    """What reading the rows has shown. It is kept with them."""

    layout: str
    announced: list[str] = field(default_factory=list)
    """The keys for which the manifest has a column or a file."""
    label_title: str | None = None
    warnings: list[str] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)
    repeat: tuple[int, int] | None = None
    """Two rows that have one name."""


class Manifest(NamedTuple):
    """A manifest that is ready to be read."""

    notes: Notes
    files: list[Entry]
    """All files that the rows come from. Lines count in the first."""
    rows: Callable[[], Iterable[Row]]
    locate: Callable[[FlatTexts, Records], Files]
    """A function that gives the files of the manifest's paths."""
    has_ids: bool = True
    repeats: Literal["error", "warning", "usual"] = "error"
    state: Any = None
    """JSON values of whatever else the rows depend on."""


def open_manifest(manifest: Manifest, request: Request) -> Records:
    origin, arrays = str(manifest.files[0]), _arrays_of(manifest, request)
    if "name" not in arrays:
        raise DataError(f"{origin} lists no samples.")
    notes, names = Notes(**from_bytes(arrays["notes"])), FlatTexts.from_arrays(arrays, "name")
    records = Records(
        origin=origin,
        layout=notes.layout,
        names=names,
        files={},
        cells=cells_from(request, arrays, notes.announced),
        label_title=notes.label_title,
        stretches=np.ascontiguousarray(arrays["stretches"]).view(STRETCH)[:, 0],
        parts=[SourcePart(origin, len(names), is_manifest=True)],
        unread=notes.unread,
        rules=set(notes.rules),
        has_ids=manifest.has_ids,
    )
    if notes.repeat:
        report_repeat(records, notes.repeat, is_error=manifest.repeats == "error")
    for warning in notes.warnings:
        warnings.warn(warning, stacklevel=1)
    flaws = FlatTexts.from_arrays(arrays, "flaw")
    records.flaws = {row: f"{records.describe(row)} {flaws[row]}." for row in np.flatnonzero(flaws.sizes >= 0).tolist()}
    if len(records.flaws) == len(records):
        raise DataError(records.flaws[0])
    for key in (request.schema.key, *request.schema.other_files):
        if f"path_{key}" in arrays:
            records.files[key] = manifest.locate(FlatTexts.from_arrays(arrays, f"path_{key}"), records)
    return records


def report_repeat(records: Records, rows: Sequence[int], *, is_error: bool) -> None:
    first, second = map(records.describe, rows)
    if is_error:
        raise DataError(f"{second} repeats {first}. Keep one.")
    warnings.warn(f"{second} repeats {first}. Both are used.", stacklevel=1)


def _arrays_of(manifest: Manifest, request: Request) -> Index:
    if sum(file.size() for file in manifest.files) < LEAST_KEPT_BYTES:
        chunks = list(_chunks(manifest, request))
        keys = {key for chunk in chunks for key in chunk}
        return {key: np.concatenate([chunk[key] for chunk in chunks if key in chunk]) for key in keys}
    reading = [request.cache_key(), manifest.notes.layout]
    pack = open_pack(
        "manifest-3",
        manifest.files,
        [reading, manifest.state],
        lambda: _chunks(manifest, request),
        size=None,
        cache_dir=request.cache_dir,
        source=[str(manifest.files[0]), reading],
        doing="Reading the manifest",
    )
    return {key: column.rows for key, column in pack.columns.items()}


def _chunks(manifest: Manifest, request: Request) -> Iterator[Index]:
    rows, count, writer = iter(manifest.rows()), 0, CellWriter(request)
    no_cells = [None] * len(request.keys)
    names = [(np.empty(0, np.uint8), np.empty(0, np.int32))]
    while chunk := list(islice(rows, _CHUNK)):
        count += len(chunk)
        if count > MOST_ROWS:
            raise DataError(f"{manifest.files[0]} lists more than the limit of {MOST_ROWS:,} samples. Split it.")
        arrays = _arrays_of_rows(chunk, request)
        cells = list(zip(*(row.cells or no_cells for row in chunk), strict=True))
        arrays |= writer.arrays(cells, manifest.files[0])
        names.append((arrays["name"], arrays["name_sizes"]))
        yield arrays
    if manifest.repeats != "usual":
        joined, sizes = map(np.concatenate, zip(*names, strict=True))
        manifest.notes.repeat = FlatTexts(joined, sizes).first_repeat()
    yield {"notes": as_bytes(asdict(manifest.notes))}


def _arrays_of_rows(rows: list[Row], request: Request) -> Index:
    values = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
    stretches = np.empty(len(rows), STRETCH)
    for name in STRETCH.names or ():
        stretches[name] = values[name]
    arrays = {"stretches": stretches[:, None].view(np.uint8)}
    arrays |= text_arrays("name", values["name"]) | text_arrays("flaw", values["flaw"])
    arrays |= text_arrays(f"path_{request.schema.key}", values["path"])
    for key in rows[0].other_paths:
        arrays |= text_arrays(f"path_{key}", [paths[key] for paths in values["other_paths"]])
    return arrays
