"""A DataModule's splits, each opened on first use."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from feedline.dataset import BatchDataset
from feedline.datasets.damage import find_damaged, report_skipped
from feedline.datasets.sources import Sources, role_of
from feedline.datasets.split import Split, hold_out
from feedline.errors import ConfigError, DataError


class Opener(Protocol):
    """The DataModule. The table does not keep it, or its files would stay open until a garbage collection."""

    @property
    def workers(self) -> int: ...

    def open_split(self, split: str) -> BatchDataset: ...

    def finish_dataset(self, dataset: Any, role: str) -> None: ...


@dataclass(kw_only=True, eq=False)
class SplitTable:
    sources: Sources
    held_out: dict[str, float]
    """The share of "train" that goes to "val" or "test"."""
    split_seed: int
    overfit: list[int] | None
    skip_damaged: bool
    opened: dict[str, Split] = field(default_factory=dict)
    skipped: dict[str, dict[int, str]] = field(default_factory=dict)

    def served(self, split: str, opener: Opener) -> Split:
        """What the split's loader serves."""
        stored = self.stored(split, opener)
        if self.overfit is None or role_of(split) == "predict":
            return stored
        train = self.stored("train", opener)
        try:
            chosen = train.checked(self.overfit)
        except (IndexError, ConfigError) as error:
            raise ConfigError(f"overfit must name training samples. {error}") from None
        return train.select(chosen, max(len(train), len(chosen)) if split == "train" else None)

    def stored(self, split: str, opener: Opener) -> Split:
        """The split's own samples, whatever `overfit` says."""
        split = self.sources.resolve(split)
        if split not in self.opened:
            self._open("train" if split in self.held_out else split, opener)
        return self.opened[split]

    def _open(self, split: str, opener: Opener) -> None:
        dataset = opener.open_split(split)
        if not len(dataset):
            raise DataError(f"The '{split}' source {self.sources[split]} holds no samples.")
        damaged = dataset.known_damage()
        if self.skip_damaged:
            damaged = self.skipped[split] = find_damaged(dataset, opener.workers) if damaged is None else damaged
            report_skipped(split, damaged, len(dataset))
        elif damaged:
            raise DataError(
                f"{next(iter(damaged.values()))} Set on_error='skip' to leave out the {len(damaged)} damaged "
                f"sample(s) of '{split}'."
            )

        parts = {split: Split(dataset)}
        if split == "train" and self.held_out:  # before skipping, so that damage moves no sample across
            parts = hold_out(dataset, self.held_out, self.split_seed)
        parts = {name: part.without([*(damaged or ()), *dataset.left_out()]) for name, part in parts.items()}
        for name, part in parts.items():
            if not len(part):
                raise DataError(f"Only records that are left out fell to '{name}'. Change its fraction or split_seed.")

        self.opened.update(parts)  # first, as finishing may take statistics from these very samples
        try:
            opener.finish_dataset(dataset, role_of(split))
        except BaseException:
            for name in parts:
                del self.opened[name]
            raise
