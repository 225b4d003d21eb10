"""The DataModule that combines others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from feedline.collates import take_samples
from feedline.datamodule import DataModule
from feedline.datamodule.states import State, data_states, state_among
from feedline.datamodules.combined.corpora import Corpora
from feedline.datamodules.combined.overlap import refuse_leaks
from feedline.dataset import BatchDataset
from feedline.datasets.sources import ROLES
from feedline.datasets.split import Split
from feedline.errors import ConfigError
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.sampling import make_sampler
from feedline.sampling.merged import Merged
from feedline.sampling.order import TrainingOrder
from feedline.util.arguments import one_of
from feedline.util.hparams import describe_changes


class CombinedDataModule(DataModule):
    """Batches hold the modules' keys and `source`, each sample's module number. `index` counts in that module.

    The modules say what the samples are, and this one how they are ordered and batched. Evaluation sets of
    the same name are put end to end.

    Args:
        modules: Feedline DataModules whose batches have the same keys.
        mode: "concatenate" trains on the corpora end to end. "merge" takes `batch_size` samples from each
            in every step, and an epoch is that of the smallest.
    """

    def __init__(
        self, *, modules: Sequence[DataModule], mode: Literal["concatenate", "merge"] = "concatenate", **common: Any
    ) -> None:
        if not modules or not all(isinstance(module, DataModule) for module in modules):
            raise ConfigError("modules must be a list of Feedline DataModules.")
        if given := [name for name in (*ROLES, "storage_options", "cache_limit") if common.get(name)]:
            raise ConfigError(f"Give {given[0]} to the modules, not to CombinedDataModule.")
        for module in modules:
            names = ("device", "resident")
            own = [name for name in names if getattr(module, name, None) not in (None, False, "auto")]
            own += [name for name in module.selection.settings() if name in ("balance", "weights")]
            transforms = (module.training_transform, module.evaluation_transform)
            own += [each.transform.argument for each in transforms if each]
            if module.bucketing.is_on:
                own.append(module.bucketing.argument)
            if module._counts_steps():
                own.append("crop_schedule")
            if own:
                raise ConfigError(f"CombinedDataModule makes the batches, so a module's {own[0]} would be ignored.")
        for name, role in {"val_fraction": "val", "fold": "val", "test_fraction": "test"}.items():
            if common.get(name) and _sets_of(modules, role):
                raise ConfigError(
                    f"A module has a {role} set, so give {name} to the modules, not to CombinedDataModule."
                )
        common |= {role: _sets_of(modules, role) for role in ROLES}
        super().__init__(**common)
        self.leave_unsaved(*ROLES)
        self.modules, self.mode = list(modules), one_of("mode", mode, ("concatenate", "merge"))
        self._module_streams: list[dict[str, Any]] = [{} for _ in modules]
        self.mask_key = modules[0].mask_key
        self.pad_value = modules[0].pad_value
        if mode == "merge" and (self.overfit is not None or self.on_error == "skip"):
            raise ConfigError("Under mode='merge', give overfit and on_error to the modules.")

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return self.modules[0].collate_fn

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        """Each module shows its own samples."""
        if not isinstance(batch, Mapping) or "source" not in batch:
            return None
        sources = batch["source"].cpu().numpy()
        return {
            f"{name} {number}": item
            for number in np.unique(sources).tolist()
            for name, item in self.modules[number]
            .preview(take_samples(batch, np.flatnonzero(sources == number)))
            .items()
        }

    def open_split(self, split: str) -> BatchDataset:
        dataset = super().open_split(split)
        if split == "train":
            refuse_leaks(self.modules, holds_out=bool(self.selection.held_out))
        return dataset

    def open_dataset(self, source: list[tuple[int, str]]) -> Corpora:
        parts = {number: self.modules[number].dataset(split) for number, split in source}
        if any(self.modules[number].worker_options().isolates for number in parts):
            raise ConfigError("CombinedDataModule cannot hold a DatasetDataModule. Give that a ConcatDataset instead.")
        agreed: dict[str, Any] = {}
        keys = {number: list(part[0]) for number, part in parts.items()}
        optional = {key for part in parts.values() for key in part.dataset.optional_keys}
        dropped = {key for key in optional if any(key not in own for own in keys.values())}
        for number, part in parts.items():
            own = {"keys": [key for key in keys[number] if key not in dropped]} | self._format_of(number, part)
            if changes := describe_changes(agreed, own):
                raise ConfigError(f"Module {number} does not fit the first: {changes}. Make them agree.")
            agreed = own | agreed
        return Corpora(parts, self.pad_value if self.mask_key else None, dropped)

    def training_order(self) -> TrainingOrder:
        order = super().training_order()
        return order if self.mode == "concatenate" else replace(order, sampler=self._merged_sampler)

    @cached_property
    def _merged_sampler(self) -> Merged:
        train = self.dataset("train")
        if (np.diff(sources := train.field("source")) < 0).any():
            raise ConfigError("Under mode='merge', the indices of subset must be sorted.")
        corpora: Any = train.dataset
        samplers = []
        for number in corpora.parts:
            if not len(own := np.flatnonzero(sources == number)):
                raise ConfigError(f"mode='merge' takes samples from each module, but module {number} has none left.")
            plain = make_sampler(len(own), shuffle=self.shuffle, replacement=self.replacement)
            samplers.append(self._sampler_of(train.select(own)) or plain)
        return Merged.of(samplers)

    def note_held_out(self) -> None:
        super().note_held_out()
        for module in self.modules:
            if module.split_names("train"):
                module.note_held_out()
        self._module_streams = [
            module.describe_data() if module.split_names("train") else {} for module in self.modules
        ]

    def learned(self) -> dict[str, Any]:
        """All that each module's batches mean."""
        return {
            "modules": [
                module.meaning() | {"stream": stream, "train": module.hparams.get("train")}
                for module, stream in zip(self.modules, self._module_streams, strict=True)
            ]
        }

    def take_learned(self, state: State) -> bool:
        states = state.get("modules") or _states_in_settings(state, len(self.modules))
        changes = []
        for number, module in enumerate(self.modules):
            own = state_among(states, module.kind(), module.hparams.get("train"))
            if own is None and len(states) == len(self.modules):
                own = states[number]
            changes.append(module.take_meaning(own or {}))
            self._module_streams[number] = (own or {}).get("stream", {})
        return any(changes)

    def follow_checkpoint(self, checkpoint: dict[str, Any]) -> bool:
        """That of a single module is followed by each."""
        states = data_states(checkpoint).values()
        if not states or any("modules" in state or "mode" in state["stream"] for state in states):
            return super().follow_checkpoint(checkpoint)
        changes = [module.follow_checkpoint(checkpoint) for module in self.modules]
        if any(changes):
            self.close_splits()
        return any(changes)

    def drop_meaning(self) -> None:
        super().drop_meaning()
        for module in self.modules:
            module.drop_meaning()

    def warn_of_other_settings(self) -> None:
        for module in self.modules:
            module.warn_of_other_settings()

    def describe_batches(self) -> dict[str, Any]:
        described = enumerate(module.describe_batches() for module in self.modules)
        theirs = {f"{name} of module {number}": value for number, own in described for name, value in own.items()}
        return super().describe_batches() | theirs

    def describe_stream(self) -> dict[str, Any]:
        described = super().describe_stream() | {"mode": self.mode}
        trained = [(number, module) for number, module in enumerate(self.modules) if module.split_names("train")]
        choices = {
            f"{name} of module {number}": value
            for number, module in trained
            for name, value in module.open_splits.describe_choice().items()
        }
        return described | choices

    def _format_of(self, number: int, part: Split) -> dict[str, Any]:
        module = self.modules[number]
        padding = module.pad_value if module.mask_key else None
        shown: dict[str, Any] = {"pad_value": padding}
        if vocabulary := module._class_vocabulary():  # labels that have no names fit any
            shown["classes"] = vocabulary
        return shown | part.dataset.conventions()

    def _class_vocabulary(self) -> Vocabulary | None:
        return next(filter(None, (module._class_vocabulary() for module in self.modules)), None)


def _of_module(values: State, number: int) -> dict[str, Any]:
    ending = f" of module {number}"
    return {name.removesuffix(ending): value for name, value in values.items() if name.endswith(ending)}


def _states_in_settings(state: State, count: int) -> list[State]:
    """What a checkpoint of version 0.2 tells of each module: its settings, and the fingerprint of its data."""
    fingerprints = state.get("stream", {}).get("data", "").split(",")
    states: list[State] = []
    for number in range(count):
        settings = _of_module(state.get("settings", {}), number)
        stream = {}
        if settings and len(fingerprints) == count and ":" in fingerprints[number]:
            samples, _, data = fingerprints[number].partition(":")
            stream = settings | {"samples": int(samples), "data": data}
        states.append({"settings": settings, "stream": stream})
    return states


def _sets_of(modules: Sequence[DataModule], role: str) -> Any:
    """A source here is a list of (module number, that module's split)."""
    sets: dict[str, list[tuple[int, str]]] = {}
    for number, module in enumerate(modules):
        for name in module.split_names(role):
            sets.setdefault(name, []).append((number, role if name == role else f"{role}/{name}"))
    return sets[role] if list(sets) == [role] else sets or None
