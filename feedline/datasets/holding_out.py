"""Dividing the training source: held-out shares, folds and subsets."""

import warnings
from functools import partial

import numpy as np

from feedline.dataset import BatchDataset
from feedline.datasets.assembled import Assembled
from feedline.datasets.fields import Categories
from feedline.datasets.selection import Selection
from feedline.datasets.shares import deal_groups, deal_samples, joined_groups
from feedline.datasets.split import Split
from feedline.draws import pick_subset, seed_for_rank
from feedline.errors import ConfigError, listed


def hold_out(dataset: BatchDataset, unwanted: list[int], selection: Selection, seed: int) -> dict[str, Split]:
    """A random partition into "train" and the held-out splits, each in stored order and without the unwanted."""
    if isinstance(dataset, Assembled):
        return _by_records(dataset, selection, seed)
    if selection.stratify or selection.group_by:  # a damaged record may have no value in those fields
        return _by_fields(Split(dataset).without(unwanted), selection, seed)
    parts = _at_random(dataset, selection, seed)  # before skipping, so that damage moves no sample across
    return {name: part.without(unwanted) for name, part in parts.items()}


def take_subset(train: Split, selection: Selection, seed: int) -> Split:
    subset, size = selection.subset, len(train)
    if subset is None:
        return train
    if isinstance(subset, np.ndarray):
        return train.select(_checked_indices(train, subset))
    count = subset if isinstance(subset, int) else round(subset * size)
    if not 1 <= count <= size:
        raise ConfigError(
            f"subset={subset} asks for {count:,} of the {size:,} training samples. Ask for 1 to {size:,}."
        )
    seed = seed_for_rank(seed, -1)  # unrelated to the order in which samples were held out
    if selection.stratify is None:
        return train.select(pick_subset(size, count, seed))
    classes = train.categories(selection.stratify)
    chosen = np.flatnonzero(deal_samples(classes.codes, [count / size, 1 - count / size], seed) == 0)
    lost = [repr(classes.values[n]) for n in np.setdiff1d(np.arange(len(classes.values)), classes.codes[chosen])]
    if lost:
        warnings.warn(f"subset={subset} is too small to hold any sample of {listed(lost)}.", stacklevel=1)
    return train.select(chosen)


def _checked_indices(train: Split, given: np.ndarray) -> np.ndarray:
    try:
        indices = train.checked(given)
    except IndexError as error:
        raise ConfigError(f"subset counts within the training split, without what is held out. {error}") from None
    repeats = np.bincount(indices)
    if repeats.max() > 1:
        raise ConfigError(f"subset holds the index {repeats.argmax()} {repeats.max()} times. For repeats, use weights.")
    return indices


def _by_records(dataset: Assembled, selection: Selection, seed: int) -> dict[str, Split]:
    try:
        parts = hold_out(dataset.whole_records(), [], selection, seed)
    except ConfigError as error:
        raise ConfigError(f"{error} {dataset.what_is_held_out}") from error
    return {name: Split(dataset.of_records(part.all_stored_positions())) for name, part in parts.items()}


def _at_random(dataset: BatchDataset, selection: Selection, seed: int) -> dict[str, Split]:
    partition = partial(_partition, selection=selection, seed=seed)
    parts = dataset.divided(partition)
    if parts:
        return {split: Split(part) for split, part in parts.items()}
    groups = dataset.groups()
    if groups is None:
        return {split: Split(dataset, members) for split, members in partition(len(dataset), "samples").items()}
    names, groups = np.unique(groups, return_inverse=True)
    return {
        split: Split(dataset, np.flatnonzero(np.isin(groups, chosen)))
        for split, chosen in partition(len(names), "groups of samples").items()
    }


def _partition(size: int, things: str, *, selection: Selection, seed: int) -> dict[str, np.ndarray]:
    """Each split takes a stretch of one random order. The folds share what the test set leaves of it."""
    spans, taken = {}, 0
    for split, fraction in selection.fractions.items():
        spans[split] = range(taken, taken + round(size * fraction))
        taken = spans[split].stop
    if selection.fold:
        number, count = selection.fold
        _check_enough(size - taken, things, count, selection)
        spans["val"] = range(*(taken + (size - taken) * each // count for each in (number, number + 1)))
    counts = {split: len(span) for split, span in spans.items()}
    _check_none_is_empty(counts | {"train": size - sum(counts.values())}, size, things, selection)
    held = {split: pick_subset(size, len(span), seed, after=span.start) for split, span in spans.items()}
    return {"train": np.delete(np.arange(size), np.concatenate(list(held.values())))} | held


def _by_fields(sound: Split, selection: Selection, seed: int) -> dict[str, Split]:
    if type(sound.dataset).divided is not BatchDataset.divided:
        raise ConfigError("These samples are made anew for each split, so stratify and group_by cannot hold them out.")
    roles, shares = _parts(selection)
    classes = np.zeros(len(sound), np.uint8)
    if selection.stratify:
        stratified = sound.categories(selection.stratify)
        _check_classes(stratified, len(shares), selection)
        classes = stratified.codes
    groups = _groups(sound, selection.group_by)
    if groups is None:
        _check_enough(len(sound), "samples", len(shares), selection)
        parts = deal_samples(classes, shares, seed)
    else:
        _check_enough(int(groups.max()) + 1, "groups of samples", len(shares), selection)
        if selection.stratify:
            _check_classes_span_groups(classes, groups, selection.stratify)
        parts = _deal_test_first(groups, classes, roles, shares, seed)
    splits = {
        role: sound.select(np.flatnonzero((np.array(roles) == role)[parts])) for role in ("train", *selection.held_out)
    }
    _check_none_is_empty({role: len(split) for role, split in splits.items()}, len(sound), "samples", selection)
    return splits


def _deal_test_first(
    groups: np.ndarray, classes: np.ndarray, roles: list[str], shares: list[float], seed: int
) -> np.ndarray:
    """Each group's part, with the test set dealt first, so that a last run without validation has the same one."""
    if "test" not in roles:
        return deal_groups(groups, classes, shares, seed)
    tested, others = roles.index("test"), np.flatnonzero(np.array(roles) != "test")
    rest = deal_groups(groups, classes, [shares[tested], 1 - shares[tested]], seed) == 1
    parts, left = np.full(len(groups), tested, np.uint16), np.unique(groups[rest], return_inverse=True)[1]
    if left.max() + 1 < len(others):  # too few groups to spare that many
        return deal_groups(groups, classes, shares, seed)
    parts[rest] = others[deal_groups(left, classes[rest], [shares[n] / (1 - shares[tested]) for n in others], seed)]
    return parts


def _parts(selection: Selection) -> tuple[list[str], list[float]]:
    """Each part's role and share. All the folds are dealt at once, so that each run finds the same ones."""
    number, count = selection.fold or (None, 1)
    rest = 1 - sum(selection.fractions.values())
    if rest <= 0:
        raise ConfigError(f"{_asked(selection)} leave nothing to train on.")
    folds = ["val" if each == number else "train" for each in range(count)]
    return [*selection.fractions, *folds], [*selection.fractions.values(), *[rest / count] * count]


def _groups(sound: Split, field: str | None) -> np.ndarray | None:
    """The field's groups, joined with the source's own, such as an utterance's segments. None if all are single."""
    groups = sound.categories(field).codes if field else None
    own = sound.dataset.groups()
    if own is not None:
        own = np.unique(own[sound.all_stored_positions()], return_inverse=True)[1]
        groups = own if groups is None else joined_groups(own, groups)
    return None if groups is None or int(groups.max()) + 1 == len(groups) else groups


def _check_classes(classes: Categories, parts: int, selection: Selection) -> None:
    small = np.flatnonzero(classes.counts < parts)
    if small.size:
        raise ConfigError(
            f"stratify={selection.stratify!r} with {_asked(selection)} needs at least {parts} samples of each value, "
            f"but {classes.values[small[0]]!r} has {classes.counts[small[0]]}. Of {len(classes.values):,} values, "
            f"{len(small):,} have too few. Leave stratify unset, or merge or remove those."
        )


def _check_classes_span_groups(classes: np.ndarray, groups: np.ndarray, field: str) -> None:
    group_of_class = np.empty(int(classes.max()) + 1, groups.dtype)
    group_of_class[classes] = groups
    if (group_of_class[classes] == groups).all():
        raise ConfigError(
            f"stratify={field!r} cannot put any value on both sides, as each lies within one group, such as an "
            "episode, that is held out whole. Leave stratify unset, or name another field."
        )


def _check_enough(size: int, things: str, parts: int, selection: Selection) -> None:
    if size < parts:
        raise ConfigError(f"{_asked(selection)} needs at least {parts} {things}, but there are {size}.")


def _check_none_is_empty(counts: dict[str, int], size: int, things: str, selection: Selection) -> None:
    if min(counts.values()) < 1:
        raise ConfigError(f"{_asked(selection)} of {size} {things} leaves {counts}. Each needs at least one.")


def _asked(selection: Selection) -> str:
    fractions = [f"{split}_fraction={fraction}" for split, fraction in selection.fractions.items()]
    return " and ".join([*fractions, *([f"fold={selection.fold}"] if selection.fold else [])])
