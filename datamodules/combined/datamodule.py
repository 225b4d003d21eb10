"""The DataModule that mixes others."""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from lightning.pytorch import Trainer

from feedline.datamodule import DataModule
from feedline.datamodule.by_length import Lengths
from feedline.datamodule.states import State, data_states
from feedline.datamodules.combined.classes import refuse_shared_ids, shared_classes
from feedline.datamodules.combined.corpora import Corpora
from feedline.datamodules.combined.forms import Forms, plain_forms, stored_forms
from feedline.datamodules.combined.members import (
    Member,
    member_for,
    members_of,
    refuse_arguments_of_modules,
    refuse_ignored_arguments,
    sets_of,
)
from feedline.datamodules.combined.opening import Opener
from feedline.datamodules.combined.overlap import refuse_leaking_statistics, refuse_leaks
from feedline.datamodules.combined.preview import preview_mixture
from feedline.datamodules.combined.processor import MixtureProcessor
from feedline.datamodules.combined.shares import Mix, Portion, for_buckets, interleaved, portions_of, weights_within
from feedline.datamodules.combined.states import public_class, rebuilt_modules, refuse_other_places, states_of
from feedline.datasets.sources import ROLES, role_of
from feedline.delivery.workers import WorkerOptions
from feedline.errors import ConfigError
from feedline.layouts.vocabulary import Vocabulary
from feedline.lightning_internals.checkpoints import supplying_arguments
from feedline.media import Media
from feedline.sampling.merged import Merged
from feedline.sampling.samplers import Sampler
from feedline.serving.processor import Processor
from feedline.util.arguments import one_of


class CombinedDataModule(DataModule):
    """Trains on several DataModules at once, each for its share of the samples.

    The modules say what the samples are, with their own augmentation, transforms and statistics. This one says how
    they are ordered and batched.

    A batch holds the modules' keys and `source`, each sample's module number. `index` counts in that module. A key
    that some module lacks is filled, and `<key>_present` (bool [B]) is True for the samples that have it.

    Args:
        modules: {name: module}, of which each is evaluated under its name. Or a list, whose evaluation sets of the
            same name are put end to end.
        mix: {name: share} of the training samples, or a list of shares. They need not add up to 1.
        temperature: Give each module a share in proportion to its size to the power of 1 / temperature.
        mode: Without shares, "concatenate" trains on the corpora end to end. "merge" takes `batch_size` samples from
            each in every step, and an epoch is that of the smallest.
    """

    reading_arguments = ("classes", "unknown_classes")
    _cached = (*DataModule._cached, "_opener", "_portions", "shares", "_longest")

    def __init__(
        self,
        *,
        modules: Sequence[DataModule] | dict[str, DataModule],
        mix: dict[str, float] | list[float] | None = None,
        temperature: float | None = None,
        mode: Literal["concatenate", "merge"] = "concatenate",
        **common: Any,
    ) -> None:
        members = members_of(modules)
        refuse_arguments_of_modules(common, members)
        common |= {role: sets_of(members, role) for role in ROLES}
        super().__init__(**common)
        self.leave_unsaved(*ROLES)
        self.members = members
        self.modules: Any = [member.module for member in members]
        """The modules as they were given: a dict or a list."""
        if isinstance(modules, Mapping):
            self.modules = {member.title: member.module for member in members}
        self.mode = one_of("mode", mode, ("concatenate", "merge"))
        self._mix = Mix.of(mix, temperature, members)
        self._module_streams: list[dict[str, Any]] = [{} for _ in members]
        self._lacked_in_checkpoint: Forms | None = None
        padded = next((member.module for member in members if member.module.mask_key), members[0].module)
        self.mask_key = padded.mask_key
        self.pad_value = padded.pad_value
        self._refuse_contradictions()

    def _refuse_contradictions(self) -> None:
        sharing = self._sharing_argument
        for member in self.members:
            refuse_ignored_arguments(member, has_own_order=self._mix is not None)
        if self._mix and self.mode == "merge":
            raise ConfigError(f"mode='merge' gives all modules the same share, so it cannot be used with {sharing}.")
        if self.mode == "merge" and (self.overfit is not None or self.on_error == "skip"):
            raise ConfigError("Under mode='merge', give overfit and on_error to the modules.")
        if self.mode == "merge" and self.bucketing.is_on:
            raise ConfigError(f"{self.bucketing.argument} cannot be used with mode='merge'. Give equal shares in mix.")
        if self._mix and self.selection.balance == "source":
            raise ConfigError(f"balance='source' and {sharing} both give the modules' shares. Set one.")
        if sharing and self.selection.samples_per_class:
            raise ConfigError(f"samples_per_class takes each class equally often, so it cannot be used with {sharing}.")

    @property
    def _sharing_argument(self) -> str | None:
        """The argument under which each module runs through its own epochs."""
        if self._mix:
            return self._mix.argument
        return "mode='merge'" if self.mode == "merge" else None

    # Batches

    def open_split(self, split: str) -> Corpora:
        corpora = self._opener.corpora(role_of(split), self.sources[split])
        if split == "train":
            refuse_leaks(self.members, holds_out=bool(self.selection.held_out))
            if self.selection.held_out and self._checkpoint is None:
                refuse_leaking_statistics(self.members, next(iter(self.selection.held_out.values())))
        return corpora

    @cached_property
    def _opener(self) -> Opener:
        self.numbering.used = self.classes
        return Opener(
            members=self.members,
            classes=self._class_vocabulary(),
            as_tuple=self.as_tuple,
            workers=self.worker_options(),
            joins_samples=self.batch_size > 1 or self.mode == "merge",
            lacked=self._lacked_in_checkpoint,
        )

    def _class_vocabulary(self) -> Vocabulary | None:
        return shared_classes(self.members, self.numbering)

    @property
    def collate_fn(self) -> Callable[..., Any]:
        ours = [member.module for member in self.members if not member.module.worker_options().isolates]
        return (ours[0] if ours else self.members[0].module).collate_fn

    def worker_options(self) -> WorkerOptions:
        """A wrapped `Dataset` decides how workers start and last."""
        options = super().worker_options()
        for member in self.members:
            own = member.module.worker_options()
            if own.isolates:
                return replace(options, isolates=True, start_method=own.start_method, persistent=own.persistent)
        return options

    def _counts_steps(self) -> bool:
        return any(member.module._counts_steps() for member in self.members)

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        if not isinstance(batch, Mapping) or "source" not in batch:
            return None
        return preview_mixture(batch, self.members, self.classes)

    # Serving

    def processor(self, source: str | int | None = None) -> Processor:
        """Evaluation's preprocessing for the module of this name or number."""
        member = member_for(source, self.members)
        self.refuse_lost_arguments("evaluation")
        if self._checkpoint is None:
            self.setup()
        own_transform = self.processing_arguments()["eval_transform"]
        return MixtureProcessor(member.module.processor(), self._processing_around(member), own_transform)

    def _processing_around(self, member: Member) -> dict[str, Any]:
        """What the mixture adds to a module's batches. It reads no data."""
        return {
            "source": member.number,
            "classes": self.numbering.used or self.numbering.saved,
            "filled": plain_forms(self._lacked or {}),
            "split_seed": self.split_seed,
            "as_tuple": self.as_tuple and list(self.as_tuple),
            "has_transform": self.evaluation_transform is not None,
        }

    # Order

    @cached_property
    def shares(self) -> dict[str, float]:
        """Each module's share of the training samples, by its name or its number as text."""
        train = self.dataset("train")
        titles = [member.title for member in self.members if member.is_trained]
        if self.mode == "merge":
            return dict.fromkeys(titles, 1 / len(titles))
        if self._mix and self.overfit is None:
            return dict(zip(titles, self._mix.shares([len(each.rows) for each in self._portions]), strict=True))
        amounts = self._sizes(self.open_splits.weights(train))
        return dict(zip(titles, (amounts / amounts.sum()).tolist(), strict=True))

    @property
    def module_passes(self) -> dict[str, float]:
        """How many times training has been through each module's samples, by its share."""
        if self.mode == "merge":
            samples_in_a_place = len(self.shares)
        else:
            samples_in_a_place = self.selection.samples_per_class or 1
        drawn = self.cursor.position * samples_in_a_place
        sizes = self._sizes().clip(min=1).tolist()
        return {title: drawn * share / size for (title, share), size in zip(self.shares.items(), sizes, strict=True)}

    def summary_figures(self, trainer: Trainer) -> dict[str, float]:
        if not self.split_names("train"):
            return {}
        shares = {f"share/{title}": share for title, share in self.shares.items()}
        return shares | {f"passes/{title}": passes for title, passes in self.module_passes.items()}

    def _sizes(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The training samples of each module that has a train, or the sum of their weights."""
        train = self.dataset("train")
        corpora: Any = train.dataset
        if train.is_whole and weights is None:
            return np.diff(corpora.starts)
        return np.bincount(corpora.owners(train.all_stored_positions()), weights, minlength=len(corpora.parts))

    @cached_property
    def _portions(self) -> list[Portion]:
        return portions_of(self.dataset("train"), self.members, self._sharing_argument or "")

    def _new_sampler(self) -> Sampler:
        if self.selection.samples_per_class:
            self._refuse_shared_ids()
        if self.mode == "merge":
            return self._merged(super()._new_sampler())
        if self._mix is None or self.overfit is not None:
            return super()._new_sampler()
        train = self.dataset("train")
        shares = list(self.shares.values())
        weights = [weights_within(portion, train, self.open_splits) for portion in self._portions]
        if self.bucketing.is_on:
            return self.ordering.by_blocks(train, for_buckets(self._portions, shares, weights, self.ordering))
        return interleaved(self._portions, shares, weights, self.ordering)

    def _refuse_shared_ids(self) -> None:
        field = str(self.selection.balance)
        if field == "label" and self.numbering.given:
            return
        values = self.field("train", field)
        if field == "label" and self.classes and values.dtype.kind in "iu":
            values = np.array([*self.classes, ""])[values]  # the last is for samples without a label
        refuse_shared_ids(field, values, self.field("train", "source"), self.members)

    def _merged(self, concatenated: Sampler) -> Merged:
        train = self.dataset("train")
        owns = [train.select(np.arange(portion.rows.start, portion.rows.stop)) for portion in self._portions]
        samplers = [self.ordering.sampler(own, self.open_splits.weights(own)) for own in owns]
        return Merged.of(samplers, described=concatenated.describe())

    def _training_lengths(self) -> Lengths:
        return Lengths(self._longest, None)

    @cached_property
    def _longest(self) -> np.ndarray:
        train = self.dataset("train")
        corpora: Any = train.dataset
        for part in corpora.parts:
            Lengths.of(part.split, f"{self.bucketing.argument}, for {part.title},")
        return corpora.longest_in_training(train.all_stored_positions())

    def describe_stream(self) -> dict[str, Any]:
        described = super().describe_stream() | {"mode": self.mode}
        if self._mix:
            described["the modules' shares"] = [float(f"{share:.9g}") for share in self.shares.values()]
        if self.bucketing.is_on:
            described["the digest of the lengths"] = hashlib.blake2b(self._longest.data, digest_size=8).hexdigest()
        for member in self.members:
            if member.is_trained:
                choice = member.module.open_splits.describe_choice()
                described |= {f"{name} of module {member.number}": value for name, value in choice.items()}
        return described

    # Checkpoints

    @classmethod
    def load_from_checkpoint(cls, *arguments: Any, **keywords: Any) -> Any:
        """Loads a mixture, and rebuilds its modules too unless they are given."""
        if "modules" in keywords or "modules" not in inspect.signature(cls.__init__).parameters:
            return super().load_from_checkpoint(*arguments, **keywords)
        with supplying_arguments(lambda checkpoint: {"modules": rebuilt_modules(checkpoint)}):
            return super().load_from_checkpoint(*arguments, **keywords)

    def describe_batches(self) -> dict[str, Any]:
        described = super().describe_batches()
        for member in self.members:
            own = member.module.describe_batches()
            described |= {f"{name} of module {member.number}": value for name, value in own.items()}
        return described

    def note_held_out(self) -> None:
        super().note_held_out()
        for member in self.members:
            if member.is_trained:
                member.module.note_held_out()
                self._module_streams[member.number] = member.module.describe_data()

    def learned(self) -> dict[str, Any]:
        """All that each module's batches mean, and the keys that are filled."""
        modules = []
        for member, stream in zip(self.members, self._module_streams, strict=True):
            arguments = dict(member.module.hparams)
            own = {"stream": stream, "train": arguments.get("train"), "arguments": arguments}
            own |= {"class": public_class(member.module), "in_mixture": self._processing_around(member)}
            if member.name is not None:
                own["name"] = member.name
            modules.append(member.module.meaning() | member.module.describe_unsaved() | own)
        if self._lacked is None:
            return {"modules": modules}
        return {"modules": modules, "filled": plain_forms(self._lacked)}

    @property
    def _lacked(self) -> Forms | None:
        return self._opener.lacked if "_opener" in vars(self) else self._lacked_in_checkpoint

    def take_learned(self, state: State) -> bool:
        states = states_of(self.members, state)
        refuse_other_places(self.members, states)
        changes = []
        for member, own in zip(self.members, states, strict=True):
            changes.append(member.module.take_meaning(own))
            self._module_streams[member.number] = own.get("stream", {})
        self.numbering.saved = state.get("settings", {}).get("classes")
        changes.append(self.numbering.saved not in (None, self.numbering.used))
        before = self._lacked
        self._lacked_in_checkpoint = stored_forms(state["filled"]) if "filled" in state else None
        return any(changes) or self._lacked_in_checkpoint not in (None, before)

    def follow_checkpoint(self, checkpoint: dict[str, Any]) -> bool:
        """Takes a checkpoint's meaning. Each module follows the checkpoint of a single module."""
        states = data_states(checkpoint).values()
        if not states or any("modules" in state or "mode" in state["stream"] for state in states):
            return super().follow_checkpoint(checkpoint)
        changes = [member.module.follow_checkpoint(checkpoint) for member in self.members]
        if any(changes):
            self.close_splits()
        return any(changes)

    def drop_meaning(self) -> None:
        self._lacked_in_checkpoint = None
        super().drop_meaning()
        for member in self.members:
            member.module.drop_meaning()

    def refuse_other_data(self, state: State, *, training: bool) -> None:
        for member, own in zip(self.members, states_of(self.members, state), strict=True):
            member.module.refuse_other_data(own, training=training or bool(self.selection.held_out))

    def refuse_lost_arguments(self, use: str) -> None:
        super().refuse_lost_arguments(use)
        for member in self.members:
            try:
                member.module.refuse_lost_arguments(use)
            except ConfigError as error:
                raise ConfigError(f"In {member}: {error}") from None

    def warn_of_other_settings(self) -> None:
        for member in self.members:
            member.module.warn_of_other_settings()
