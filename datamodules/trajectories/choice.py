"""Which episodes of its sets a split serves."""

import warnings
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from feedline.datamodules.trajectories.formats.base import EpisodeSet, runs_of
from feedline.datamodules.trajectories.formats.finding import FoundSets
from feedline.datasets.overlap import IdentifiedSamples
from feedline.datasets.sources import Sources
from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.split_names import SplitChoice, is_split_word

EpisodeChoice = list[int] | str | None
"""Episode numbers, or the name of a mask."""


def checked_episodes(given: Any) -> EpisodeChoice:
    if given is None or isinstance(given, str):
        return given
    numbers = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(numbers, Sequence) or not numbers or not all(_is_whole(number) for number in numbers):
        raise ConfigError(
            f"episodes takes a list of episode numbers, such as range(50), the name of a mask, or {{split: either}}, "
            f"but is {given!r}."
        )
    return sorted(set(map(int, numbers)))


def episodes_by_split(given: Any, sources: Sources, held_out: Container[str]) -> dict[str, EpisodeChoice]:
    """The argument `episodes`, as a choice for each split that it applies to."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(("train", "val", "test", "predict"), checked_episodes(given))
    for split in sources.checked_by_split("episodes", given):
        if split in held_out or not ("/" in split or sources.splits(split)):
            raise ConfigError(
                f"episodes names {split!r}, which has no source of its own. Give {split}=... too, which may be "
                "the same path as train, and hold out no share for it."
            )
    return {split: checked_episodes(wanted) for split, wanted in given.items()}


class Episodes(IdentifiedSamples):
    """The chosen episodes of all sets, in order. They are the split's `StoredSamples`."""

    def __init__(self, found: FoundSets, chosen: np.ndarray | slice = slice(None)) -> None:
        self.sets = sets = found.sets
        self.origin = f"{sets[0].origin} and {len(sets) - 1:,} more" if len(sets) > 1 else str(sets[0].origin)
        self.unread = found.unread
        self.rules = {"splits"} if found.leaves_out_splits else set()
        self.numbers = _distinct_numbers(sets)[chosen]
        self.owners = np.repeat(np.arange(len(sets)), [len(each.numbers) for each in sets])[chosen]
        self.places = np.concatenate([np.arange(len(each.numbers)) for each in sets])[chosen]
        """The episodes' positions within their sets."""
        self.lengths = np.concatenate([each.lengths for each in sets])[chosen].astype(np.int64)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, episode: int) -> tuple[EpisodeSet, int]:
        return self.sets[self.owners[episode]], int(self.places[episode])

    def identities(self) -> list[Hashable]:
        return [self.sets[owner].identity(place) for owner, place in zip(self.owners, self.places, strict=True)]

    def describe(self, episode: int) -> str:
        return self.sets[self.owners[episode]].describe(self.places[episode])

    def chosen_sets(self) -> list[EpisodeSet]:
        """The sets that have a chosen episode."""
        return [self.sets[owner] for owner in np.unique(self.owners).tolist()]

    def by_set(self, episodes: np.ndarray) -> Iterator[tuple[EpisodeSet, np.ndarray, slice]]:
        """Each set of these ascending episodes, its own places of them, and where they lie among those given."""
        return ((self.sets[owner], self.places[episodes[run]], run) for owner, run in runs_of(self.owners[episodes]))


def choose_episodes(found: FoundSets, wanted: EpisodeChoice, *, is_trained_on: bool) -> Episodes:
    """The episodes that are wanted, or else those of each set's own split.

    Args:
        is_trained_on: Whether this source is also the training source.
    """
    if isinstance(wanted, str):
        return Episodes(found, np.concatenate([_in_mask(each, wanted) for each in found.sets]))
    if wanted is not None:
        return _with_numbers(found, wanted)
    masks = [_mask_of_split(*pair, is_trained_on) for pair in zip(found.sets, found.choices, strict=True)]
    # Beside sets that hold splits, one that holds none is all training data.
    takes_undivided = not (any(masks) and is_trained_on and found.choices[0].role in ("val", "test"))
    chosen = [
        _in_mask(each, mask) if mask else np.full(len(each.numbers), takes_undivided)
        for each, mask in zip(found.sets, masks, strict=True)
    ]
    episodes = Episodes(found, np.concatenate(chosen))
    if any(masks):
        episodes.rules.add("splits")
    return episodes


def remaining_episodes(found: FoundSets, taken: Iterable[Episodes]) -> Episodes:
    """All that no other split has taken."""
    every = Episodes(found)
    is_taken = np.any([every.shared_with(other) for other in taken], axis=0)
    if is_taken.all():
        raise ConfigError(
            f"episodes gives all {len(every):,} episodes of {every.origin} to other splits, and leaves none for "
            f"{found.choices[0].role!r}. Give it an entry."
        )
    return Episodes(found, ~is_taken)


def _with_numbers(found: FoundSets, wanted: list[int]) -> Episodes:
    every = Episodes(found)
    absent = sorted(set(wanted) - set(every.numbers.tolist()))
    if absent:
        raise ConfigError(
            f"episodes asks for {listed(map(str, absent))}, which {every.origin} lacks. It has {len(every):,} "
            f"episodes, numbered from {every.numbers.min()} to {every.numbers.max()}."
        )
    return Episodes(found, np.isin(every.numbers, wanted))


def _mask_of_split(episodes: EpisodeSet, choice: SplitChoice, is_trained_on: bool) -> str | None:
    """The name of the mask that holds the chosen split, or None where the set is read whole."""
    is_optional = episodes.masks_are_filters and choice.name is None
    if choice.whole or choice.narrowed or (is_optional and choice.alone):
        return None
    names = {name: name for name in episodes.masks()}
    if not names:
        choice.refuse_name(episodes.origin)
        return None
    would_leak = is_trained_on and choice.role in ("val", "test") and any(map(is_split_word, names))
    if is_optional and not would_leak:
        choice = choice.inside()  # which takes the whole file if it has no such mask
    return choice.choose(names, episodes.origin)


def _distinct_numbers(sets: list[EpisodeSet]) -> np.ndarray:
    """The stored numbers. Where sets share some, each set's follow on from the last of the set before."""
    numbers = np.concatenate([each.numbers for each in sets]).astype(np.int64)
    if len(np.unique(numbers)) == len(numbers):
        return numbers
    shifts = np.cumsum([0, *(each.numbers[-1] + 1 for each in sets[:-1])])
    return numbers + np.repeat(shifts, [len(each.numbers) for each in sets])


def _in_mask(episodes: EpisodeSet, name: str) -> np.ndarray:
    masks = episodes.masks()
    if name not in masks:
        has = f"It has {listed(map(repr, masks))}." if masks else "It has none, so give episodes a list of numbers."
        raise ConfigError(f"episodes asks for the mask {name!r}, which {episodes.origin} lacks. {has}")
    absent = [f"demo_{number}" for number in np.setdiff1d(masks[name], episodes.numbers)]
    chosen = np.isin(episodes.numbers, masks[name])
    if not chosen.any():
        raise DataError(
            f"The mask {name!r} of {episodes.origin} names {listed(absent)}, and none of the episodes that it holds. "
            "Give episodes a list of numbers, or use val_fraction."
        )
    if absent:
        warnings.warn(
            f"The mask {name!r} of {episodes.origin} names {listed(absent)}, which the file lacks. The other "
            f"{chosen.sum():,} are used.",
            stacklevel=1,
        )
    return chosen


def _is_whole(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)
