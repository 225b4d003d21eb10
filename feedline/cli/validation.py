"""The share that `feedline inspect` holds out of a source that has no validation split."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from feedline.cli.split_report import class_counts, class_names, digests, name_of
from feedline.datamodule import DataModule
from feedline.datasets.holding_out import hold_out
from feedline.datasets.selection import Selection
from feedline.datasets.split import Split
from feedline.errors import ConfigError
from feedline.inspection import Source

_SHARES, _SEEDS = (0.1, 0.2, 0.34, 0.5), range(16)
_LEAST_SAMPLES, _LEAST_SPEAKERS = 10, 3


class NoValidationError(Exception):
    """Why no share can be held out, and what to do about that."""


def held_out_share(data: DataModule, source: Source) -> dict[str, Any]:
    """The arguments for the smallest share that leaves every class on both sides, and no sample on both."""
    train = data.dataset("train")
    classes = class_counts(train)
    single = [number for number, count in classes.items() if count == 1]
    if single:
        raise NoValidationError(
            f"the classes {class_names(data, single)} have one sample each. Add samples to them, or merge or remove "
            "them"
        )
    if data.schema and not classes and len(train) < _LEAST_SAMPLES:
        raise NoValidationError(f"there are only {len(train)} sample(s). Add more")

    # Equal frames of two episodes are no copies, so only files are compared.
    copies = _copies(train, source) if data.schema else {}
    pairs = train.stored_positions(np.array(list(copies.items()), np.int64).reshape(-1, 2))
    reason = "its groups, such as episodes, or the samples of a class are too few for two sides. Add more"
    for arguments, parts in _ways_to_hold_out(train):
        if any(not len(part) or class_counts(part).keys() != classes.keys() for part in parts.values()):
            continue
        is_held = np.isin(pairs, parts["val"].all_stored_positions()) if copies else pairs
        if (is_held[:, 0] == is_held[:, 1]).all():
            return arguments
        copy, original = (name_of(train, index) for index in next(iter(copies.items())))
        reason = f"{len(copies):,} sample(s) repeat others, as {copy} does {original}, and would leak. Remove those"
    raise NoValidationError(reason)


def _ways_to_hold_out(train: Split) -> Iterator[tuple[dict[str, Any], dict[str, Split]]]:
    """Arguments, from the best on, each with the splits that it gives."""
    dataset, fields = train.dataset, train.dataset.sample_fields()
    unwanted = []
    if len(train) < len(dataset):
        unwanted = np.setdiff1d(np.arange(len(dataset)), train.all_stored_positions()).tolist()
    groupings: list[str | None] = [None]
    if "speaker" in fields and len(train.categories("speaker").values) >= _LEAST_SPEAKERS:
        groupings.insert(0, "speaker")
    strata: list[str | None] = [None]
    if "label" in fields and class_counts(train):
        strata.insert(0, "label")
    for group_by, stratify, share, seed in product(groupings, strata, _SHARES, _SEEDS):
        chosen = {"stratify": stratify, "group_by": group_by}
        selection = Selection.of({"val": share}, fold=None, subset=None, weights=None, balance=None, **chosen)
        try:
            parts = hold_out(dataset, unwanted, selection, seed)
        except ConfigError:
            continue
        arguments = {"val_fraction": share, **chosen, "split_seed": seed}
        yield {name: value for name, value in arguments.items() if value}, parts


def _copies(train: Split, source: Source) -> dict[int, int]:
    """For each sample that equals an earlier one, the first of its kind."""
    first: dict[bytes, int] = {}
    found = digests(train, source.most_records, source.workers)
    originals = {index: first.setdefault(digest, index) for index, digest in found.items()}
    return {index: original for index, original in originals.items() if index != original}
