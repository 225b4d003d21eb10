"""Samples that are files: in class folders or in one folder, with sidecars beside them."""

import posixpath
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.cells import as_text
from feedline.layouts.completing import warn_of_empty_texts
from feedline.layouts.files import Files
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.readers.webdataset import field_of, value_in
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import entry_at
from feedline.storage.failures import reading
from feedline.storage.fetching.spans import scanning_threads
from feedline.storage.listing import Listing, suffix_of
from feedline.storage.network.urls import PathOrUrl
from feedline.util.texts import FlatTexts, Texts
from feedline.util.threads import map_on_threads

MOST_ILLUSTRATIONS = 10
"""How many pictures beside splits, shards or tables, as in a dataset card, are not taken for the data."""
_PROBED_SIDECARS = 32


class SidecarTexts(Texts):
    """Texts that are read when a batch needs them, as reading millions of files would hold up `setup`."""

    def __init__(self, files: LooseFiles, name: str) -> None:
        self._files, self._name = files, name

    def __len__(self) -> int:
        return len(self._files)

    def take(self, rows: np.ndarray) -> list[str]:
        return [as_text(self.value(row)) or "" for row in rows.tolist()]

    def value(self, row: int) -> Any:
        if self._files.paths.sizes[row] < 0:
            return None
        with reading(self._files.describe(row)):
            value = value_in(self._name, self._files.read(row))
        return value.strip() if isinstance(value, str) else value


def sample_names(listing: Listing, folder: str, request: Request, unread: dict[str, str]) -> list[str]:
    """The samples directly in a folder. Those that cannot be read are added to `unread`."""
    schema = request.schema
    names = schema.samples_among(listing.names(folder, schema.endings), request)
    if not any(suffix in schema.rarer_suffixes for suffix in listing.folders[folder].counts):
        return names
    ranks = {suffix: rank for rank, suffix in enumerate(schema.rarer_suffixes, 1)}
    best: dict[str, int] = {}
    for name in sorted(names, key=lambda name: ranks.get(suffix_of(name), 0), reverse=True):
        best[posixpath.splitext(name)[0]] = ranks.get(suffix_of(name), 0)
    kept, reasons = [], schema.unreadable()
    for name in names:
        suffix, path = suffix_of(name), posixpath.join(folder, name)
        if suffix in ranks and (ranks[suffix] > best[posixpath.splitext(name)[0]] or name in best):
            continue  # the original of "a.wav", or of "a.m4a.wav"
        if suffix in reasons:
            unread[path] = f"{listing.file(path)} is not read, as {reasons[suffix]}."
        else:
            kept.append(name)
    return kept


def sample_paths(listing: Listing, request: Request, unread: dict[str, str]) -> Iterator[str]:
    """The samples' paths in the order of torchvision's `ImageFolder`, with the root's own files last."""
    filled = listing.counts(request.schema.suffixes)
    for folder in sorted(filled, key=lambda folder: (not folder, folder.partition("/")[0], folder)):
        start = f"{folder}/" if folder else ""
        yield from [start + name for name in sample_names(listing, folder, request, unread)]


def folder_records(
    listing: Listing, paths: FlatTexts, names: Texts, unread: dict[str, str], request: Request
) -> Records:
    """These files of a folder, with the sidecars that the schema or `columns` names."""
    if not len(paths):
        raise DataError(next(iter(unread.values())))
    bare = replace(listing, folders={})  # only to name files by
    files: dict[str, Files] = {request.schema.key: LooseFiles(paths, bare.file)}
    records = Records(origin=str(listing), layout="a folder", names=names, files=files, is_plain=True, has_ids=False)
    records.unread, records.prefix = unread, listing.prefix
    if listing.links or listing.count(request.schema.rarer_suffixes):
        records.rules.add("unread data")
    for key in (*request.keys, *request.schema.other_files):
        name = request.named.get(key, request.schema.sidecars.get(key))
        if name and listing.count([suffix_of(f".{field_of(name)}")]):
            _give_sidecars(records, key, name, LooseFiles(_sidecar_paths(listing, paths, name), bare.file), request)
    return records


def by_folders(listing: Listing, request: Request) -> Records:
    """A folder's samples, with the first folder in each path as its class."""
    unread: dict[str, str] = {}
    paths = FlatTexts.of(sample_paths(listing, request, unread))
    loose = sample_names(listing, "", request, {})
    in_folders = len(paths) - len(loose)
    has_label_files = request.named.get("label") and listing.count([suffix_of(f".{field_of(request.named['label'])}")])
    if not folders_are_classes(request) or has_label_files:
        return folder_records(listing, paths, _names(paths, request), unread, request)
    if not in_folders:
        records = folder_records(listing, paths, _names(paths, request), unread, request)
        records.labels = label_of_lone_class(listing, len(records), request)
        return records
    if len(loose) >= in_folders:
        raise DataError(
            f"{listing} has {len(loose):,} files of its own and {in_folders:,} in folders, which may or may not be "
            "classes. Move one kind away, or set columns={'label': None} to read all."
        )
    for name in loose:
        unread[name] = f"{listing.file(name)} is in no class folder. Move it into one, or away."
    paths = paths.select(np.arange(in_folders))
    records = folder_records(listing, paths, _names(paths, request), unread, request)
    records.layout, records.labels = "class folders", _class_labels(listing, paths)
    return records


def label_of_lone_class(listing: Listing, count: int, request: Request) -> LabelColumn | None:
    """The labels of the files of one folder, if that has the name of a known class."""
    name = listing.root.path.name
    if request.split.narrowed or Vocabulary(request.classes() or ()).number_of(name) is None:
        return None
    return LabelColumn(np.zeros(count, np.int64), Vocabulary([name]), by_name=True)


def folders_are_classes(request: Request) -> bool:
    is_wanted = request.labelled or (request.folders_are_classes and request.named.get("label", True))
    return bool(request.schema.class_folders and is_wanted and request.split.role != "predict")


def common_folder(paths: list[Any]) -> Any:
    above = {path.parent for path in paths}
    root = next((top for top in paths[0].parents if all(top in (each, *each.parents) for each in above)), None)
    if root is None:
        raise ConfigError(f"The files beside {paths[0]} lie on several servers. Give each server's as a folder.")
    return root


def listing_of(paths: list[PathOrUrl], request: Request) -> Listing:
    """Files that were named one by one, with their sidecars, below the folder that they share."""
    root = entry_at(common_folder(paths))
    below = [path.relative_to(root.path).as_posix() for path in paths]
    for path in below:
        if not (root / path).is_file:
            raise DataError(f"There is no file at {root / path}. Check the pattern.")
    sidecars = []
    for name in filter(None, {**request.schema.sidecars, **request.named}.values()):
        beside = [f"{posixpath.splitext(path)[0]}.{field_of(name)}" for path in below]
        # On a server, each question is a request.
        if not root.storage.is_remote or any((root / path).is_file for path in beside[:_PROBED_SIDECARS]):
            sidecars += [path for path in beside if (root / path).is_file]
    return Listing.of_paths(root, dict.fromkeys(below + sidecars))


def _names(paths: FlatTexts, request: Request) -> FlatTexts:
    keeps_paths = request.schema.name_of(paths[0]) == paths[0] if len(paths) else True
    return paths if keeps_paths else FlatTexts.of(map(request.schema.name_of, paths))


def _class_labels(listing: Listing, paths: FlatTexts) -> LabelColumn:
    """The paths are sorted by their first folder, so each class is found by bisection."""
    counts: Counter[str] = Counter()
    start = 0
    while start < len(paths):
        top = paths[start].partition("/")[0]
        end = bisect_right(range(len(paths)), top, lo=start, key=lambda row: paths[row].partition("/")[0])
        counts[top], start = end - start, end
    empty = [name for name in listing.children() if name not in counts and name not in listing.links]
    if empty:
        warnings.warn(f"In {listing}, {listed(map(repr, empty))} hold no samples, and are no classes.", stacklevel=1)
    return LabelColumn(np.repeat(np.arange(len(counts)), list(counts.values())), Vocabulary(counts), by_name=True)


def _sidecar_paths(listing: Listing, paths: FlatTexts, name: str) -> FlatTexts:
    """Each file's sidecar. That of "a.jpg" is "a.txt" or "a.jpg.txt"."""
    ending = f".{field_of(name)}"
    by_stem = {path[: -len(ending)]: path for path in listing.paths((ending,))}
    return FlatTexts.of(by_stem.get(path.rpartition(".")[0]) or by_stem.get(path) for path in paths)


def _give_sidecars(records: Records, key: str, name: str, files: LooseFiles, request: Request) -> None:
    absent = files.paths.absent().tolist()
    if len(absent) == len(files):
        return
    texts = SidecarTexts(files, name)
    if key in request.schema.other_files:
        records.files[key] = files
        records.add_flaws(absent, f"has no {key} beside it. Add one")
    elif key in request.schema.sidecars:
        records.files[key], records.fields[key] = files, texts
        if absent:
            warn_of_empty_texts(records, absent)
    else:
        records.cells[key] = list(map_on_threads(texts.value, range(len(files)), scanning_threads()))
