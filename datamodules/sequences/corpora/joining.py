"""A list of sources as one split, in which no utterance comes twice unnoticed."""

import posixpath
import warnings
from dataclasses import replace
from itertools import pairwise, takewhile

from feedline.datamodules.sequences.utterances import Utterances, end_to_end, repeated_name, warn_of_repeat
from feedline.errors import ConfigError
from feedline.layouts.texts import ListedTexts


def joined(parts: list[Utterances]) -> Utterances:
    if len(parts) == 1:
        return parts[0]
    if nameless := next((part for part in parts if part.recordings is None), None):
        raise ConfigError(f"{nameless} is a list of names, which cannot be joined to other sources. Join the lists.")
    for outer, inner in pairwise(sorted(f"{part}/" for part in parts if part.is_plain)):
        if inner.startswith(outer):
            raise ConfigError(f"{outer[:-1]} already holds the files of {inner[:-1]}. List one of the two.")
    if len({part.texts is None for part in parts}) > 1:
        lacking = next(part for part in parts if part.texts is None)
        warnings.warn(f"{lacking} has no transcripts, so the batches have none.", stacklevel=1)

    whole = end_to_end(parts)
    if not (repeat := whole.names.first_repeat()):
        return whole
    if all(part.is_plain for part in parts):
        return end_to_end(_named_by_folder(parts))
    if all(part.has_ids for part in parts):
        raise repeated_name(whole, repeat)
    if whole.recordings and len({posixpath.normpath(whole.recordings.describe(number)) for number in repeat}) == 1:
        warn_of_repeat(repeated_name(whole, repeat))
    return whole


def _named_by_folder(parts: list[Utterances]) -> list[Utterances]:
    folders = [str(part).split("/") for part in parts]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    prefixes = ["".join(f"{name}/" for name in folder[shared:]) for folder in folders]
    named = (ListedTexts(prefix + name for name in part.names) for prefix, part in zip(prefixes, parts, strict=True))
    return [replace(part, names=names) for part, names in zip(parts, named, strict=True)]
