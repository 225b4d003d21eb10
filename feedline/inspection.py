"""What `feedline inspect` gives a source, and what the source tells it."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from feedline.codecs import AUDIO, SHAPES
from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.codecs.text import decode_text
from feedline.datamodule import DataModule
from feedline.errors import DataError, StorageError
from feedline.layouts import text_tables
from feedline.layouts.finding import BULK_SUFFIXES, holds_samples
from feedline.layouts.readers.folders import MOST_ILLUSTRATIONS
from feedline.layouts.schema import Request, Schema
from feedline.layouts.split_names import MissingSplitError, SplitChoice
from feedline.media import Media
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage
from feedline.storage.listing import Listing, list_files
from feedline.util.indices import evenly_spaced

Module = TypeVar("Module", bound=DataModule)

_SAMPLE_SUFFIXES = {*IMAGE_SUFFIXES, *AUDIO, *SHAPES, ".npz"}
_START_BYTES = 16_384
_MOST_PICTURES_A_SAMPLE = 20  # covers, textures and renderings
_CAPTION = re.compile(r'"(?:text|caption)"\s*:\s*"(?:[^"\\]|\\.)*"?')


def without_captions(start: str) -> str:
    """The start of a JSON file without its prose, which may mention files of any kind."""
    return _CAPTION.sub("", start)


@dataclass(kw_only=True)
class Report:
    """What `feedline inspect` has found, and the config that it suggests."""

    facts: dict[str, str]
    """Counts, shapes and ranges, each ready to print."""
    datamodule: type[DataModule]
    arguments: dict[str, Any]
    """The arguments that make `datamodule` train. The command adds a held-out share and `on_error`."""
    spelled: dict[str, Any] = field(default_factory=dict)
    """How a config spells those of the arguments that are objects."""
    preview: dict[str, Media]
    damaged: list[str] = field(default_factory=list)
    """What `setup` would not come upon by itself."""
    model: str | None = None
    """The example model that suits the data, as a path below `feedline.examples`."""
    model_arguments: dict[str, Any] = field(default_factory=dict)
    class_count_argument: str | None = None
    """Where the model needs classes, the argument that takes their number."""
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The classes of `feedline.callbacks` that the model needs, with their arguments."""
    for_comparing: dict[str, Any] = field(default_factory=dict)
    """Changes to the arguments that make the splits quicker to search for copies."""


@dataclass(kw_only=True)
class Source:
    """The path that is being inspected, and the command's options."""

    path: str
    entry: Entry
    """The source's file or folder, or the first one of a pattern."""
    val: str | None
    most_records: int | None
    workers: int
    tokenizer: str | None = None
    """The tokenizer of the language model which is to be fine-tuned."""
    warnings: list[str] = field(default_factory=list)
    """Why a split is not used."""

    @cached_property
    def start(self) -> str:
        """The text that a file starts with."""
        return decode_text(self.entry.start(_START_BYTES), errors="replace") if self.entry.is_file else ""

    @cached_property
    def listing(self) -> Listing:
        """The files that tell the kind of data: a folder's, those that a table names or lies among, or one file."""
        folder = self.entry
        if self.entry.is_file:
            folder = open_source(self.entry.path.parent)
            if self.entry.suffix not in (*text_tables.SUFFIXES, ".lst"):
                return Listing.of_paths(folder, [self.entry.name])
            named = Listing.of_paths(folder, re.findall(r"\.\w+", without_captions(self.start)))
            if named.count(_SAMPLE_SUFFIXES):
                return named
        listing = list_files(folder, None)
        archives = listing.names("", (".zip",))
        if archives and listing.count(_SAMPLE_SUFFIXES) <= MOST_ILLUSTRATIONS:
            return listing.with_archives({archives[0]: list_files(open_source(listing.file(archives[0]).path), None)})
        return listing

    def holds(self, schema: Schema) -> bool:
        """Whether its samples are of this kind. A few such files among photographs do not make them so."""
        usual = self.listing.count(set(schema.suffixes) - set(schema.rarer_suffixes))
        pictures = self.listing.count(IMAGE_SUFFIXES)
        if usual * _MOST_PICTURES_A_SAMPLE > pictures or self.listing.count(schema.suffixes) > pictures:
            return True
        bulk = next(self.listing.paths(BULK_SUFFIXES), None)
        if bulk is None or self.listing.root.in_container:
            return False
        request = Request(schema=schema, split=SplitChoice("train"))
        return result_or_damage(holds_samples, self.listing.file(bulk).path, request) is True

    def training(self, module: type[DataModule], **options: Any) -> dict[str, Any]:
        """`options`, and the arguments that train on this source."""
        arguments = {"train": self.path, **options}
        try:
            module(**arguments).found("train")
        except MissingSplitError as error:
            arguments["splits"] = {"train": next(name for name in error.held if "train" in name.lower())}
        return arguments

    def splits(self, module: type[DataModule], **options: Any) -> dict[str, Any]:
        """The arguments of `training`, and those that evaluate on `--val` or on the source's own splits."""
        arguments = self.training(module, **options)
        for role, path in (("val", self.val), ("val", self.path), ("test", self.path)):
            if path is None or role in arguments:
                continue
            is_given = role == "val" and path == self.val
            try:
                arguments |= self._evaluation(module, arguments, role, path, is_given=is_given)
            except DataError as error:
                if is_given or isinstance(error, StorageError):
                    raise
                if not isinstance(error, MissingSplitError):
                    self.warnings.append(f"The '{role}' split is not used. {error}")
        return arguments

    def opened(self, module: type[Module], **arguments: Any) -> Module:
        """A DataModule that serves the sound samples."""
        return module(**arguments, on_error="skip", num_workers=self.workers)

    def _evaluation(
        self, module: type[DataModule], arguments: dict[str, Any], role: str, path: str, *, is_given: bool
    ) -> dict[str, Any]:
        """The arguments that evaluate on a path, or none if no true score would come of it."""
        appending: dict[str, Any] = {"unknown_classes": "append"} if module.schema else {}
        both: dict[str, Any] = arguments | {role: path} | appending
        data = module(**both)
        if data.found("train") is None:  # such a source holds no splits
            is_trained_on = path == self.path
        else:
            is_trained_on = data.found("train").shared_with(data.found(role)).all()
        if is_trained_on:
            if is_given:
                self.warnings.append(f"{path} is not used for validation, as it holds every training sample.")
            return {}
        if not module.schema:
            return {role: path}
        trained, own = data.stored_labels("train"), data.stored_labels(role)
        known = trained.vocabulary if trained else None
        names = own.vocabulary.names if own and own.vocabulary and own.by_name else []
        unknown = [name for name in names if known and known.number_of(name) is None]
        # A lone folder such as test/unknown is no class.
        if (data.found("train").labels and not data.records(role).labels) or len(names) == len(unknown) == 1:
            self.warnings.append(f"The '{role}' split of {path} is not used, as its labels are hidden.")
            return {}
        return {role: path} | (appending if unknown else {})


def preview_of(data: DataModule, count: int) -> dict[str, Media]:
    """A preview of evenly spaced training samples."""
    return data.preview(data.batch("train", evenly_spaced(len(data.dataset("train")), count)))


def spread(counts: np.ndarray) -> str:
    return f"{counts.min():,} to {counts.max():,}, with a median of {np.median(counts):,.0f}"


def tally(counts: Counter[Any], most: int = 10) -> str:
    """The commonest values, each with its count."""
    shown = ", ".join(f"{name} ({count:,})" for name, count in counts.most_common(most))
    return f"{shown} and {len(counts) - most:,} more" if len(counts) > most else shown
