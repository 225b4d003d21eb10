"""What a source says of its kind of data, and how one split is to be read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from feedline.errors import DataError, listed
from feedline.layouts.columns import titled
from feedline.layouts.split_names import SplitChoice
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing

if TYPE_CHECKING:
    from feedline.layouts.records import Records

Usual = Mapping[str, Sequence[str]]

LABEL_TITLES = ("label", "labels", "class", "target", "category", "cls")
SPLIT, SPLIT_TITLES = "split", ("split", "set", "subset", "partition")
"""The key under which a table's own splits are read. It is a batch key only if `columns` names it."""
TIME_KEYS = ("start", "end", "duration", "channel")


@dataclass(frozen=True)
class Schema:
    """A kind of data, as every container must know it in order to find its samples.

    A subclass adds layouts of its own by writing the `open_...` methods.

    Args:
        key: What `columns` and `Records` call a sample's own file, such as "image".
        suffixes: Those of such files, in lower case and with the dot.
        titles: The usual column titles of the label and of each text, such as "speaker", that batches get unasked.
        members: The usual members of a shard for those keys, as in "txt" or "json.speaker".
        other_files: Keys that are files too, such as "mask". They are read if `columns` names them.
        class_folders: Whether the first folder in a file's path is its class.
    """

    key: str
    suffixes: Collection[str]
    titles: Usual = field(default_factory=lambda: {"label": LABEL_TITLES})
    members: Usual = field(default_factory=lambda: {"label": ("cls",)})
    other_files: tuple[str, ...] = ()
    class_folders: bool = True

    batch_keys: ClassVar[tuple[str, ...]] = ()
    """The source's other keys, which `columns` must not take."""
    rarer_suffixes: ClassVar[Collection[str]] = ()
    """A file of one of these is passed over beside another of the same stem, which was probably made from it."""
    sidecars: ClassVar[Mapping[str, str]] = {}
    """The extension of the file beside a sample that gives a key unasked."""
    required: ClassVar[tuple[str, ...]] = ()
    """The texts without which a sample is flawed, where others have them."""
    manifest_suffixes: ClassVar[tuple[str, ...]] = ()
    """The suffixes of the files that `open_path` reads, and that may each hold one split."""
    reads_shards: ClassVar[bool] = True
    """Whether a tar file may be a shard. False where it is only ever a packed folder, which `open_path` then gets."""
    is_timed: ClassVar[bool] = False
    """Whether a table's row may be a stretch of its file."""
    paths_start_anywhere: ClassVar[bool] = False
    """Whether a table's paths may start in other folders than its own, and lead out of it."""
    takes_any_file_column: ClassVar[bool] = False
    """Whether a key of the user's own that names a column of files becomes one of `other_files`."""
    root: ClassVar[Any] = None
    """Where a table's relative paths start, if the user has said so."""

    @property
    def endings(self) -> tuple[str, ...]:
        return tuple(self.suffixes)

    @property
    def is_sound(self) -> bool:
        """Sound has channels, and one transcript. Other data may have a row for each of a sample's captions."""
        return self.is_timed

    def unreadable(self) -> Mapping[str, str]:
        """The reason, for each of `suffixes` that cannot be read here."""
        return {}

    def name_of(self, path: str) -> str:
        """The name of the sample in this file."""
        return path

    def samples_among(self, names: list[str], request: "Request") -> list[str]:
        """The files of this kind in one folder that are not another one's `other_files`."""
        return names

    def text_of(self, member: Any) -> Any:
        """The text that a shard's member stands for."""
        return member

    def header_of(self, suffix: str, read: Callable[[], bytes]) -> Sequence[int] | None:
        """Up to five numbers that would otherwise cost another pass over a shard. `read()` gives the file's bytes."""
        return None

    def open_source(self, source: Any, request: "Request") -> "Records | None":
        """A source that is no path, or None."""
        return None

    def open_path(self, entry: Entry, request: "Request") -> "Records | None":
        """A file or a folder in a layout of this data's own, or None."""
        return None

    def open_folder(self, listing: Listing, request: "Request") -> "Records | None":
        """The folder of the chosen split, or None to read it as a table's files or as class folders."""
        return None

    def add_files(self, part: "Records", request: "Request") -> None:
        """Give the records of one source the files that lie elsewhere, such as in a folder of masks."""

    def joined(self, parts: list["Records"]) -> list["Records"]:
        """The sources of one split, checked against one another before they are put end to end."""
        return parts


@dataclass(frozen=True, kw_only=True)
class Request:
    """How the source of one split is to be read."""

    schema: Schema
    split: SplitChoice
    columns: dict[str, Any] = field(default_factory=dict)
    preferred: Mapping[str, str] = field(default_factory=dict)
    """For keys that `columns` does not name, the stored name to take where there is one."""
    labelled: bool | None = None
    classes: Callable[[], Sequence[str] | None] = lambda: None
    """A function that gives the names that are known already, which tell how to read a label."""
    folders_are_classes: bool = True
    may_lack_columns: bool = False
    cache_dir: CacheDir = None
    workers: int = 0

    def inside(self) -> "Request":
        """The request for the part of a source that `split` has chosen."""
        return replace(self, split=self.split.inside())

    def with_other_files(self, keys: Sequence[str]) -> "Request":
        """The request with these keys read as files, and not as cells."""
        return replace(self, schema=replace(self.schema, other_files=(*self.schema.other_files, *keys)))

    @cached_property
    def named(self) -> dict[str, Any]:
        """`columns`, with a key for each column of a list of labels."""
        named = dict(self.columns)
        if self.labelled is False:
            named["label"] = None
        if isinstance(named.get("label"), list):
            return named | {"label": None} | {f"label {title}": title for title in named["label"]}
        return named

    @cached_property
    def keys(self) -> list[str]:
        """The keys to read a cell for: the schema's, the user's own, and a table's split."""
        schema = self.schema
        others = [schema.key, *schema.other_files]
        if schema.is_timed:
            others += [key for key in TIME_KEYS if key != "channel" or schema.is_sound]
        keys = [key for key in (*schema.titles, *self.named) if key not in others and self.named.get(key, key)]
        return list(dict.fromkeys([*keys, SPLIT]))

    def cache_key(self) -> list[Any]:
        """JSON values of all that decides which cells an index holds."""
        schema = self.schema
        usual = [{key: list(names) for key, names in each.items()} for each in (schema.titles, schema.members)]
        preferred = {key: name for key, name in self.preferred.items() if key not in self.named}
        return [schema.key, sorted(schema.suffixes), usual, self.keys, self.named, preferred, self.may_lack_columns]

    def is_text(self, key: str) -> bool:
        return key in self.schema.titles and key != "label"

    def names_for(self, key: str, usual: Usual) -> list[str]:
        """The stored names to try for a key. `columns` may name another key, as in {"label": "speaker"}."""
        if key not in self.named:
            preferred = [self.preferred[key], *usual.get(self.preferred[key], ())] if key in self.preferred else []
            return [*preferred, *usual.get(key, ())]
        name = self.named[key]
        return [name, *usual.get(name, ())] if name else []

    def column(self, key: str, stored: Collection[str], origin: object, usual: list[str] | None = None) -> str | None:
        """The stored title of a key: the one that `columns` names, or else the only usual one."""
        if key in self.named:
            return self._named_column(key, stored, origin)
        if self.preferred.get(key) in stored:
            return self.preferred[key]
        if key == SPLIT:
            return next(iter(titled(stored, SPLIT_TITLES)), None)
        found = titled(stored, self.schema.titles.get(key, ())) if usual is None else usual
        found = [title for title in found if title.lower() == key] or found
        if len(found) > 1:
            raise DataError(
                f"In {origin}, {listed(map(repr, found))} could each be the {key}. Set columns={{{key!r}: NAME}}."
            )
        return next(iter(found), None)

    def _named_column(self, key: str, stored: Collection[str], origin: object) -> str | None:
        name = self.named[key]
        if name is None or name in stored:
            return name
        found = titled(stored, [name.lower().replace(" ", "_")]) or titled(stored, self.schema.titles.get(name, ()))
        if not found and (key == self.schema.key or not self.may_lack_columns):
            key = key.partition(" ")[0] if key.startswith("label ") else key
            has = listed(map(repr, stored)) if stored else "no column besides its files"
            raise DataError(f"columns[{key!r}] names {name!r}, but {origin} has {has}.")
        return next(iter(found), None)
