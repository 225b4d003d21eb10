"""The part of a DataModule that lists its sources, and numbers their classes."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from feedline.datasets.overlap import StoredSamples
from feedline.datasets.selection import Selection
from feedline.datasets.sources import Sources, for_split, role_of
from feedline.datasets.splits import Splits
from feedline.delivery.worker_count import default_workers
from feedline.errors import ConfigError, DataError, StorageError
from feedline.layouts.classes import Classes
from feedline.layouts.finding import find_records
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.records import Records
from feedline.layouts.schema import Request, Schema
from feedline.layouts.split_names import MissingSplitError, SplitChoice
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import open_source
from feedline.storage.network.urls import Access
from feedline.storage.patterns import expand


class ListsSources(LightningDataModule):
    """Each source is listed once, before anything is decoded. `DataModule.__init__` sets these attributes."""

    schema: ClassVar[Schema | None] = None
    """The kind of data, for a source that is opened with `open_records`."""
    sources: Sources
    selection: Selection
    open_splits: Splits
    columns: dict[str, Any]
    numbering: Classes
    cache_dir: str | os.PathLike | None
    num_workers: int | None
    _access: Access
    _split_names: Mapping[str, str | None]
    _checkpoint: Mapping[str, Any] | None = None
    """The data state that was loaded. Empty for a checkpoint that has none."""
    _trained_columns: Mapping[str, str] = {}
    """Training's `columns`, which win over the usual titles where a source has them."""
    _cached: tuple[str, ...] = ("classes", "_sampler")
    """The cached properties that `close_splits` forgets."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[str, Any] = {}
        self._records: dict[str, Records] = {}

    @property
    def running_trainer(self) -> Trainer | None:
        """`self.trainer` stays set after a run has ended."""
        trainer = self.trainer
        return trainer if trainer is not None and trainer.state.status == TrainerStatus.RUNNING else None

    @property
    def fitting_trainer(self) -> Trainer | None:
        trainer = self.running_trainer
        return trainer if trainer is not None and trainer.state.fn == TrainerFn.FITTING else None

    @property
    def workers(self) -> int:
        """The number of workers in force."""
        return default_workers(self.running_trainer) if self.num_workers is None else self.num_workers

    def request_for(self, split: str) -> Request:
        """How a split's records are to be found."""
        assert self.schema is not None
        role = role_of(split)
        return Request(
            schema=self.schema,
            split=self.split_choice(split),
            columns=self.columns,
            preferred=self._trained_columns,
            classes=lambda: self.numbering.fixed or (None if role == "train" else self._trained_names()),
            may_lack_columns=role == "predict",
            cache_dir=self.cache_dir,
            workers=self.workers,
        )

    def find_samples(self, split: str) -> StoredSamples | None:
        """List a split's source without decoding it. None where nothing tells which samples two sources share."""
        return None if self.schema is None else find_records(self.sources[split], self.request_for(split))

    def split_choice(self, split: str) -> SplitChoice:
        """Which of its source's named splits this split takes."""
        role, name = role_of(split), for_split(split, self._split_names)
        if not isinstance(name, str | int | None):
            raise ConfigError(
                f"splits takes one name for '{split}', but has {name!r}. With splits={{'train': None}}, training takes "
                "all that val and test do not."
            )
        if isinstance(name, int):  # a fold's number
            name = str(name)
        whole = name is None and (split in self._split_names or role in self._split_names)
        alone = role == "train" and not any(map(self.sources.is_training_source, self.sources.evaluated()))
        return SplitChoice(role, name, whole, alone)

    def found(self, split: str) -> Any:
        """What `find_samples` gives, which is asked only once for each split."""
        if split not in self._found:
            with self._access.in_force(self.cache_dir):
                self._found[split] = self.find_samples(split)
        return self._found[split]

    def records(self, split: str) -> Records:
        """The records of a split's source, with their classes numbered as in every other split."""
        if self.schema is None:
            raise ConfigError(f"{type(self).__name__} has no records. For its samples, use dataset() or batch().")
        if split not in self._records:
            self._records[split] = self._numbered(split)
        return self._records[split]

    def evaluated_samples(self) -> dict[str, Any]:
        """What `found` gives for the validation and test sets that have a source of their own, and can be listed."""
        return self._found_of(self.sources.evaluated())

    def close_splits(self) -> None:
        """Forget all that has been listed and opened, as a checkpoint gives it another meaning."""
        self.open_splits.close()
        self._found.clear()
        self._records.clear()
        self.numbering.used = None
        for cached in self._cached:
            vars(self).pop(cached, None)

    def _class_vocabulary(self) -> Vocabulary | None:
        if self.schema is None:
            return None
        trained = None if self.numbering.fixed else self.stored_labels("train")
        needs_others = self.numbering.unknown == "append" or not (self.sources.splits("train") or self.numbering.fixed)
        others = map(self.stored_labels, self.sources.evaluated() if needs_others else [])
        return self.numbering.vocabulary(trained, [labels for labels in others if labels])

    def _numbered(self, split: str) -> Records:
        found, role = self.found(split), role_of(split)
        if found.cells and role != "train":
            for trained_records in self._found_of(self.sources.splits("train")).values():
                found = found.typed_like(trained_records)
        if found.labels is None:
            return found
        if found.labels.by_name and role != "predict" and self.sources.splits("train") and not self.numbering.fixed:
            self.found("train")  # which raises if the source of the classes cannot be listed
        is_guess = not (self.numbering.fixed or self.numbering.form or self.sources.splits("train"))
        if self._checkpoint is not None and is_guess and found.labels.by_name and role != "predict":
            warnings.warn(
                f"The checkpoint holds no classes, so those of {found} are numbered as they are sorted. If training "
                "had others too, give classes or train.",
                stacklevel=1,
            )
        knows_form = self.numbering.saved and self.numbering.form
        trained = None if role == "train" or knows_form else self.stored_labels("train")
        return self.numbering.numbered(found, role, self._class_vocabulary(), trained)

    def _trained_names(self) -> list[str] | None:
        trained = self.stored_labels("train")
        return trained.vocabulary.names if trained and trained.vocabulary else None

    def stored_labels(self, split: str) -> LabelColumn | None:
        found = self._found_of(self.sources.splits("train") if split == "train" else [split])
        return found[split].labels if found else None

    def _found_of(self, splits: list[str]) -> dict[str, Any]:
        """The records of those splits that can be listed. Training needs no test set, and testing no training set."""
        found = {}
        for split in splits:
            try:
                found[split] = self.found(split)
            except StorageError as error:
                if role_of(split) == "test":
                    warnings.warn(
                        f"{error} Until then, '{split}' is taken to share no sample with 'train'.", stacklevel=1
                    )
                elif split != "train":
                    raise
            except MissingSplitError:
                continue
            except (DataError, ConfigError):
                # One that is there may name training samples, so what is wrong with it cannot wait.
                if split != "train" and _is_there(self.sources[split]):
                    raise
        return found


def _is_there(source: Any) -> bool:
    try:
        return all(open_source(path).exists for path in expand(source))
    except (DataError, ConfigError):
        return False
