"""The part of a DataModule that gives a checkpoint the meaning of its data, and takes it from one."""

import warnings
from collections.abc import Mapping
from typing import Any

from feedline.datamodule.reading import ListsSources
from feedline.datasets.split import Split
from feedline.errors import ConfigError
from feedline.layouts.classes import LabelForm
from feedline.layouts.vocabulary import Vocabulary
from feedline.lightning_internals.checkpoints import loader_states
from feedline.util.hparams import describe_changes

State = Mapping[str, Any]

_OF_HOLDING_OUT = ("val_fraction", "test_fraction", "split_seed", "fold", "stratify", "group_by")
_WEIGHTS_ALONE = (
    "To use its weights on other batches, take them with the model's load_from_checkpoint, and no ckpt_path."
)
_CHANGE_VALUES = {"train": ("transform", "augment"), "evaluation": ("eval_transform", "collate_fn")}
"""The arguments that no checkpoint can hold, and without which batches would have the same keys and other values."""


class KeepsMeaning(ListsSources):
    """Classes, statistics, preprocessing and held-out samples are those of the checkpoint, once one is loaded."""

    fixed_settings: tuple[str, ...] = ()
    """Those of `describe_batches` that the weights depend on unseen. One that contradicts a checkpoint is refused."""
    adjustable_settings: tuple[str, ...] = ()
    """Those that may be asked for anew, as a larger crop. Both kinds are the checkpoint's where they are not given."""

    _named: dict[str, Any]
    _taken: Mapping[str, Any] = {}
    _engine_attributes: frozenset[str]
    _checkpoint: State | None = None
    """The data state that was loaded. Empty for a checkpoint that has none."""

    def __new__(cls, *_: Any, **keywords: Any) -> Any:
        data = super().__new__(cls)
        data._named = keywords  # which tells an argument that is left out from one that is given as its default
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
        if self._checkpoint is None:
            return train
        stream = self._checkpoint.get("stream", {})
        if not stream.get("data"):
            warnings.warn(
                f"The checkpoint holds no statistics for {needed_by}, and does not tell its data. They are computed "
                "from train, which is right only if that is what it was trained on.",
                stacklevel=1,
            )
        elif stream["data"] != train.dataset.fingerprint() or self._holds_out_otherwise(stream):
            raise ConfigError(
                f"The checkpoint holds no statistics for {needed_by}, and train is not what it was trained on. Give "
                f"that data, with the same holding out. {_WEIGHTS_ALONE}"
            )
        return train

    # Saving

    def meaning(self) -> dict[str, Any]:
        """The part of `state_dict` that says what batches mean. It reads no data."""
        held_out = self.open_splits.held_out
        state = {"kind": self._kind().__qualname__, "settings": self.describe_batches()}
        return state | self.numbering.state_dict() | ({"held_out": held_out} if held_out else {}) | self.learned()

    # Loading

    def follow_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the meaning from a whole checkpoint, also from one that a subclass or a bare loader was trained with."""
        names = [each.__qualname__ for each in type(self).__mro__]
        states = {key: each for key, each in checkpoint.items() if isinstance(each, Mapping) and "settings" in each}
        related = (each for key, each in states.items() if key in names or each.get("kind") in names)
        state = states.get(names[0]) or next(related, None)
        if state is None:
            parts = [part for each in states.values() for part in each.get("modules", ())]
            state = self.own_state_among(parts)
        if state is None:
            streams = [each["stream"] for each in (*states.values(), *loader_states(checkpoint)) if "stream" in each]
            state = {"stream": streams[0]} if len(streams) == 1 else {}
        self.take_meaning(state)

    def own_state_among(self, states: list[State]) -> State | None:
        """Of a mixture's modules: that of the only one of this kind, or else of the one with this training source."""
        states = [each for each in states if each.get("kind") == self._kind().__qualname__]
        if len(states) > 1:
            states = [each for each in states if each["train"] and each["train"] == self.hparams.get("train")]
        return states[0] if len(states) == 1 else None

    def take_meaning(self, state: State) -> bool:
        """True if the open splits meant something else, and have been closed."""
        saved = dict(state.get("settings", {}))
        self._checkpoint = state
        changes = [
            self._take_settings(saved),
            self._take_classes(saved.get("classes"), state.get("label_form")),
            self.take_learned(state),
            self._take_held_out(state),
        ]
        self._refuse_contradictions_of(saved)
        if any(changes):
            self.close_splits()
        return any(changes)

    def warn_of_other_settings(self, saved: State) -> None:
        """Of those that are neither fixed nor asked for anew, such as a subclass's own."""
        asked = self._named.keys() & set(self.adjustable_settings)
        settled = {"classes", "characters", *_OF_HOLDING_OUT, *self.fixed_settings, *asked}
        now = {name: value for name, value in self.describe_batches().items() if name not in settled}
        changes = describe_changes(saved, now)
        if changes:
            message = f"The checkpoint was trained on other batches than this DataModule makes: {changes}."
            warnings.warn(message, stacklevel=1)

    def refuse_lost_arguments(self, use: str) -> None:
        """Before a loader is made for "train" or "evaluation"."""
        unsaved = (self._checkpoint or {}).get("unsaved", ())
        for name in _CHANGE_VALUES[use]:
            if name in unsaved and name not in self._named and self.hparams.get(name, "given") is None:
                raise ConfigError(
                    f"The checkpoint was made with {name}, which it cannot hold. Pass that again, or {name}=None to do "
                    "without."
                )

    def _kind(self) -> type:
        """The source that this class is, or is a preset or a subclass of."""
        sources = [each for each in type(self).__mro__ if issubclass(each, KeepsMeaning)]
        return sources[-3] if len(sources) > 2 else type(self)  # before DataModule and this class

    def _differing(self, names: tuple[str, ...], saved: State) -> list[str]:
        now = self.describe_batches()
        shared = [name for name in names if name in saved and name in now]
        return [name for name in shared if not self._agrees(name, saved, now)]

    def _take_settings(self, saved: State) -> bool:
        """Those that were not given, by way of a twin that is built with them."""
        differing = self._differing((*self.fixed_settings, *self.adjustable_settings), saved)
        taken = {name: saved[name] for name in differing if name not in self._named}
        # A subclass's constructor may do anything, and a loader of the user's own loop keeps what it was made with.
        is_known = type(self).__init__.__module__.startswith("feedline.")
        if not taken or not is_known or (self.open_splits.opened and self.running_trainer is None):
            return False
        self._taken = {**self._taken, **taken}
        twin = type(self)(**self._named, **self._taken)
        vars(self).update({name: value for name, value in vars(twin).items() if name not in self._engine_attributes})
        self.hparams.update(taken)
        return True

    def _refuse_contradictions_of(self, saved: State) -> None:
        differing = self._differing(self.fixed_settings, saved)
        if differing:
            changes = describe_changes({name: saved[name] for name in differing}, self.describe_batches())
            raise ConfigError(
                f"The checkpoint was trained on other batches than this DataModule makes: {changes}. Give its own "
                f"values. {_WEIGHTS_ALONE}"
            )

    def _take_classes(self, saved: list[str] | None, form: dict[str, bool] | None) -> bool:
        if self.schema is None or not saved:
            return False
        numbering = self.numbering
        before = numbering.used or numbering.given, numbering.form
        numbering.saved = saved
        if form is not None:
            numbering.form = LabelForm(**form)
        if numbering.given not in (None, saved) and before[0] != saved:
            warnings.warn(f"The checkpoint's classes {Vocabulary(saved)} are used, and not those given.", stacklevel=1)
        return before != (saved, numbering.form)

    def _take_held_out(self, state: State) -> bool:
        """A resume needs none of this, as it is refused if any training sample has changed."""
        stream = state.get("stream", {})
        if self.fitting_trainer or not self.selection.held_out or "samples" not in stream:
            return False
        given = {name: value for name, value in self._holding_out().items() if name in self._named}
        contradictions = describe_changes(_with_unset(stream), given)
        if "held_out" not in state and not contradictions:  # all that version 0.2 tells is its settings and its data
            contradictions = self._holds_out_otherwise(stream)
        return self.open_splits.follow(state.get("held_out"), stream, contradictions)

    def _holding_out(self) -> dict[str, Any]:
        """As `describe_stream` gives them."""
        selection = self.selection
        return {name: selection.settings().get(name) for name in ("fold", "stratify", "group_by")} | {
            "val_fraction": selection.fractions.get("val"),
            "test_fraction": selection.fractions.get("test"),
            "split_seed": self.open_splits.split_seed if selection.held_out else None,
        }

    def _holds_out_otherwise(self, stream: State) -> str:
        """How, or nothing."""
        if not self.selection.held_out and not any(map(stream.get, ("val_fraction", "test_fraction", "fold"))):
            return ""
        return describe_changes(_with_unset(stream), self._holding_out())


def _with_unset(stream: State) -> State:
    return {**dict.fromkeys(_OF_HOLDING_OUT), **stream}
