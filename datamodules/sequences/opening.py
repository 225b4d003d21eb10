"""From a split's records to the features that its corpus is made of."""

import os
from dataclasses import replace
from typing import Any

from feedline.datamodules.sequences.corpora.targets import target_keys
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.recipe import SpeechRecipe
from feedline.datasets.sources import ROLES, Sources, role_of
from feedline.errors import ConfigError, DataError
from feedline.layouts.records import Records
from feedline.storage.network.urls import Url, locate
from feedline.util.arguments import is_url


def features_of(records: Records, recipe: SpeechRecipe, sources: Sources, split: str) -> list[Feature | str]:
    """The inputs and then the outputs, as `Corpus` takes them."""
    if not recipe.inputs and not records.files:
        raise ConfigError(
            f"The '{split}' source is no folder of audio and no manifest, but a list of names. Give the corpus's "
            "folder, or set inputs=[Feature(folder, ext), ...]."
        )
    if not len(records):
        raise DataError(f"The '{split}' source lists no names.")
    folder = None
    if records.is_plain and records.files and not isinstance(sources[split], list | tuple):
        folder = locate(sources[split]) / records.prefix
    features: list[Feature | str] = [_placed(each, folder, sources) for each in recipe.inputs] or ["audio"]
    if role_of(split) != "predict":
        features += [_placed(each, folder, sources) for each in recipe.outputs] or target_keys(records.files)
    return features


def as_stored(records: Records) -> Records:
    """The records for the fingerprint, in which a plain folder's file counts even without its transcript or label."""
    if not records.is_plain:
        return records
    return replace(records, flaws={row: records.flaws[row] for row in records.unlabelled if row in records.flaws})


def _placed(feature: Feature, own_folder: Any, sources: Sources) -> Feature:
    """A feature in one split's own folder means each split's own, or all would read that split's audio."""
    if own_folder is not None:
        given = [sources[split] for role in ROLES for split in sources.splits(role)]
        if _resolved(feature.folder) in {_resolved(each) for each in given if not isinstance(each, list | tuple)}:
            return replace(feature, folder=own_folder)
    # A `Url` shows no key, and folders are named in messages and in the cache.
    located: Any = locate(feature.folder) if is_url(feature.folder) else feature.folder
    return replace(feature, folder=located)


def _resolved(source: Any) -> object:
    place = locate(source)
    return place if isinstance(place, Url) else os.path.realpath(place)
