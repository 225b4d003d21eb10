"""The DataModule for images wherever they lie."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.datamodules.images.collection import Collection, Request
from feedline.datamodules.images.datamodule import LMDBDataModule
from feedline.datamodules.images.finding import find_images
from feedline.datamodules.images.records import ImageRecords
from feedline.datasets.sources import PathListSource, PathListSources, PathSources, for_split, role_of
from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.columns import checked_columns
from feedline.layouts.split_names import Wanted
from feedline.layouts.vocabulary import Vocabulary


class ImageDataModule(LMDBDataModule):
    """Images from folders, tables, zip, tar shards, Parquet, Arrow and LMDB, read in place.

    A batch holds `index`, `image` and `name`, and where they are stored, `label`, `text` and `mask`. It also takes
    all the arguments of `LMDBDataModule`.

    Args:
        train: A path, a glob or a brace pattern, or a list of them.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        splits: Which of a source's named splits to take, such as {"val": "test"}. By default the argument's own.
        columns: {"image", "label", "text" or "mask": a stored column or extension}, where the usual names do not
            fit. A list under "label" gives float32 [B, K], and None leaves a key out.
        masks: A folder of masks with the images' relative names, or {split: folder}.
        center: Which way a central crop's offset is rounded. torchvision's is "round".
    """

    _names_samples = True

    def __init__(
        self,
        *,
        train: PathListSource = None,
        val: PathListSources = None,
        test: PathListSources = None,
        predict: PathListSources = None,
        splits: dict[str, str] | None = None,
        columns: dict[str, list[str] | str | None] | None = None,
        masks: PathSources = None,
        center: Literal["floor", "ceil", "round"] = "round",
        **options: Any,
    ) -> None:
        sources: dict[str, Any] = {"train": train, "val": val, "test": test, "predict": predict}
        super().__init__(**sources, center=center, **options)
        self._split_names, self._masks = self.sources.checked_by_split("splits", splits or {}), masks
        self._columns = checked_columns(columns)
        if isinstance(masks, Mapping):
            self.sources.checked_by_split("masks", masks)
        if masks is not None and self._columns.get("mask"):
            raise ConfigError("masks and columns['mask'] both say where the masks are. Set one.")

    def open_split(self, split: str) -> ImageDataset:
        role, columns = role_of(split), self._columns
        masks = (
            for_split(split, self._masks)
            if isinstance(self._masks, Mapping)
            else None
            if role == "predict"
            else self._masks
        )
        request = Request(
            wanted=Wanted(role, for_split(split, self._split_names)),
            columns={key: name for key, name in columns.items() if key != "mask" or role != "predict"},
            masks=masks,
            labelled=False if columns.get("label", ...) is None else self.labelled,
            cache_dir=self.cache_dir,
            workers=self.workers,
        )
        collection = find_images(self.sources[split], request, self._open_database)
        if collection.flaws and self.on_error != "skip":
            index, flaw = min(collection.flaws.items())
            raise DataError(
                f"{collection.describe(index)} {flaw}. Repair that, or set on_error='skip' to leave out the "
                f"{len(collection.flaws):,} incomplete sample(s)."
            )
        self._number_classes(collection, role)
        return self._dataset_of(collection)

    def _number_classes(self, collection: Collection, role: str) -> None:
        """Classes that are stored by name get the numbers of `classes`, or else those that training gives them."""
        if (labels := collection.labels) is None:
            return
        if role != "train" and (trained := self._trained_records()) and trained.column:
            labels = collection.labels = labels.like(trained.column, collection.origin)
        if role == "train" and labels.vocabulary and (unlabelled := int((labels.values < 0).sum())):
            warnings.warn(
                f"{unlabelled:,} sample(s) of {collection.origin} have the label -1, which means none.", stacklevel=1
            )
        wanted = (
            Vocabulary(self.class_names) if self.class_names else None if role == "train" else self._trained_classes()
        )
        if not (wanted and labels.by_name and labels.vocabulary):
            return
        collection.labels = labels.renumbered(
            wanted, collection.origin, "classes" if self.class_names else "the training set"
        )
        if lacking := [name for name in wanted.names if labels.vocabulary.number_of(name) is None]:
            warnings.warn(
                f"{collection.origin} lacks the classes {listed(map(repr, lacking))}. The others keep their numbers.",
                stacklevel=1,
            )

    def _trained_classes(self) -> Vocabulary | None:
        return records.vocabulary if (records := self._trained_records()) else None

    def _trained_records(self) -> ImageRecords | None:
        dataset: Any = self.whole_training_split().dataset if self.sources.splits("train") else None
        return dataset and dataset.records
