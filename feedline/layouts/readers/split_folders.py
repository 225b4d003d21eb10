"""Finding the requested split among the folders and tables of a root."""

import posixpath
import warnings
from collections import defaultdict
from typing import NamedTuple

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.errors import DataError
from feedline.layouts.readers.folders import MOST_ILLUSTRATIONS, folders_are_classes
from feedline.layouts.readers.listed import is_table_name
from feedline.layouts.schema import Request
from feedline.layouts.split_names import are_splits, by_name, by_split_word, is_split_word
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing

_NOT_SPLITS = ("reported", "clip_durations", "validated_sentences", "unvalidated_sentences")
"""Common Voice's tables that list no clips of a split."""


class SplitFolders(NamedTuple):
    """The folders of one split, and the files that belong to none."""

    listings: list[Listing]
    unread: dict[str, str]
    """The samples that lie beside the splits."""
    name: str = ""
    """The split's, where the listings' roots do not tell it."""


def unwrapped(listing: Listing, request: Request) -> Listing:
    """Inside the lone folder that was packed, or that holds the splits."""
    schema, is_packed = request.schema, listing.root.in_container
    while len(listing.children()) == 1 and not are_splits(listing.children()):
        inner, own = listing.inside(listing.children()[0]), listing.names()
        if schema.class_folders:
            own = [name for name in own if name.lower().endswith(schema.endings) or is_table_name(name)]
        is_class = schema.class_folders and listing.children()[0] in (request.classes() or ())
        if own or is_class or not (is_packed or are_splits(inner.children())):
            break
        listing = inner
        is_packed = is_packed and not schema.class_folders  # a second lone folder is a class
    return listing


def folders_of_split(listing: Listing, request: Request) -> SplitFolders | None:
    """The requested split's folders. None where the folders name no splits, or all are to be read."""
    held = _top_splits(listing, request)
    if not held:
        return _inner_split(listing, request)
    chosen = request.split.choose(held, listing)
    if request.split.whole and _hold_classes(listing, request):
        chosen = [folder for folders in held.values() for folder in folders]
    if chosen is None:
        return None
    loose = listing.names("", request.schema.endings)
    if 0 < len(loose) <= MOST_ILLUSTRATIONS and loose[0].lower().endswith(IMAGE_SUFFIXES):
        warnings.warn(
            f"{len(loose)} file(s) beside the splits of {listing}, such as {loose[0]}, are in none.", stacklevel=1
        )
        loose = []
    unread = {name: f"{listing.file(name)} lies beside the split folders. Move it into one." for name in loose}
    return SplitFolders(list(map(listing.inside, chosen)), unread)


def table_of_split(listing: Listing, request: Request) -> Entry | None:
    """The split's table, where a root has tables such as train.csv and test.csv, or Common Voice's."""
    names = listing.names("", (".csv", ".tsv", ".jsonl", *request.schema.manifest_suffixes))
    held = {name.partition(".")[0]: name for name in reversed(names) if name.partition(".")[0] not in _NOT_SPLITS}
    if request.split.name not in held and not (len(held) > 1 and are_splits(held)):
        return None
    chosen = request.split.choose(held, listing)
    return listing.file(chosen) if chosen else None


def _hold_classes(listing: Listing, request: Request) -> bool:
    """Whether all samples lie in <split>/<class>, so that the splits' names must not become the classes."""
    filled = listing.counts(request.schema.suffixes)
    tops = {folder.partition("/")[0] for folder in filled}
    return folders_are_classes(request) and all("/" in folder for folder in filled) and tops == set(listing.children())


def _top_splits(listing: Listing, request: Request) -> dict[str, list[str]]:
    """The folders of each split, such as "train", or LibriSpeech's "train-clean-100" and "train-other-500"."""
    schema, children = request.schema, listing.children()
    # Without classes, a lone folder leaves nothing to choose, and stays in the names.
    may_choose = len(children) > 1 or schema.class_folders or listing.root.in_container
    name = request.split.name
    # ModelNet has a class "train", with a train/ and a test/ of its own.
    is_named = name in children and not are_splits(listing.inside(str(name)).children())
    if is_named or (are_splits(children) and may_choose):
        return {child: [child] for child in children}
    filled = sorted({folder.partition("/")[0] for folder in listing.counts(schema.suffixes) if folder})
    held = by_split_word(filled)
    if len(held) < 2:
        return {}
    if not schema.class_folders:
        return held
    if sum(map(len, held.values())) < len(filled):  # classes such as "bullet train" and "test tube"
        return {}
    # Two folders of one split may be images and their masks, so the user must choose.
    return held if len(held) == len(filled) else {name: [name] for name in filled}


def _inner_split(listing: Listing, request: Request) -> SplitFolders | None:
    """The split's folders, where each class or language has its own train/ and test/, as in ModelNet."""
    filled = listing.counts(request.schema.suffixes)
    split_of: dict[str, str] = {}
    siblings: dict[str, set[str]] = defaultdict(set)
    for folder in filled:
        parts = folder.split("/")
        depth = next((depth for depth, part in enumerate(parts) if depth and is_split_word(part)), None)
        if depth is not None:
            split_of[folder] = parts[depth]
            siblings[posixpath.join(*parts[:depth])].add(parts[depth])
    held = by_name(split_of.items())
    if len(split_of) < len(filled) and not request.split.whole:
        mixed = next((parent for parent, names in siblings.items() if len(names) > 1), None)
        if mixed is not None:
            raise DataError(
                f"{listing} holds the splits {sorted(siblings[mixed])}, which would be mixed, as not every sample lies "
                f"in a <class>/<split> or <split>/<class> folder: see {min(filled.keys() - split_of) or 'its top'!r}. "
                f"Move those, or read all with splits={{{request.split.role!r}: None}}."
            )
        return None
    chosen = request.split.choose(held, listing) if len(held) > 1 or (held and request.split.name) else None
    return None if chosen is None else SplitFolders([listing.without(filled.keys() - chosen)], {}, split_of[chosen[0]])
