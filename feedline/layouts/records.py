"""The table of a split's samples: their names, files, fields, labels and flaws."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import torch

from feedline.codecs.guard import Encoded
from feedline.errors import DataError
from feedline.layouts import sameness
from feedline.layouts.cells import Cells, Column
from feedline.layouts.classes import joined_labels
from feedline.layouts.files import ArrangedFiles, Files
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.names import top_folders
from feedline.layouts.stretches import whole_recordings
from feedline.storage.failures import reading
from feedline.storage.fetching.spans import Span
from feedline.util.texts import FlatTexts, JoinedTexts, Texts

Result = TypeVar("Result")


class SourcePart(NamedTuple):
    """The rows that come from one source."""

    origin: str
    size: int
    is_manifest: bool = False


@dataclass(kw_only=True, eq=False)
class Records:
    """A row for each stored sample of one split, whatever container holds it. Nothing in it is decoded.

    Attributes:
        names: Each sample's name.
        fields: The texts or numbers of each key that `columns` or the schema names, other than the label.
        labels: The labels, numbered alike in every split, or None.
        flaws: A message for each row that the listing already shows to be unusable.
    """

    origin: str
    layout: str
    names: Texts
    files: dict[str, Files]
    """The samples' files by their keys, with the schema's own first. A list of names has none."""
    fields: dict[str, Column] = field(default_factory=dict)
    labels: LabelColumn | None = None
    flaws: dict[int, str] = field(default_factory=dict)
    unlabelled: list[int] = field(default_factory=list)
    """The rows whose label is missing."""
    cells: dict[str, Any] = field(default_factory=dict)
    """What a layout has read for each key, until it becomes `fields` and `labels`. Then the user's own keys'."""
    label_title: str | None = None
    label_names: list[str] | None = None
    """What the table itself says that the numbers in its column of labels stand for."""
    stretches: np.ndarray | None = None
    """Which part of its file each row is. None where all are whole files."""
    parts: list[SourcePart] = field(default_factory=list)
    prefix: str = ""
    """The path from the source to the folder that names start from, with its last slash."""
    split_name: str = ""
    """Which of the origin's splits or databases this is, where the origin alone does not say."""
    unread: dict[str, str] = field(default_factory=dict)
    rules: set[str] = field(default_factory=set)
    is_plain: bool = False
    """Whether it is one folder or one list of names."""
    has_ids: bool = True
    """Whether the names are ids. False where they are paths, which another source may use for other files."""

    def __post_init__(self) -> None:
        self.parts = self.parts or [SourcePart(self.origin, len(self))]

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        return self.origin

    @property
    def main(self) -> Files:
        """The files that are the samples themselves."""
        return next(iter(self.files.values()))

    def read(self, key: str, row: int) -> Encoded:
        """The bytes of a sample's file."""
        self.check(row)
        return self.files[key].read(row)

    def decode(self, key: str, row: int, codec: Callable[[Encoded], Result]) -> Result:
        """What `codec` makes of a sample's file. A `DecodeError` becomes a `DataError` that names the file."""
        with reading(self.files[key].describe(row)):
            return codec(self.read(key, row))

    def read_in_parts(self, key: str, row: int, read: Callable[[BinaryIO], Result]) -> Result:
        """What `read` makes of a sample's file as a seekable stream. After a failure, it is called again."""
        self.check(row)
        return self.files[key].read_in_parts(row, read)

    def values(self, rows: np.ndarray) -> dict[str, Any]:
        """The `label` and the fields of these rows, as a batch holds them."""
        return {key: _batched(column, rows) for key, column in self._columns().items()}

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        """`index`, any `label`, the fields and `name`: all of a batch but what is decoded."""
        return {"index": torch.from_numpy(rows), **self.values(rows), "name": self.names.take(rows)}

    def check(self, row: int) -> None:
        if row in self.flaws:
            raise DataError(self.flaws[row])

    def spans(self, keys: Iterable[str], rows: np.ndarray) -> list[Span]:
        """What reading these files will ask storage for."""
        sound = [row for row in rows.tolist() if row not in self.flaws]
        return [span for key in keys for row in sound for span in self.files[key].spans(row)]

    def describe(self, row: int) -> str:
        """What messages call a sample."""
        part = self.parts[bisect_right(list(accumulate(each.size for each in self.parts)), row)]
        if self.files and not part.is_manifest:
            return self.main.describe(row)
        if self.stretches is not None and self.stretches["line"][row]:
            return f"{self.names[row]!r} on line {self.stretches['line'][row]:,} of {part.origin}"
        return f"{self.names[row]!r} of {part.origin}"

    def add_flaws(self, rows: Iterable[int], problem: str) -> None:
        """`problem` goes on from the sample's name, and gives the fix. A row's first flaw stands."""
        self.flaws = {row: f"{self.describe(row)} {problem}." for row in rows} | self.flaws

    def sample_fields(self) -> dict[str, Callable[[np.ndarray], Any]]:
        """All that has one number or text a row."""
        fields = {key: each.take for key, each in self._columns().items() if isinstance(each, Texts) or each.ndim == 1}
        return {"name": self.names.take, "folder": lambda rows: top_folders(self.names.take(rows))} | fields

    def shared_with(self, other: "Records") -> np.ndarray:
        """Whether each row is stored in `other` too."""
        if not self.files or not other.files:
            theirs = set(other.names)
            return np.fromiter((name in theirs for name in self.names), bool, len(self))
        return sameness.shared_rows(self.main, self.stretches, other.main, other.stretches)

    def marks(self) -> np.ndarray:
        if not self.files or not len(self):
            return np.empty(0, np.int64)
        return self.main.places(np.arange(len(self))).astype(np.int64)

    @cached_property
    def copies(self) -> np.ndarray | None:
        """A number for each row, equal for the same picture or the same stretch of sound. None if all differ."""
        return sameness.copy_groups(self.main, self.stretches) if self.files else None

    def select(self, rows: np.ndarray) -> "Records":
        """These ascending rows of one source, whose cells have not yet become fields."""
        flawed = np.intersect1d(rows, list(self.flaws)).astype(np.int64)
        return replace(
            self,
            names=self.names.flat().select(rows),
            files={key: ArrangedFiles([files], rows) for key, files in self.files.items()},
            cells={key: cells.select(rows) for key, cells in self.cells.items()},
            flaws={int(rows.searchsorted(row)): self.flaws[row] for row in flawed.tolist()},
            stretches=None if self.stretches is None else self.stretches[rows],
            parts=[self.parts[0]._replace(size=len(rows))],
        )

    def typed_like(self, trained: "Records") -> "Records":
        """The records with the user's own keys in training's types, which one split's values may not show."""
        fields = {key: cells.as_field(trained.fields.get(key)) for key, cells in self.cells.items()}
        return replace(self, fields=self.fields | fields) if fields else self

    def _columns(self) -> dict[str, Column]:
        return self.fields if self.labels is None else {"label": self.labels.values, **self.fields}


def end_to_end(parts: Sequence[Records]) -> Records:
    """Several sources as one split. A field that one of them lacks, as a set to predict may, is dropped."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        if (part.labels is None, "mask" in part.files) != (first.labels is None, "mask" in first.files):
            raise DataError(
                f"{part} and {first} differ in whether they have labels or masks. To do without, set "
                "columns={'label': None}."
            )
    fields: dict[str, Any] = {}
    cells = {}
    for key in dict.fromkeys(key for part in parts for key in part.fields):
        lacking = [part for part in parts if key not in part.fields]
        if lacking:
            warnings.warn(f"{lacking[0]} has no {key}, so the batches have none.", stacklevel=1)
        elif all(key in part.cells for part in parts):
            cells[key] = Cells.joined([part.cells[key] for part in parts])
            fields[key] = cells[key].as_field()
        else:
            fields[key] = JoinedTexts([as_texts(part.fields[key]) for part in parts])
    placed = list(zip(accumulate(map(len, parts), initial=0), parts, strict=False))
    stretches = [whole_recordings(len(part)) if part.stretches is None else part.stretches for part in parts]
    labels: list[Any] = [(part.labels, part) for part in parts if part.labels]
    keys = [key for key in first.files if all(key in part.files for part in parts)]
    return Records(
        origin=f"{first} and {len(parts) - 1:,} more",
        layout=" and ".join(dict.fromkeys(part.layout for part in parts)),
        names=JoinedTexts([part.names for part in parts]),
        files={key: ArrangedFiles([part.files[key] for part in parts]) for key in keys},
        fields=fields,
        cells=cells,
        labels=joined_labels(labels) if labels else None,
        flaws={start + row: flaw for start, part in placed for row, flaw in part.flaws.items()},
        unlabelled=[start + row for start, part in placed for row in part.unlabelled],
        stretches=np.concatenate(stretches) if any(part.stretches is not None for part in parts) else None,
        parts=[each for part in parts for each in part.parts],
        prefix=first.prefix,
        split_name=first.split_name,
        unread={name: reason for part in parts for name, reason in part.unread.items()},
        rules={rule for part in parts for rule in part.rules},
    )


def as_texts(column: Column) -> Texts:
    return column if isinstance(column, Texts) else FlatTexts.of(map(str, column.tolist()))


def _batched(column: Column, rows: np.ndarray) -> Any:
    if isinstance(column, Texts):
        return column.take(rows)
    return column[rows].tolist() if column.dtype == object else torch.from_numpy(column[rows])
