"""The common arguments, what a source writes, and Lightning's hooks."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from feedline.datamodule.by_length import Bucketing
from feedline.datamodule.keys import KeepsNoKeys
from feedline.datamodule.loaders import evaluation_loaders, training_loader
from feedline.datamodule.on_ranks import on_all_ranks
from feedline.datamodule.ordered import OrdersSamples
from feedline.dataset import Batch, BatchDataset, collate, user_code_of
from feedline.datasets.damage import refuse_flaws, report_unread
from feedline.datasets.overlap import evaluated_rows
from feedline.datasets.selection import Selection
from feedline.datasets.sources import ROLES, Sources, name_of, role_of
from feedline.datasets.split import Split
from feedline.datasets.splits import Splits
from feedline.datasets.transforms import Transform, Transforms
from feedline.delivery.evaluation import EvaluationLoader
from feedline.delivery.loaders import BatchFormat, Feeder, TrainingLoader
from feedline.delivery.residency import Residency
from feedline.delivery.self_check import SelfCheck
from feedline.delivery.transforming import SeededTransform, build_now
from feedline.delivery.worker_count import memory_for_workers
from feedline.delivery.workers import Running, WorkerOptions
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.layouts.classes import UNKNOWN_CLASSES, Classes
from feedline.layouts.columns import checked_columns
from feedline.layouts.records import Records
from feedline.lightning_internals import OptionalLoaders, constructor_arguments, upgrading_arguments
from feedline.lightning_internals.checkpoints import after_loading
from feedline.media import Media
from feedline.previews.fallback import preview_anything
from feedline.sampling import shuffle_mode
from feedline.sampling.stream import Cursor
from feedline.serving.mixin import GivesProcessor
from feedline.storage.cache.policy import Packing, PackMode
from feedline.storage.network.urls import Access
from feedline.util.arguments import (
    distinct_names,
    one_of,
    optional_device,
    optional_fraction,
    optional_whole_number,
    whole_number,
)
from feedline.util.hparams import lost_arguments, plain_arguments, upgraded_arguments

_ROLES_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class DataModule(GivesProcessor, OrdersSamples, KeepsNoKeys):
    """The base of every Feedline DataModule, which serves a `BatchDataset` to a Trainer.

    All its arguments are keyword-only, and every subclass takes them too. Its methods work with or without a Trainer.
    A split is "train", "val", "test", "predict" or a named one such as "val/clean", and is opened on first use.

    Args:
        train: The training source.
        val: The validation source, or {name: source} for several.
        test: The test source, or {name: source}.
        predict: The prediction source, or {name: source}.
        splits: Which of a source's named splits to take, such as {"val": "test"}. By default the argument's own. None
            reads the source whole.
        columns: {batch key: stored column, member or sidecar extension}, where the usual names do not fit. None leaves
            a key out, and a list under "label" gives float32 [B, K]. A key of your own, such as "lang", becomes a
            batch key and a field.
        classes: The class names in the order of their numbers. By default the training source's, sorted. Those of a
            checkpoint win. Labels that are stored as numbers are only named by it.
        unknown_classes: What becomes of a class that only evaluation has: an "error", or "append" numbers such classes
            after training's. "unlabelled" serves their samples, and those whose label is missing, with the label -1.
        val_fraction: Hold this share of `train` out for validation, in place of `val`.
        test_fraction: Hold a further share out, in place of `test`.
        fold: (k, n) validates on fold k of n, counted from 0, in place of `val_fraction`.
        stratify: A field, such as "label", whose proportions held-out shares, folds and subsets keep.
        group_by: A field, such as "speaker". Samples that share a value are held out together, as the rows of one
            file always are. False holds out each row alone.
        subset: Train on part of the training split: a share (float), a count (int) or indices into it.
        balance: A field. Training samples each of its values equally often.
        samples_per_class: With `balance`: a training batch holds this many different samples, side by side, of each
            of `batch_size / samples_per_class` different values.
        weights: One number for each sample of `train`. Training samples in proportion to them.
        split_seed: The random seed for which samples are held out, and for anything random in evaluation.
        batch_size: The training samples of one step, on each rank.
        eval_batch_size: The samples of one batch outside training. By default `batch_size`.
        bucket: Train on batches of samples with similar lengths, as the field "length" gives them.
        max_batch_steps: Bucket, and fill each batch up to this many samples times the length of its longest, in place
            of `batch_size`.
        max_batch_seconds: The budget of `max_batch_steps` in seconds, padding included.
        drop_last: Leave out the short last batch of each training epoch.
        seed: The random seed for order and augmentation. None follows `seed_everything`, else 0, and is
            restored on resume.
        shuffle: Take each training epoch in a new order. A large set that is stored in blocks, as in Parquet, is
            shuffled so that each is read once. "blocks" asks for that, also of archives, where requests are costly.
        replacement: Pick each training sample independently, whatever `shuffle` says, so that an epoch may repeat some.
        steps_per_epoch: End an epoch after this many batches, and let the next go on from there. By default an epoch
            holds each sample once.
        overfit: Indices into `dataset("train")`. Training repeats only these, to its usual length, and they replace
            every validation and test set, on every rank.
        num_workers: The workers that build batches ahead, or 0 to build them in the caller. By default this rank's
            cores less one, as far as memory allows. It never changes a batch.
        pack: Keep the decoded data in `cache_dir`. "auto" does so for a split of up to 1 GiB. It never changes a batch,
            and each source has its own default.
        cache_dir: Where packs and indexes go. By default the user's cache folder.
        cache_limit: Keep up to this many remote bytes there, such as "50GB".
        storage_options: For fsspec, where a source is a URL. They are never saved.
        on_error: "skip" checks every record in `setup`, leaves the damaged out with a warning, and lists them in
            `skipped`. Later damage, and any failed read, still raises.
        transform: For training batches: a function of the batch, or of the batch and a generator, that returns
            the batch; a torchvision transform; or a list of these.
        eval_transform: The same as `transform`, outside training.
        as_tuple: Keys to yield as a tuple: ["image", "label"] suits a model written as `x, y = batch`.
        device: Where loaders deliver batches. By default the Trainer's GPU if it has one, else the CPU. It is not saved
            in checkpoints.
    """

    batch_settings: tuple[str, ...] = ("val_fraction", "test_fraction", "split_seed")
    """The arguments that `describe_batches` reports."""

    mask_key: str | None = None
    """Where batches are padded, the key of a mask that is True on real steps."""
    pad_value: float = 0
    resident: bool | str = False
    """An argument of the sources whose datasets have a `device_builder`."""
    pins_memory: bool | None = None
    default_pack: PackMode = False
    reading_arguments: tuple[str, ...] = ()
    """Which of "splits", "columns" and "pack" this source takes. A schema brings the first two, and the classes."""

    def __init__(
        self,
        *,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        splits: dict[str, str | None] | None = None,
        columns: dict[str, list[str] | str | None] | None = None,
        classes: Sequence[str] | None = None,
        unknown_classes: Literal["error", "append", "unlabelled"] | None = None,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        fold: tuple[int, int] | None = None,
        stratify: str | None = None,
        group_by: str | Literal[False] | None = None,
        subset: int | float | Sequence[int] | None = None,
        balance: str | None = None,
        samples_per_class: int | None = None,
        weights: Sequence[float] | None = None,
        split_seed: int = 0,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        bucket: bool = False,
        max_batch_steps: int | None = None,
        max_batch_seconds: float | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        shuffle: bool | str = True,
        replacement: bool = False,
        steps_per_epoch: int | None = None,
        overfit: Sequence[int] | None = None,
        num_workers: int | None = None,
        pack: bool | Literal["auto"] | None = None,
        cache_dir: str | os.PathLike | None = None,
        cache_limit: int | str | None = None,
        storage_options: dict[str, Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        transform: Transforms = None,
        eval_transform: Transforms = None,
        as_tuple: Sequence[str] | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        self.val_fraction = optional_fraction("val_fraction", val_fraction)
        self.test_fraction = optional_fraction("test_fraction", test_fraction)
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        self.selection = selection = Selection.of(
            {role: fraction for role, fraction in fractions.items() if fraction},
            fold=fold,
            stratify=stratify,
            group_by=None if group_by is False else group_by,
            subset=subset,
            balance=balance,
            weights=weights,
            samples_per_class=samples_per_class,
        )
        if isinstance(as_tuple, str):
            raise ConfigError(f"as_tuple takes a list of keys, such as ['image', 'label'], not {as_tuple!r}.")
        sources = {"train": train, "val": val, "test": test, "predict": predict}
        self.sources = Sources(sources, held_out=selection.held_out)
        self._refuse_unused(splits=splits, columns=columns, classes=classes, unknown_classes=unknown_classes, pack=pack)
        unknown = one_of("unknown_classes", unknown_classes or "error", UNKNOWN_CLASSES)
        self.numbering = Classes(given=distinct_names("classes", classes), unknown=unknown)
        self._split_names = self.sources.checked_by_split("splits", splits or {})
        self.sources.refuse_unread_splits(self._split_names)
        self.columns = checked_columns(columns)
        pack_mode = self.default_pack if pack is None else one_of("pack", pack, (True, False, "auto"))
        self.packing = Packing(pack_mode, cache_dir)
        self._groups_copies = group_by is not False
        self.split_seed = whole_number("split_seed", split_seed)
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        self.eval_batch_size = optional_whole_number("eval_batch_size", eval_batch_size, minimum=1)
        self.drop_last = bool(drop_last)
        self.given_seed = optional_whole_number("seed", seed)
        self.shuffle = shuffle_mode(shuffle)
        selection.refuse_contradictions(self.sources, shuffle=True if self.shuffle == "blocks" else self.shuffle)
        self.replacement = bool(replacement)
        self.bucketing = Bucketing.of(bucket, max_batch_steps, max_batch_seconds, replacement=self.replacement)
        self._measured_splits = set()
        self._refuse_broken_runs()
        self.steps_per_epoch = optional_whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
        self.overfit = None if overfit is None else np.atleast_1d(overfit).tolist()
        self.num_workers = optional_whole_number("num_workers", num_workers, minimum=0)
        self.cache_dir = cache_dir
        self._access = Access.of(storage_options, cache_limit)
        self.on_error = one_of("on_error", on_error, ("raise", "skip"))
        self.training_transform = self._seeded("transform", transform)
        self.evaluation_transform = self._seeded("eval_transform", eval_transform)
        self.as_tuple = None if as_tuple is None else tuple(as_tuple)
        self.device = optional_device(device)
        self.residency, self.self_check = Residency(), SelfCheck()

        self.open_splits = Splits(
            sources=self.sources,
            selection=selection,
            split_seed=self.split_seed,
            overfit=self.overfit,
            skip_damaged=on_error == "skip",
        )
        self.skipped = self.open_splits.skipped
        """Under `on_error="skip"`, what each source leaves out: {split: {stored position or unread file: reason}}."""
        self.cursor = Cursor()
        self.has_new_step_size = False
        self.feeder: Feeder | None = None
        self.running = Running()

        # Not save_hyperparameters: it copies and stores objects that a weights-only load refuses.
        given = constructor_arguments(DataModule)
        self.hparams.update(plain_arguments(given))
        self._given_names = [name for name, value in given.items() if value is not None]
        self._unsaved_names = [name for name in self._given_names if name not in self.hparams]
        self.leave_unsaved("device")  # a checkpoint must load on any machine
        self._keep_keys_out(self._access.options)
        self._engine_attributes = frozenset([*vars(self), "_engine_attributes"])

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.schema is not None and "open_dataset" in vars(cls):
            raise TypeError(f"{cls.__name__} has a schema, so its open_dataset would never run. Write open_records.")
        if "setup" in vars(cls) or not hasattr(cls.setup, "on_all_ranks"):
            cls.setup = on_all_ranks(cls.setup)  # type: ignore[method-assign]

    # What a source writes

    def open_dataset(self, source: Any) -> BatchDataset:
        """Open one source, as given in `train`, `val`, `test` or `predict`."""
        raise NotImplementedError(f"{type(self).__name__} must define open_dataset(source).")

    def open_split(self, split: str) -> BatchDataset:
        """Write this instead where opening depends on the split."""
        if self.schema is None:
            return self.open_dataset(self.sources[split])
        return self.open_records(self.records(split), split)

    def open_records(self, records: Records, split: str) -> BatchDataset:
        """The dataset that decodes a split's records.

        A source with a `schema` writes this in place of `open_dataset`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has a schema, so it must define open_records(records, split)."
        )

    def finish_dataset(self, dataset: Any, role: str) -> None:
        """Complete an opened dataset with what depends on `whole_training_split()`, such as statistics."""

    @property
    def collate_fn(self) -> Callable[..., Any]:
        """Joins the samples of `dataset()` into the batch that `batch()` gives."""
        return collate

    def preview(self, batch: Any) -> dict[str, Media]:
        """Media that show a batch of this module."""
        return self._own_preview(batch) or preview_anything(batch)

    def leave_unsaved(self, *arguments: str) -> None:
        """Keep arguments out of checkpoints, such as those that a subclass derives from its own."""
        for name in arguments:
            self.hparams.pop(name, None)

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        """The source's preview of a batch, or None where a transform has made something else of it."""
        return None

    def worker_options(self) -> WorkerOptions:
        memory = memory_for_workers(self.running_trainer) if self.num_workers is None else None
        return WorkerOptions(count=self.workers, running=self.running, memory=memory)

    # Looking at the data

    @cached_property
    def classes(self) -> list[str] | None:
        """The names of the labels 0, 1 and so on, or None if they have none."""
        with self._access.in_force(self.cache_dir):
            vocabulary = self._class_vocabulary()
        return None if vocabulary is None else list(vocabulary.names)

    def split_names(self, role: str) -> list[str]:
        """The names of the "val", "test" or "predict" sets, in `dataloader_idx` order. An unnamed one is its role."""
        return [name_of(split) for split in self.sources.splits(one_of("role", role, ROLES))]

    def dataset(self, split: str) -> Split:
        """A split's unaugmented samples, as a map-style `Dataset` that pickles."""
        stored, splits = self._stored_split(split), self.open_splits
        if split != "train" and not splits.is_overfitted(split):
            return stored
        self._stored_split("train")
        return splits.overfitted(split, splits.subset()) if splits.is_overfitted(split) else splits.subset()

    def field(self, split: str, name: str) -> np.ndarray:
        """One value for each sample of `dataset(split)`, such as its "label", without decoding any."""
        return self.dataset(split).field(name)

    def lengths(self, split: str) -> np.ndarray:
        """The field "length": the time steps of each sample of `dataset(split)`."""
        return self.field(split, "length")

    def whole_training_split(self) -> Split:
        """The training samples to take statistics from: none held out, and whatever `subset` and `overfit` say."""
        return self._stored_split("train")

    def opened_datasets(self) -> list[Any]:
        """The open datasets. There is at least one, to ask for what they all share or must agree on."""
        if not self.open_splits.opened:
            self.setup()
        return [split.dataset for split in self.open_splits.opened.values()]

    def batch(
        self, split: str, indices: Sequence[int] | np.ndarray, augment: bool = False, *, pass_number: int = 0
    ) -> Batch:
        """The batch of these samples of `dataset(split)`, on the host.

        Indices count within the split, so after holding out or skipping they differ from the batch's `index`.

        With `augment`, it is augmented and transformed like a training batch, and each `pass_number` gives another
        random outcome. Without it, `eval_transform` applies.
        """
        samples = self.dataset(split)
        checked = samples.checked(indices)
        if not augment:
            return build_now(samples, self.evaluation_transform, checked)
        draws = Draws(self.seed, whole_number("pass_number", pass_number, minimum=0), np.arange(len(checked)))
        return build_now(samples, self.training_transform, checked, draws)

    # For callbacks

    def deliver(self, batch: Batch, *, training: bool = False) -> Any:
        """The batch in the form that the model takes."""
        return BatchFormat(self.as_tuple, self.feeder)(batch, training=training)

    def training_code(self) -> list[Any]:
        """The user's callables that training batches go through."""
        if not self.sources.splits("train"):
            return []
        transform = self.training_transform.transform.given if self.training_transform else None
        return [transform, *user_code_of(self.dataset("train").dataset)]

    def fresh_batches(self) -> Iterator[Batch]:
        """The endless training stream from the cursor on, for a feeder to draw on at its own rate."""
        return self.train_dataloader().endless()

    # Lightning's hooks

    @on_all_ranks
    def setup(self, stage: str | None = None) -> None:
        """Open the sources of a stage ("fit", "validate", "test" or "predict"), or all of them."""
        trainer = self.fitting_trainer
        if stage == "fit" and trainer is not None and trainer.global_step == 0:
            self.cursor = Cursor()  # a checkpoint, if there is one, is loaded after this
            self.has_new_step_size = False
        roles = ROLES if stage is None else _ROLES_OF_STAGE[one_of("stage", stage, _ROLES_OF_STAGE)]
        for role in roles:
            for split in self.sources.splits(role):
                self._check_order_of(split)

    def train_dataloader(self) -> TrainingLoader:
        return training_loader(self)

    @OptionalLoaders
    def val_dataloader(self) -> EvaluationLoader | list[EvaluationLoader]:
        if self.fitting_trainer and not self.sources.splits("val"):
            return []
        return evaluation_loaders(self, "val")

    def test_dataloader(self) -> EvaluationLoader | list[EvaluationLoader]:
        return evaluation_loaders(self, "test")

    def predict_dataloader(self) -> EvaluationLoader | list[EvaluationLoader]:
        return evaluation_loaders(self, "predict")

    def state_dict(self) -> dict[str, Any]:
        return self.cursor.state_dict() | {"step_size": self.step_size} | self.meaning() | self.describe_unsaved()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.cursor.load_state_dict(state_dict)
        stream = self.cursor.stream
        if stream and stream.get("bucketing"):  # version 0.2 has these only among its settings
            stream.setdefault("variation", {name: state_dict["settings"].get(name) for name in ("crop", "speeds")})
        self.has_new_step_size = state_dict.get("step_size") not in (None, self.step_size)
        self.take_meaning(state_dict)
        self.warn_of_other_settings()
        evaluates = self.running_trainer and not self.fitting_trainer
        lost = lost_arguments(
            state_dict.get("unsaved", []), [*self._given_names, *self._chosen], training=not evaluates
        )
        if lost:
            warnings.warn(f"The checkpoint was made with {lost}, which it cannot hold. Pass that again.", stacklevel=2)
        self.refuse_other_data(state_dict, training=not evaluates)

    @classmethod
    def load_from_checkpoint(cls, *arguments: Any, **keywords: Any) -> Any:
        takes_old_name = "class_names" in inspect.signature(cls.__init__).parameters  # as an argument of its own
        upgrade = dict if takes_old_name else upgraded_arguments
        with upgrading_arguments(upgrade), after_loading(DataModule.follow_checkpoint):
            return super().load_from_checkpoint(*arguments, **keywords)

    def teardown(self, stage: str | None = None) -> None:
        self.running.close()
        self.residency.release()

    def on_exception(self, exception: BaseException) -> None:
        advice = self.residency.advice() if isinstance(exception, torch.OutOfMemoryError) else None
        if advice:
            exception.add_note(advice)
        DataModule.teardown(self)

    @property
    def hparams_initial(self) -> Any:
        """What Lightning logs beside the model's hyperparameters, where it refuses two values for one name."""
        return {name: value for name, value in super().hparams_initial.items() if value is not None}

    # For checkpoints

    def describe_batches(self) -> dict[str, Any]:
        """What trained weights depend on, as plain values. A loaded checkpoint's are compared with them."""
        settings = {name: self.hparams[name] for name in self.batch_settings if name in self.hparams}
        selection = self.selection
        chosen = {name: selection.settings().get(name) for name in ("fold", "stratify", "group_by")}
        classes = self.numbering.used or self.numbering.saved
        if classes:
            settings["classes"] = list(classes)
        return (chosen if selection.held_out else {}) | settings

    def describe_unsaved(self) -> dict[str, Any]:
        """The names of the arguments that a checkpoint cannot hold."""
        return {"unsaved": self._unsaved_names} if self._unsaved_names else {}

    def note_held_out(self) -> None:
        """Notes the held-out samples as training begins, so that saving a checkpoint reads no data."""
        with self._access.in_force(self.cache_dir):
            self.open_splits.note_held_out()

    # Handing the arguments to the engine, whose objects never call back

    def _seeded(self, argument: str, given: Any) -> SeededTransform | None:
        return None if given is None else SeededTransform(Transform(argument, given), self.split_seed)

    def _stored_split(self, split: str) -> Split:
        missing = self.open_splits.missing(split)
        if missing:
            with self._access.in_force(self.cache_dir):
                self._open(missing)
        if not self.fitting_trainer:  # which sees to it when training begins
            self.open_splits.refuse_if_lost(split)
        return self.open_splits.stored(split)

    def _open(self, split: str) -> None:
        found = self.found(split)
        unread = {} if found is None else found.unread
        report_unread(split, unread, skip=self.on_error == "skip")
        evaluated = np.empty(0, np.int64)
        if found is not None and split == "train":
            evaluated = evaluated_rows(found, self.evaluated_samples())
            self.open_splits.rules |= found.rules
        if self.schema is not None:
            self._prepare_records(split)
        dataset = self.open_split(split)
        if self.bucketing.is_on:
            dataset.pad_to_longest()
        with self.open_splits.add(split, dataset, self.workers, evaluated):
            self.finish_dataset(dataset, role_of(split))  # which may take statistics from these very samples
        if unread:
            self.skipped[split] |= unread
        self._tell_transforms(dataset, split)

    def _prepare_records(self, split: str) -> None:
        """Refuses flawed records, and notes the rules that decide which samples are trained on."""
        records = self.records(split)
        refuse_flaws(split, records.flaws, len(records), skip=self.on_error == "skip")
        if not self._groups_copies:
            records.copies = None
        if split == "train":
            self.open_splits.rules |= records.rules
            if self.selection.held_out and records.copies is not None:
                self.open_splits.rules.add("copies")

    def _tell_transforms(self, dataset: BatchDataset, split: str) -> None:
        """Tells the transforms which keys follow the image, and whether a second axis counts views.

        Evaluation may be a share of `train`.
        """
        if self.training_transform and split == "train" and dataset.image_keys(True):
            self.training_transform.transform.image_keys = dataset.image_keys(True)
        evaluated = dataset.image_keys(False)
        if self.evaluation_transform and evaluated and evaluated.targets:
            self.evaluation_transform.transform.image_keys = evaluated

    def _refuse_unused(self, **arguments: Any) -> None:
        with_schema = ("splits", "columns", "classes", "unknown_classes") if self.schema else ()
        for name, value in arguments.items():
            if value is not None and name not in (*self.reading_arguments, *with_schema):
                raise ConfigError(f"{name} means nothing to {type(self).__name__}. Leave it unset.")
