"""The base of every Feedline DataModule: order, sharding, resume and the common arguments."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.parsing import collect_init_args

from feedline.dataset import Batch, BatchDataset, collate
from feedline.datasets.sources import ROLES, Sources, name_of
from feedline.datasets.split import Split
from feedline.datasets.splits import SplitTable
from feedline.delivery.loader_factory import evaluation_loaders, training_loader
from feedline.delivery.loaders import EvaluationLoader, Feeder, Running, TrainingLoader, select_tuple
from feedline.delivery.residency import Residency
from feedline.delivery.routes import build_batch
from feedline.delivery.workers import Threads, Workers
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.media import Media
from feedline.previews.sheets import preview_anything
from feedline.sampling.cursor import Cursor
from feedline.sampling.order import TrainingOrder, evaluation_batches
from feedline.sampling.ranks import Ranks, current_ranks, default_workers
from feedline.util.arguments import (
    describe_changes,
    one_of,
    optional_device,
    optional_fraction,
    optional_whole_number,
    plain_arguments,
    whole_number,
)

_ROLES_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class DataModule(LightningDataModule):
    """Serves any `BatchDataset` to a Trainer. A source subclasses it and writes `open_dataset`.

    Args:
        train: The training source.
        val: The validation source, or {name: source} for several.
        test: The test source, or {name: source}.
        predict: The prediction source, or {name: source}.
        val_fraction: Hold this share of `train` out for validation, in place of `val`.
        test_fraction: Hold a further share out, in place of `test`.
        split_seed: Fixes which samples are held out, and any draws in evaluation.
        batch_size: Training samples a step, per rank.
        eval_batch_size: Samples a batch outside training. By default `batch_size`.
        drop_last: Leave out the short last batch of each training pass.
        seed: Fixes the order and augmentation. None follows `seed_everything`, else 0, and is
            restored on resume.
        shuffle: Take each training pass in a new order.
        replacement: Draw training samples independently, so that a pass may repeat some.
        steps_per_epoch: Batches in an epoch of the endless training stream. By default one pass.
        overfit: Indices of training samples. Training repeats only these, and they replace every
            validation and test set.
        num_workers: Builders working ahead; 0 builds in the caller. By default from this rank's cores.
        cache_dir: Where a source that keeps a cache puts it.
        on_error: "skip" checks every record in `setup` and leaves the damaged out, with a warning.
        transform: Called as `transform(batch, generator)` on each training batch; returns the batch.
        as_tuple: Keys to yield as a tuple, for models written as `x, y = batch`.
        device: Where loaders deliver batches. By default the Trainer's GPU if it has one, else the CPU.
    """

    batch_settings: tuple[str, ...] = ("val_fraction", "test_fraction", "split_seed")
    """The arguments that `describe_batches` reports."""

    mask_key: str | None = None
    """Where batches are padded, the key of a mask that is True on real steps."""
    pad_value: float = 0
    resident: bool | str = False
    """An argument of the sources whose datasets have a `device_builder`."""

    def __init__(
        self,
        *,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        split_seed: int = 0,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        shuffle: bool = True,
        replacement: bool = False,
        steps_per_epoch: int | None = None,
        overfit: Sequence[int] | None = None,
        num_workers: int | None = None,
        cache_dir: str | os.PathLike | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        transform: Callable[..., Any] | None = None,
        as_tuple: Sequence[str] | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        self.val_fraction = optional_fraction("val_fraction", val_fraction)
        self.test_fraction = optional_fraction("test_fraction", test_fraction)
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        held_out = {role: fraction for role, fraction in fractions.items() if fraction}
        if isinstance(as_tuple, str):
            raise ConfigError(f"as_tuple takes a list of keys, such as ['image', 'label'], not {as_tuple!r}.")
        sources = {"train": train, "val": val, "test": test, "predict": predict}
        self.sources = Sources(sources, held_out=held_out)
        self.split_seed = whole_number("split_seed", split_seed)
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        self.eval_batch_size = optional_whole_number("eval_batch_size", eval_batch_size, minimum=1)
        self.drop_last = bool(drop_last)
        self._given_seed = optional_whole_number("seed", seed)
        self.shuffle = bool(shuffle)
        self.replacement = bool(replacement)
        self.steps_per_epoch = optional_whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
        self.overfit = None if overfit is None else np.atleast_1d(overfit).tolist()
        self.num_workers = optional_whole_number("num_workers", num_workers, minimum=0)
        self.cache_dir = cache_dir
        self.on_error = one_of("on_error", on_error, ("raise", "skip"))
        self.transform = transform
        self.as_tuple = None if as_tuple is None else tuple(as_tuple)
        self.device = optional_device(device)
        self.residency = Residency()

        self._splits = SplitTable(
            sources=self.sources,
            held_out=held_out,
            split_seed=self.split_seed,
            overfit=self.overfit,
            skip_damaged=on_error == "skip",
        )
        self.skipped = self._splits.skipped
        """Under `on_error="skip"`, each source's damaged records: {split: {stored position: reason}}."""
        self.cursor = Cursor()
        self.feeder: Feeder | None = None
        self.running = Running()

        # Not save_hyperparameters: it copies and stores objects that a weights-only load refuses.
        arguments: dict[str, Any] = {}
        for given in collect_init_args(inspect.currentframe(), [], classes=(DataModule,)):  # type: ignore[arg-type]
            arguments.update(given)
        self.hparams.update(plain_arguments(arguments))
        self.leave_unsaved("device")  # a checkpoint must load on any machine

    # What a source writes

    def open_dataset(self, source: Any) -> BatchDataset:
        """Open one source, as given in `train`, `val`, `test` or `predict`."""
        raise NotImplementedError(f"{type(self).__name__} must define open_dataset(source).")

    def open_split(self, split: str) -> BatchDataset:
        """Write this instead where opening depends on the split."""
        return self.open_dataset(self.sources[split])

    def finish_dataset(self, dataset: Any, role: str) -> None:
        """Complete an opened dataset with what depends on `whole_training_split()`, such as statistics."""

    @property
    def collate_fn(self) -> Callable[..., Any]:
        """Joins the samples of `dataset()` into the batch that `batch()` gives."""
        return collate

    def preview(self, batch: Any) -> dict[str, Media]:
        """Media that show a batch of this module."""
        return preview_anything(batch)

    def leave_unsaved(self, *arguments: str) -> None:
        """Keep arguments out of checkpoints, such as those that a subclass derives from its own."""
        for name in arguments:
            self.hparams.pop(name, None)

    def make_workers(self, build: Callable[[Any], Any]) -> Workers:
        return Threads(build, self.workers)

    # Looking at the data

    @property
    def passes(self) -> float:
        """How many times training has been through its data, over all ranks and resumes."""
        return self.cursor.position / self.training_order().size

    @property
    def seed(self) -> int:
        """The seed in force."""
        if self._given_seed is not None:
            return self._given_seed
        if self.cursor.stream is not None:
            return self.cursor.stream["seed"]
        return int(os.environ.get("PL_GLOBAL_SEED", 0))

    @property
    def workers(self) -> int:
        """The number of builders in force."""
        return default_workers(self.running_trainer) if self.num_workers is None else self.num_workers

    @property
    def delivery_device(self) -> torch.device:
        """The GPU that batches are for, or else the CPU."""
        trainer = self.running_trainer
        device = self.device or (trainer and trainer.strategy.root_device)
        if not device or device.type != "cuda":
            return torch.device("cpu")
        return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())

    def split_names(self, role: str) -> list[str]:
        """The names of the "val", "test" or "predict" sets, in `dataloader_idx` order."""
        return [name_of(split) for split in self.sources.splits(one_of("role", role, ROLES))]

    def dataset(self, split: str) -> Split:
        """The unaugmented samples of "train", "val", "test", "predict" or, say, "val/<name>"."""
        return self._splits.served(split, self)

    def whole_training_split(self) -> Split:
        """The training samples to take statistics from: none held out, and whatever `overfit` says."""
        return self._splits.stored("train", self)

    def opened_datasets(self) -> list[Any]:
        """At least one, for what they all share or must agree on."""
        if not self._splits.opened:
            self.setup()
        return [split.dataset for split in self._splits.opened.values()]

    def batch(
        self, split: str, indices: Sequence[int] | np.ndarray, augment: bool = False, *, pass_number: int = 0
    ) -> Batch:
        """The batch of these samples of `dataset(split)`.

        With `augment`, it is augmented and transformed like a training batch. The draws follow from
        the seed and `pass_number`, so vary that to get new ones.
        """
        samples = self.dataset(split)
        checked = samples.checked(indices)
        if not augment:
            return samples.build(checked)
        draws = Draws(self.seed, whole_number("pass_number", pass_number, minimum=0), np.arange(len(checked)))
        return build_batch(samples, self.transform, (checked, draws))

    # For callbacks

    def deliver(self, batch: Batch, *, training: bool = False) -> Any:
        """The batch in the form that the model takes."""
        if self.feeder is not None and not training:
            batch = self.feeder.for_evaluation(batch)
        return batch if self.as_tuple is None else select_tuple(batch, self.as_tuple)

    def fresh_batches(self) -> Iterator[Batch]:
        """The endless training stream from the cursor on, for a feeder to draw on at its own rate."""
        self.cursor.enter(self.describe_stream())  # now, as a full buffer may not ask for a while
        return self.running.add(self.train_dataloader().endless())

    # Lightning's hooks

    def setup(self, stage: str | None = None) -> None:
        """Open the sources of a stage ("fit", "validate", "test" or "predict"), or all of them."""
        trainer = self.fitting_trainer
        if stage == "fit" and trainer is not None and trainer.global_step == 0:
            self.cursor = Cursor()  # a checkpoint, if there is one, is loaded after this
        for role in ROLES if stage is None else _ROLES_OF_STAGE[one_of("stage", stage, _ROLES_OF_STAGE)]:
            for split in self.sources.splits(role):
                self.dataset(split)

    def train_dataloader(self) -> TrainingLoader:
        return training_loader(self)

    def val_dataloader(self) -> EvaluationLoader | list[EvaluationLoader]:
        if self.fitting_trainer and not self.sources.splits("val"):
            return []
        return evaluation_loaders(self, "val")

    def test_dataloader(self) -> EvaluationLoader | list[EvaluationLoader]:
        return evaluation_loaders(self, "test")

    def predict_dataloader(self) -> EvaluationLoader | list[EvaluationLoader]:
        return evaluation_loaders(self, "predict")

    def state_dict(self) -> dict[str, Any]:
        return self.cursor.state_dict() | {"settings": self.describe_batches()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.cursor.load_state_dict(state_dict)
        if changes := describe_changes(state_dict["settings"], self.describe_batches()):
            warnings.warn(
                f"The checkpoint was trained on other batches than this DataModule makes: {changes}.", stacklevel=2
            )

    def teardown(self, stage: str | None = None) -> None:
        self.running.close()
        self.residency.release()

    def on_exception(self, exception: BaseException) -> None:
        DataModule.teardown(self)

    # Order

    def training_order(self) -> TrainingOrder:
        return TrainingOrder(
            size=len(self.dataset("train")),
            batch_size=self.batch_size,
            seed=self.seed,
            shuffle=self.shuffle,
            replacement=self.replacement,
            drop_last=self.drop_last,
            ranks=current_ranks(self.running_trainer),
        )

    def evaluation_order(self, split: str, ranks: Ranks) -> Sequence[range]:
        return evaluation_batches(len(self.dataset(split)), self.eval_batch_size or self.batch_size, ranks)

    def describe_batches(self) -> dict[str, Any]:
        """What trained weights depend on, as plain values. Loading a checkpoint warns of a change in any."""
        return {name: self.hparams[name] for name in self.batch_settings if name in self.hparams}

    def describe_stream(self) -> dict[str, Any]:
        """What a position counts in. A resume is refused if any of it has changed."""
        train = self.dataset("train")
        return {
            "seed": self.seed,
            "shuffle": self.shuffle,
            "replacement": self.replacement,
            "val_fraction": self.val_fraction,
            "split_seed": self.split_seed if self._splits.held_out else None,
            "test_fraction": self.test_fraction,
            "overfit": self.overfit,
            "samples": len(train),
            "data": train.dataset.fingerprint(),
        }

    @property
    def running_trainer(self) -> Trainer | None:
        """`self.trainer` stays set after a run has ended."""
        trainer = self.trainer
        return trainer if trainer is not None and trainer.state.status == TrainerStatus.RUNNING else None

    @property
    def fitting_trainer(self) -> Trainer | None:
        trainer = self.running_trainer
        return trainer if trainer is not None and trainer.state.fn == TrainerFn.FITTING else None
