"""A DataModule's splits: what is held out, skipped or overfitted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from feedline.dataset import BatchDataset
from feedline.datasets.damage import find_damaged, report_skipped
from feedline.datasets.sources import Sources, role_of
from feedline.datasets.split import Split, hold_out
from feedline.errors import ConfigError, DataError


@dataclass(kw_only=True, eq=False)
class Splits:
    """The splits that are open. It opens nothing itself: `missing` says which source to `add`."""

    sources: Sources
    held_out: dict[str, float]
    """The share of "train" that goes to "val" or "test"."""
    split_seed: int
    overfit: list[int] | None
    skip_damaged: bool
    opened: dict[str, Split] = field(default_factory=dict)
    skipped: dict[str, dict[int, str]] = field(default_factory=dict)

    def missing(self, split: str) -> str | None:
        """The split whose source must be opened before this one can be served, if any."""
        split = self.sources.resolve(split)
        return None if split in self.opened else "train" if split in self.held_out else split

    def stored(self, split: str) -> Split:
        """The split's own samples, whatever `overfit` says."""
        return self.opened[self.sources.resolve(split)]

    def describe(self) -> dict[str, Any]:
        """What tells the open splits from another rank's."""
        described: dict[str, Any] = {"split_seed": self.split_seed}
        for name, split in self.opened.items():
            described[f"the number of '{name}' samples"] = len(split)
            described[f"the fingerprint of '{name}'"] = split.dataset.fingerprint()
            described[f"what is skipped of '{name}'"] = sorted(self.skipped.get(name, ()))
        return described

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
    def add(self, split: str, dataset: BatchDataset, workers: int) -> Iterator[None]:
        """Make the dataset's splits. The block can use them, and they are taken back if it raises."""
        if not len(dataset):
            raise DataError(f"The '{split}' source {self.sources[split]} holds no samples.")
        unwanted = [*self._damaged(split, dataset, workers), *dataset.left_out()]
        parts = {split: Split(dataset)}
        if split == "train" and self.held_out:  # before skipping, so that damage moves no sample across
            parts = hold_out(dataset, self.held_out, self.split_seed)
        parts = {name: part.without(unwanted) for name, part in parts.items()}
        for name, part in parts.items():
            if not len(part):
                raise DataError(f"Only records that are left out fell to '{name}'. Change its fraction or split_seed.")

        self.opened.update(parts)
        try:
            yield
        except BaseException:
            for name in parts:
                del self.opened[name]
            raise

    def _damaged(self, split: str, dataset: BatchDataset, workers: int) -> dict[int, str]:
        damaged = dataset.known_damage()
        if self.skip_damaged:
            damaged = self.skipped[split] = find_damaged(dataset, workers) if damaged is None else damaged
            report_skipped(split, damaged, len(dataset))
        elif damaged:
            raise DataError(
                f"{next(iter(damaged.values()))} Set on_error='skip' to leave out the {len(damaged)} damaged "
                f"sample(s) of '{split}'."
            )
        return damaged or {}
