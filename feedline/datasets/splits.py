"""A DataModule's splits: what is held out, skipped, trained on or overfitted."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.dataset import BatchDataset
from feedline.datasets.damage import find_damaged, refuse_flaws, report_skipped
from feedline.datasets.held_out import HeldOut, describe_held_out, found_again, is_held_out_as
from feedline.datasets.holding_out import hold_out, take_subset
from feedline.datasets.selection import Selection
from feedline.datasets.sources import Sources, role_of
from feedline.datasets.split import Split
from feedline.errors import ConfigError, DataError, listed


@dataclass(kw_only=True, eq=False)
class Splits:
    """The splits that are open. It opens nothing itself: `missing` says which source to `add`."""

    sources: Sources
    selection: Selection
    split_seed: int
    overfit: list[int] | None
    skip_damaged: bool
    opened: dict[str, Split] = field(default_factory=dict)
    skipped: dict[str, dict[Any, str]] = field(default_factory=dict)
    rules: set[str] = field(default_factory=set)
    """The rules that chose other training samples than version 0.2.0 did."""
    held_out: HeldOut | None = None
    """The samples that training has held out: in this run, or in that of a loaded checkpoint."""
    _trained_on: Mapping[str, Any] | None = None
    """The stream of a loaded checkpoint whose held-out samples are to be served."""
    _contradictions: str = ""
    lost: str = ""
    """Why they cannot be."""
    _subset: Split | None = None

    def missing(self, split: str) -> str | None:
        """The split whose source must be opened before this one can be served, if any."""
        split = self.sources.resolve(split)
        if split in self.opened:
            return None
        return "train" if split in self.selection.held_out else split

    def stored(self, split: str) -> Split:
        """The split's own samples, whatever `subset` and `overfit` say."""
        return self.opened[self.sources.resolve(split)]

    def refuse_if_lost(self, split: str) -> None:
        if self.lost and self.sources.resolve(split) in self.selection.held_out:
            raise ConfigError(
                f"'{split}' could hold samples that the checkpoint was trained on, as {self.lost}. Use the earlier "
                f"data and settings, or give {split} a source of its own."
            )

    def note_held_out(self) -> None:
        if self.held_out is None and self.selection.held_out and not self.lost:
            held_out = {role: self.opened[role] for role in self.selection.held_out}
            self.held_out = describe_held_out(self.opened["train"], held_out)

    def follow(self, held_out: HeldOut | None, stream: Mapping[str, Any], contradictions: str) -> bool:
        """Hold out what a checkpoint's run did. True if the open splits do not."""
        self.held_out, self._trained_on, self._contradictions = held_out, stream, contradictions
        if "train" not in self.opened:
            return False
        parts = {role: self.opened[role] for role in ("train", *self.selection.held_out)}
        followed = self._as_in_checkpoint(parts)
        if followed is parts:
            return bool(self.lost)
        pairs = ((followed[role].all_stored_positions(), parts[role].all_stored_positions()) for role in parts)
        return not all(np.array_equal(*pair) for pair in pairs)

    def forget_checkpoint(self) -> None:
        self.held_out = self._trained_on = None
        self._contradictions = self.lost = ""

    def subset(self) -> Split:
        """The chosen samples of the open training split."""
        if self._subset is None:
            self._subset = take_subset(self.opened["train"], self.selection, self.split_seed)
        return self._subset

    def weights(self, train: Split) -> np.ndarray | None:
        """A new array, in proportion to how often each of these training samples is to be drawn."""
        if self.selection.balance:
            classes = train.categories(self.selection.balance)
            return (1 / classes.counts)[classes.codes]
        if self.selection.weights is None:
            return None
        weights = self.selection.weights[train.all_stored_positions()]
        if not weights.any():
            raise ConfigError(f"The weights of all {len(train):,} samples that are left to train on are 0.")
        return weights

    def describe(self) -> dict[str, Any]:
        """What tells the open splits from another rank's."""
        described: dict[str, Any] = {"split_seed": self.split_seed}
        for name, split in self.opened.items():
            described[f"the number of '{name}' samples"] = len(split)
            described[f"the fingerprint of '{name}'"] = split.dataset.fingerprint()
            described[f"what is skipped of '{name}'"] = sorted(map(str, self.skipped.get(name, ())))
        return described

    def describe_choice(self) -> dict[str, Any]:
        """The chosen samples, for the resume check. Fields and `split_seed` may change them under the same settings."""
        settings = self.selection.settings()
        if not settings and "copies" not in self.rules:
            return {}
        positions = self.subset().all_stored_positions().astype(np.int64, copy=False)
        return settings | {
            "the digest of the chosen samples": hashlib.blake2b(positions.data, digest_size=8).hexdigest()
        }

    def close(self) -> None:
        self.opened.clear()
        self._subset = None

    def is_overfitted(self, split: str) -> bool:
        return self.overfit is not None and role_of(split) != "predict"

    def overfitted(self, split: str, train: Split) -> Split:
        """What takes the split's place under `overfit`."""
        try:
            chosen = train.checked(self.overfit or [])
        except (IndexError, ConfigError) as error:
            raise ConfigError(f"overfit must name training samples. {error}") from None
        return train.select(chosen, max(len(train), len(chosen)) if split == "train" else None)

    @contextmanager
    def add(self, split: str, dataset: BatchDataset, workers: int, evaluated: np.ndarray) -> Iterator[None]:
        """Make the dataset's splits. The block can use them, and they are taken back if it raises.

        Args:
            evaluated: The rows of its source that other splits have taken.
        """
        if not len(dataset):
            raise DataError(f"The '{split}' source {self.sources[split]} holds no samples.")
        unwanted = [*self._damaged(split, dataset, workers), *dataset.left_out()]
        if len(evaluated):
            rows = dataset.record_rows()
            taken = evaluated if rows is None else np.flatnonzero(np.isin(rows, evaluated))
            _check_indices_are_clear(self.selection.subset, taken)
            unwanted += taken.tolist()
            self.rules.add("overlap")
        if split == "train" and self.selection.held_out:
            parts = hold_out(dataset, unwanted, self.selection, self.split_seed)
            parts = self._as_in_checkpoint(parts)
        else:
            parts = {split: Split(dataset).without(unwanted)}
        if split == "train" and self.selection.weights is not None:
            _check_weights(self.selection.weights, dataset, parts["train"])
        for name, part in parts.items():
            if not len(part):
                first = "".join(f" {reason}" for reason in list(self.skipped.get(split, {}).values())[:1])
                raise DataError(
                    f"Only records that are left out fell to '{name}'. Change its fraction or split_seed.{first}"
                )

        self.opened.update(parts)
        try:
            yield
        except BaseException:
            for name in parts:
                del self.opened[name]
            self._subset = None
            raise
        self._warn_of_shared_groups(split)

    def _as_in_checkpoint(self, parts: dict[str, Split]) -> dict[str, Split]:
        """The parts as the checkpoint had them. Where that cannot be, they stay, and only "train" is then served."""
        stream, self.lost = self._trained_on, self._contradictions
        if stream is None or self.lost:
            return parts
        if self.held_out is not None:
            found = parts if is_held_out_as(self.held_out, parts) else found_again(self.held_out, parts)
            if found is None:
                self.lost = "train has changed, or is divided otherwise, and its held-out samples cannot be found again"
            return found or parts
        if stream["data"] != parts["train"].dataset.fingerprint():
            self.lost = "train has changed since"
        elif "copies" in self.rules and "rules" not in stream:
            self.lost = "that is older than the rule for 'copies', which group_by=False turns off"
        return parts

    def _warn_of_shared_groups(self, added: str) -> None:
        """Holding out keeps groups apart, but a set with a source of its own may share some with training."""
        name = self.selection.group_by
        if not name or "train" not in self.opened:
            return
        for split in self.opened if added == "train" else [added]:
            own_source = role_of(split) in ("val", "test") and split not in self.selection.held_out
            if not own_source:
                continue
            warning = shared_values(name, self.opened["train"], split, self.opened[split])
            if warning:
                warnings.warn(warning, stacklevel=1)

    def _damaged(self, split: str, dataset: BatchDataset, workers: int) -> dict[int, str]:
        damaged = dataset.known_damage()
        if self.skip_damaged:
            damaged = find_damaged(dataset, workers) if damaged is None else damaged
            self.skipped[split] = dict(damaged)
            report_skipped(split, damaged, len(dataset))
        refuse_flaws(split, damaged or {}, len(dataset), skip=self.skip_damaged)
        return damaged or {}


def shared_values(name: str, train: Split, split: str, other: Split) -> str | None:
    """A sentence on the values of a field that are on both sides, if there are any."""
    if name not in other.dataset.sample_fields():
        return None
    trained = set(map(str, train.categories(name).values))  # ids may be numbers in one set only
    shared = [value for value in other.categories(name).values if str(value) in trained]
    return (
        f"{len(shared):,} value(s) of {name!r} are in both 'train' and '{split}': {listed(map(repr, shared))}."
        if shared
        else None
    )


def _check_indices_are_clear(subset: Any, taken: np.ndarray) -> None:
    if isinstance(subset, np.ndarray) and len(taken) and (subset.min() < 0 or subset.max() >= taken.min()):
        raise ConfigError(
            "subset lists indices, which could count with or without the samples that evaluation takes out of 'train'. "
            "Those are left out anyway, so remove subset, or give train a source without them."
        )


def _check_weights(weights: np.ndarray, source: BatchDataset, train: Split) -> None:
    if train.dataset is not source:
        raise ConfigError("These samples are made anew after holding out, so weights cannot name them. Use balance.")
    if len(weights) != len(source):
        raise ConfigError(
            f"weights has {len(weights):,} numbers, and the train source has {len(source):,} samples. Give one for "
            "each, also for those that this DataModule holds out or skips."
        )
