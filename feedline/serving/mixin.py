"""The part of a DataModule that gives its evaluation preprocessing away."""

import warnings
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule

from feedline.datamodule.meaning import KeepsMeaning
from feedline.datasets.sources import ROLES
from feedline.delivery.transforming import SeededTransform
from feedline.errors import ConfigError, DataError, listed
from feedline.serving.labels import label_kind
from feedline.serving.processor import VERSION, Processor, Settings
from feedline.util.hparams import describe_changes
from feedline.util.versions import check_version

_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


class GivesProcessor(KeepsMeaning):
    """A DataModule whose preprocessing can be used without its data.

    A processor is made from plain settings alone, and a checkpoint holds those very settings.
    """

    processor_class: ClassVar[type[Processor] | None] = None
    """The processor's class, or None for a source that has no preprocessing to give."""

    as_tuple: tuple[str, ...] | None
    split_seed: int
    evaluation_transform: SeededTransform | None

    def dataset(self, split: str) -> Any:
        raise NotImplementedError

    # What a source writes

    def describe_processing(self, dataset: Any) -> dict[str, Any]:
        """The settings of `processor_class`, as plain values and tensors. It reads no data.

        They hold all that evaluation has learned from the data, such as sizes and statistics.

        Args:
            dataset: An open dataset, training's if that is open. None where the data is gone, and the loaded
                checkpoint is from before processors. Raise `ConfigError` if that holds too little.
        """
        return {}

    def processing_arguments(self) -> dict[str, Any]:
        """The user's object for each of `processor_class.user_arguments`, or None."""
        seeded = self.evaluation_transform
        return {"eval_transform": seeded.transform.given if seeded else None}

    # What users call

    def processor(self) -> Processor:
        """Evaluation's preprocessing, as a small object that pickles and needs no data."""
        if self.processor_class is None:
            raise ConfigError(f"{type(self).__name__} has no preprocessing of its own, so it has no processor.")
        self.refuse_lost_arguments("evaluation")
        return make_processor(self.processor_class, self.processing(), self.processing_arguments())

    # For the engine

    @property
    def saved_processing(self) -> Settings:
        """The settings in a loaded checkpoint, for what only training's data has shown. Empty without them."""
        saved = (self._checkpoint or {}).get("processor", {})
        return saved if saved.get("version") == VERSION and "refused" not in saved else {}

    def processing(self) -> Settings:
        """The processor's settings: from the data if a split opens, and else from the loaded checkpoint."""
        self._open_any_split()
        dataset = self._described_dataset()
        if dataset is None and self.saved_processing:
            changes = describe_changes((self._checkpoint or {})["settings"], self.describe_batches())
            if not changes:
                return {**self.saved_processing, "as_tuple": _as_list(self.as_tuple)}
        return self.processing_of(dataset)

    def processing_of(self, dataset: Any) -> Settings:
        """`describe_processing`, with what all sources share."""
        assert self.processor_class is not None
        self._refuse_own_dataset(dataset)
        trained = self._records.get("train")
        kind = label_kind(trained.labels if trained else None, self.numbering.form)
        hooks = [name for name in _BATCH_HOOKS if getattr(type(self), name) is not getattr(LightningDataModule, name)]
        shared = {
            "version": VERSION,
            "class": full_name(self.processor_class),
            "classes": self.describe_batches().get("classes") or self.numbering.given,
            "label_kind": kind if trained else self.saved_processing.get("label_kind", kind),
            "has_appended_classes": self.numbering.unknown == "append",
            "split_seed": self.split_seed,
            "as_tuple": _as_list(self.as_tuple),
            "user_arguments": [name for name, given in self.processing_arguments().items() if given is not None],
            "user_hooks": [name for name in hooks if not _is_feedlines(getattr(type(self), name))],
        }
        return shared | self.describe_processing(dataset)

    def meaning(self) -> dict[str, Any]:
        state = super().meaning()
        dataset = self._described_dataset()
        if self.processor_class is None:
            return state
        if dataset is None and self.saved_processing:
            return state | {"processor": self.saved_processing}
        if dataset is None:
            return state
        try:
            return state | {"processor": self.processing_of(dataset)}
        except ConfigError as error:  # which must not cost the checkpoint
            return state | {"processor": {"version": VERSION, "refused": str(error)}}

    def _described_dataset(self) -> Any:
        opened = self.open_splits.opened
        split = opened["train"] if "train" in opened else next(iter(opened.values()), None)
        return None if split is None else split.dataset

    def _open_any_split(self) -> None:
        """Open one split. Under a checkpoint the data may be gone, and training's is tried last, as the dearest."""
        if self.open_splits.opened:
            return
        splits = [split for role in ROLES for split in self.sources.splits(role)]
        if self._checkpoint is None:
            if not splits:
                raise ConfigError("A processor needs to know the data. Set train, or use feedline.load_processor.")
            self.dataset(splits[0])
            return
        for split in reversed(splits):
            try:
                self.dataset(split)
            except DataError:
                continue
            return

    def _refuse_own_dataset(self, dataset: Any) -> None:
        """Refuse a subclass that serves another dataset than the one whose code its inherited processor runs."""
        assert self.processor_class is not None
        build = getattr(type(dataset), "build", None)
        if build and _is_feedlines(self.processor_class) and not _is_feedlines(build):
            raise ConfigError(
                f"{type(self).__name__} builds its batches with {build.__qualname__}, which "
                f"{self.processor_class.__name__} would not run. Move that code to eval_transform, or set "
                "processor_class to a processor of your own."
            )


def make_processor(kind: type[Processor], settings: Settings, given: dict[str, Any]) -> Processor:
    """A processor with these settings. `given` must hold the user's objects that they name."""
    for name in given:
        if name not in kind.user_arguments:
            raise ConfigError(f"{kind.__name__} takes no {name}, only {listed(kind.user_arguments)}.")
    for name in settings["user_arguments"]:
        if name not in given:
            raise lost_argument(name)
    for name in settings["user_hooks"]:
        warnings.warn(f"The processor does not run the DataModule's {name}. Apply it to the batch.", stacklevel=3)
    return kind(settings, **given)


def check_settings(settings: Settings) -> None:
    """Refuse a checkpoint's settings if they are of another version, or say why there is no processor."""
    check_version("The checkpoint's processor", settings, VERSION)
    if "refused" in settings:
        raise ConfigError(f"The checkpoint holds no processor. {settings['refused']}")


def full_name(kind: type) -> str:
    """A class's name with its module. Feedline's own classes have none, so that they may move."""
    return kind.__qualname__ if _is_feedlines(kind) else f"{kind.__module__}:{kind.__qualname__}"


def lost_argument(name: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint was made with {name}, which it cannot hold. Pass that again, as in load_processor(checkpoint, "
        f"{name}=...), or {name}=None to do without."
    )


def _is_feedlines(code: Any) -> bool:
    return code.__module__.startswith("feedline.")


def _as_list(keys: tuple[str, ...] | None) -> list[str] | None:
    return None if keys is None else list(keys)
