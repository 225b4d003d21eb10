"""The part of a DataModule that gives a checkpoint the meaning of its data, and takes it from one."""

import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from feedline.datamodule.arguments import chosen_names, defaults_of
from feedline.datamodule.reading import ListsSources
from feedline.datamodule.states import State, state_for
from feedline.datasets.held_out import SETTINGS, other_settings
from feedline.datasets.sources import role_of
from feedline.datasets.split import Split
from feedline.errors import ConfigError
from feedline.layouts.classes import LabelForm
from feedline.layouts.vocabulary import Vocabulary
from feedline.lightning_internals.checkpoints import Checkpoint
from feedline.util.hparams import describe_changes

_ENGINE = ("feedline.datamodule.", "feedline.serving.")
_WEIGHTS_ALONE = (
    "To use its weights on other batches, take them with the model's load_from_checkpoint, and no ckpt_path."
)
CHANGE_VALUES = {"train": ("transform", "augment"), "evaluation": ("eval_transform", "eval_augment", "collate_fn")}
"""The arguments that no checkpoint can hold, and without which batches would have the same keys and other values."""


class KeepsMeaning(ListsSources):
    """Classes, statistics, preprocessing and held-out samples are those of the checkpoint, once one is loaded."""

    fixed_settings: tuple[str, ...] = ()
    """The settings of `describe_batches` that the weights depend on unseen. One that contradicts a checkpoint is
    refused."""
    adjustable_settings: tuple[str, ...] = ()
    """The settings that may be asked for anew, as a larger crop. Both kinds are the checkpoint's where they are not
    given."""
    earlier_defaults: Mapping[str, Any] = {}
    """For each argument whose default changes batches, the value that keeps those of a checkpoint from before it.

    Such an argument is kept in `_changed_defaults`, and read when a split is opened. Unless it is given, it follows a
    checkpoint, in a subclass with any constructor too. A changed behaviour that no argument sets may be listed too.
    """

    learns_from_training: str | None = None
    """The argument whose statistics have been taken from the training samples, if any have."""
    _chosen: frozenset[str]
    """The arguments that the user has given, even if as their defaults."""
    constructor: Callable[..., Any] | None
    """What builds a twin. None for a class with a constructor of the user's own, which may do anything."""
    _engine_attributes: frozenset[str]
    """The attributes that `DataModule.__init__` sets. The others are the source's."""
    _taken: Mapping[str, Any] = {}
    """The settings that come from a checkpoint."""
    _own_values: Mapping[str, Any] | None = None
    """The arguments of `earlier_defaults` as the constructor has set them, once a checkpoint has been followed."""
    _is_borrowed = False
    """Whether the checkpoint was only given to a run, so that a later `fit` must not go on with its meaning."""

    def __new__(cls, *_: Any, **keywords: Any) -> Any:
        data = super().__new__(cls)
        data._chosen = chosen_names(cls, keywords)
        data.constructor = partial(cls, **keywords) if cls.__init__.__module__.startswith("feedline.") else None
        return data

    # What a source writes

    def describe_batches(self) -> dict[str, Any]:
        raise NotImplementedError

    def whole_training_split(self) -> Split:
        raise NotImplementedError

    def learned(self) -> dict[str, Any]:
        """What the training data has decided, such as statistics, as plain values and tensors for a checkpoint."""
        return {}

    def take_learned(self, state: State) -> bool:
        """Follow what `learned` has put into a checkpoint's state. True if open splits must be opened again."""
        return False

    def refuse_other_data(self, state: State, *, training: bool) -> None:
        """Refuses a `train` that is not the checkpoint's, in a source where a fingerprint cannot tell."""

    def _changed_defaults(self) -> dict[str, Any]:
        """The dict in which the values of `earlier_defaults` are kept and changed. By default they are attributes."""
        return vars(self)

    def _agrees(self, name: str, saved: State, now: State) -> bool:
        """Whether a setting gives the batches that a checkpoint's did, which another spelling may too."""
        return saved[name] == now[name]

    def split_for_statistics(self, needed_by: str) -> Split:
        """`whole_training_split()`, unless its statistics might not be those that a loaded checkpoint trained with."""
        if not self.sources.splits("train"):
            raise ConfigError(
                f"{needed_by} needs training's statistics. Set train, or load a checkpoint that has them."
            )
        train = self.whole_training_split()
        self.learns_from_training = needed_by
        if self._checkpoint is None:
            return train
        stream = self._checkpoint.get("stream", {})
        if not stream.get("data"):
            warnings.warn(
                f"The checkpoint holds no statistics for {needed_by}, and does not tell its data. They are computed "
                "from train, which is right only if that is what it was trained on.",
                stacklevel=1,
            )
        elif stream["data"] != train.dataset.fingerprint() or self._other_holding_out(stream):
            raise ConfigError(
                f"The checkpoint holds no statistics for {needed_by}, and train is not what it was trained on. Give "
                f"that data, with the same holding out. {_WEIGHTS_ALONE}"
            )
        return train

    # Saving

    def meaning(self) -> dict[str, Any]:
        """The part of `state_dict` that says what batches mean. It reads no data."""
        held_out = self.open_splits.held_out
        settings = self.describe_batches() | {name: self._changed_defaults()[name] for name in self.earlier_defaults}
        state = {"kind": self.kind(), "settings": settings, "splits": dict(self._split_names)}
        state["columns"] = {**self._trained_columns, **self.columns}
        return state | self.numbering.state_dict() | ({"held_out": held_out} if held_out else {}) | self.learned()

    @classmethod
    def kind(cls) -> str:
        """The name of the source that this class is, or is a preset or a subclass of."""
        modules = (each for each in reversed(cls.__mro__) if issubclass(each, KeepsMeaning))
        sources = (each for each in modules if not each.__module__.startswith(_ENGINE))
        return next(sources, cls).__qualname__

    # Loading

    def follow_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """`take_meaning` from a whole checkpoint, whatever has written it."""
        return self.take_meaning(state_for(checkpoint, type(self), self.kind(), self.hparams.get("train")))

    def borrow_meaning(self, checkpoint: Checkpoint) -> None:
        self._is_borrowed |= self._checkpoint is None
        self.follow_checkpoint(checkpoint)

    def drop_borrowed_meaning(self) -> None:
        if self._is_borrowed:
            self.drop_meaning()

    def drop_meaning(self) -> None:
        self._checkpoint, self._is_borrowed, self._trained_columns = None, False, {}
        self.numbering.saved = self.numbering.form = None
        self.open_splits.forget_checkpoint()
        self._rebuild({})
        self._take_changed_defaults({})
        self.close_splits()

    def take_meaning(self, state: State) -> bool:
        """True if the open splits meant something else, and have been closed."""
        saved = dict(state.get("settings", {}))
        self._checkpoint = state
        changes = [
            self._take_columns(state.get("columns", {})),
            self._take_settings(saved),
            self._take_changed_defaults(saved),
            self._take_classes(saved.get("classes"), state.get("label_form")),
            self.take_learned(state),
            self._take_held_out(state),
        ]
        self._refuse_contradictions_of(saved)
        if any(changes):
            self.close_splits()
        return any(changes)

    def warn_of_other_settings(self) -> None:
        """Warns of differing settings that are neither fixed nor asked for anew, such as a subclass's own."""
        saved = (self._checkpoint or {}).get("settings", {})
        asked = self._chosen & set(self.adjustable_settings)
        settled = {"classes", "characters", *SETTINGS, *self.fixed_settings, *asked}
        now = {name: value for name, value in self.describe_batches().items() if name not in settled}
        changes = describe_changes(saved, now)
        if changes:
            message = f"The checkpoint was trained on other batches than this DataModule makes: {changes}."
            warnings.warn(message, stacklevel=1)

    def refuse_lost_arguments(self, use: str) -> None:
        """Refuses a loader for "train" or "evaluation" that lacks an argument which the checkpoint could not hold."""
        unsaved = (self._checkpoint or {}).get("unsaved", ())
        for name in CHANGE_VALUES[use]:
            if name in unsaved and name not in self._chosen and self.hparams.get(name, "given") is None:
                raise ConfigError(
                    f"The checkpoint was made with {name}, which it cannot hold. Pass that again, or {name}=None to do "
                    "without."
                )

    def refuse_other_fold(self, split: str) -> None:
        """Refuses to evaluate on a named split that the checkpoint was trained on."""
        saved = (self._checkpoint or {}).get("splits", {})
        name = self.split_choice(split).name
        if saved.get("train", "") is not None or name is None or name in map(str, saved.values()):
            return
        if (
            self.sources.splits("train")
            and split in self.sources.evaluated()
            and self.sources.is_training_source(split)
        ):
            raise ConfigError(f"The checkpoint was trained on the split {name!r}, as it had splits={saved}. Use those.")

    def refuse_other_numbers(self, split: str) -> None:
        """Refuses labels without names, where a mixture's checkpoint gives this module's classes other numbers."""
        if not (self._checkpoint or {}).get("renumbered") or role_of(split) == "predict":
            return
        labels = getattr(self.found("train" if split in self.selection.held_out else split), "labels", None)
        if labels is None or labels.vocabulary is None:
            raise ConfigError(
                f"The checkpoint is of a mixture, which has numbered this module's classes anew, and '{split}' does "
                "not store their names. Give this module to a CombinedDataModule."
            )

    def _differing(self, names: tuple[str, ...], saved: State) -> list[str]:
        now = self.describe_batches()
        shared = [name for name in names if name in saved and name in now]
        return [name for name in shared if not self._agrees(name, saved, now)]

    def _take_settings(self, saved: State) -> bool:
        """Takes the checkpoint's settings for those that were not given, and says whether any changed."""
        differing = self._differing((*self.fixed_settings, *self.adjustable_settings), saved)
        taken = {name: saved[name] for name in differing if name not in self._chosen}
        # A loader of the user's own loop would keep what it was made with.
        if not taken or self.constructor is None or (self.open_splits.opened and self.running_trainer is None):
            return False
        rank_zero_info(f"The DataModule takes {taken} from the checkpoint.")
        self._rebuild({**self._taken, **taken})
        return True

    def _take_changed_defaults(self, saved: State) -> bool:
        """Takes the earlier defaults for arguments that were not given, if the checkpoint is from before them."""
        before = {name: self._changed_defaults()[name] for name in self.earlier_defaults}
        own = self._own_values = self._own_values or before
        source = next(each for each in type(self).__mro__ if "earlier_defaults" in vars(each))
        defaults = {**own, **defaults_of(source)}
        # A subclass may have an argument of the same name, and of another meaning.
        ours = [name for name in own if self.hparams.get(name, before[name]) in (before[name], own[name])]
        given = self._chosen.intersection(ours)
        free = [name for name in own if saved and name not in given and own[name] == defaults[name]]
        values = {**own, **{name: saved.get(name, self.earlier_defaults[name]) for name in free}}
        changed = {name: value for name, value in values.items() if value != before[name]}
        if changed and saved:
            rank_zero_info(f"The DataModule takes {changed} from the checkpoint.")
        self._changed_defaults().update(changed)
        self.hparams.update({name: values[name] for name in ours if name in self.hparams})
        return bool(changed)

    def _rebuild(self, taken: dict[str, Any]) -> None:
        """Set the source's own attributes as its constructor would with these arguments too."""
        if self.constructor is None:
            return
        twin = self.constructor(**taken)
        vars(self).update({name: value for name, value in vars(twin).items() if name not in self._engine_attributes})
        self.hparams.update({name: twin.hparams[name] for name in (*self._taken, *taken)})
        self._taken = taken

    def _take_columns(self, saved: State) -> bool:
        before = self._trained_columns
        self._trained_columns = {key: name for key, name in saved.items() if isinstance(name, str)}
        return any(key not in self.columns and before.get(key) != name for key, name in self._trained_columns.items())

    def _refuse_contradictions_of(self, saved: State) -> None:
        differing = self._differing(self.fixed_settings, saved)
        if differing:
            changes = describe_changes({name: saved[name] for name in differing}, self.describe_batches())
            raise ConfigError(
                f"The checkpoint was trained on other batches than this DataModule makes: {changes}. Give its own "
                f"values. {_WEIGHTS_ALONE}"
            )

    def _take_classes(self, saved: list[str] | None, form: dict[str, bool] | None) -> bool:
        numbering = self.numbering
        if self.schema is None or not (saved or form):
            return False
        before = numbering.used or numbering.given, numbering.form
        numbering.saved = saved
        if form is not None:
            numbering.form = LabelForm(**form)
        if saved and numbering.given not in (None, saved) and before[0] != saved:
            warnings.warn(f"The checkpoint's classes {Vocabulary(saved)} are used, and not those given.", stacklevel=1)
        return before != (saved or before[0], numbering.form)

    def _take_held_out(self, state: State) -> bool:
        stream = state.get("stream", {})
        if not self.selection.held_out or "samples" not in stream:
            return False
        # All that version 0.2 tells is its settings and its data, so there, those that are left out count too.
        contradictions = self._other_holding_out(stream, self._chosen if "held_out" in state else SETTINGS)
        return self.open_splits.follow(state.get("held_out"), stream, contradictions)

    def _other_holding_out(self, stream: State, among: Collection[str] = SETTINGS) -> str:
        return other_settings(stream, self.selection, self.open_splits.split_seed, among)
