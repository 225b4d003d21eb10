"""Several DataModules as one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from feedline.arguments import describe_changes, one_of
from feedline.collates import merge_batches
from feedline.datamodule import DataModule
from feedline.dataset import Batch, BatchDataset
from feedline.draws import Draws, seed_for_rank
from feedline.errors import ConfigError, DataError
from feedline.media import Media
from feedline.order import Step, TrainingOrder, as_array
from feedline.ragged import Ragged
from feedline.sources import ROLES
from feedline.splits import Split


class CombinedDataModule(DataModule):
    """Batches hold the modules' keys and `source`, each sample's module number. `index` counts in that module.

    The modules say what the samples are, and this one how they are ordered and batched. Evaluation sets of
    the same name are put end to end.

    Args:
        modules: Feedline DataModules whose batches have the same keys.
        mode: "concatenate" trains on the corpora end to end. "merge" takes `batch_size` samples from each
            in every step, and an epoch is a pass over the smallest.
    """

    def __init__(
        self, *, modules: Sequence[DataModule], mode: Literal["concatenate", "merge"] = "concatenate", **common: Any
    ) -> None:
        if not modules or not all(isinstance(module, DataModule) for module in modules):
            raise ConfigError("modules must be a list of Feedline DataModules.")
        if given := [name for name in (*ROLES, "val_fraction", "test_fraction") if common.get(name)]:
            raise ConfigError(f"Give {given[0]} to the modules, not to CombinedDataModule.")
        for module in modules:
            names = ("transform", "bucket", "max_batch_steps", "device", "resident")
            if own := [name for name in names if getattr(module, name, None) not in (None, False, "auto")]:
                raise ConfigError(f"CombinedDataModule makes the batches, so a module's {own[0]} would be ignored.")
        common |= {role: _sets_of(modules, role) for role in ROLES}
        super().__init__(**common)
        for role in ROLES:
            self.hparams.pop(role, None)
        self.modules, self.mode = list(modules), one_of("mode", mode, ("concatenate", "merge"))
        self.mask_key = modules[0].mask_key
        self.pad_value = modules[0].pad_value
        if mode == "merge" and (self.overfit is not None or self.on_error == "skip"):
            raise ConfigError("Under mode='merge', give overfit and on_error to the modules.")

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return self.modules[0].collate_fn

    def preview(self, batch: Any) -> dict[str, Media]:
        """Each module shows its own samples."""
        if not isinstance(batch, Mapping) or "source" not in batch:
            return super().preview(batch)
        sources = batch["source"].cpu().numpy()
        return {
            f"{name} {number}": item
            for number in np.unique(sources).tolist()
            for name, item in self.modules[number].preview(_take(batch, np.flatnonzero(sources == number))).items()
        }

    def open_dataset(self, source: list[tuple[int, str]]) -> "Corpora":
        parts = {number: self.modules[number].dataset(split) for number, split in source}
        if not all(part.dataset.thread_safe for part in parts.values()):
            raise ConfigError("CombinedDataModule cannot hold a DatasetDataModule. Give that a ConcatDataset instead.")
        first, *others = (self._format_of(number, part) for number, part in parts.items())
        for number, other in zip(list(parts)[1:], others, strict=True):
            if changes := describe_changes(first, other):
                raise ConfigError(f"Module {number} does not fit the first: {changes}. Make them agree.")
        return Corpora(parts, self.pad_value if self.mask_key else None)

    def training_order(self) -> TrainingOrder:
        order = super().training_order()
        if self.mode == "concatenate":
            return order
        corpora: Any = self.dataset("train").dataset
        sizes = tuple(len(part) for part in corpora.parts.values())
        return MergedOrder(**vars(replace(order, size=min(sizes))), sizes=sizes)

    def describe_stream(self) -> dict[str, Any]:
        return super().describe_stream() | {"mode": self.mode}

    def _format_of(self, number: int, part: Split) -> dict[str, Any]:
        module = self.modules[number]
        padding = module.pad_value if module.mask_key else None
        shown = {"keys": list(part[0]), "classes": getattr(module, "classes", None), "pad_value": padding}
        return shown | part.dataset.conventions()


class Corpora(BatchDataset):
    """Splits end to end. With no `pad_value`, their batches must have equal shapes."""

    def __init__(self, parts: dict[int, Split], pad_value: float | None) -> None:
        self.parts, self._pad_value = parts, pad_value
        self._starts = np.cumsum([0, *map(len, parts.values())])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        owners, batches = np.searchsorted(self._starts, indices, side="right") - 1, []
        for place, (number, part) in enumerate(self.parts.items()):
            if len(rows := np.flatnonzero(owners == place)):
                batch = part.build(
                    indices[rows] - self._starts[place], draws and replace(draws, slots=draws.slots[rows])
                )
                batches.append(batch | {"source": torch.full((len(rows),), number)})
        if self._pad_value is None:
            _check_same_shapes(batches)
        merged = batches[0] if len(batches) == 1 else merge_batches(batches, self._pad_value or 0)
        if (np.diff(owners) >= 0).all():
            return merged
        return _take(merged, np.argsort(np.argsort(owners, kind="stable")))

    def fingerprint(self) -> str:
        return ",".join(f"{len(part)}:{part.dataset.fingerprint()}" for part in self.parts.values())


@dataclass(frozen=True, kw_only=True)
class MergedOrder(TrainingOrder):
    """Counts in the smallest corpus. The others run on through their own passes, so all their samples come up."""

    sizes: tuple[int, ...]

    def samples(self, step: Step) -> tuple[np.ndarray, Draws]:
        slots = as_array(step.slots)
        indices, start = [], 0
        for number, size in enumerate(self.sizes):
            passes, places = np.divmod(step.pass_number * self.size + slots, size)
            for pass_number in np.unique(passes).tolist():
                draws = Draws(seed_for_rank(self.seed, number), pass_number, places[passes == pass_number])
                indices.append(start + self.pick(draws, size))
            start += size
        all_slots = np.concatenate([slots + number * self.size for number in range(len(self.sizes))])
        return np.concatenate(indices), Draws(self.seed, step.pass_number, all_slots)


def _sets_of(modules: Sequence[DataModule], role: str) -> Any:
    """A source here is a list of (module number, that module's split)."""
    sets: dict[str, list[tuple[int, str]]] = {}
    for number, module in enumerate(modules):
        for name in module.split_names(role):
            sets.setdefault(name, []).append((number, role if name == role else f"{role}/{name}"))
    return sets[role] if list(sets) == [role] else sets or None


def _check_same_shapes(batches: list[Batch]) -> None:
    for key in batches[0]:
        shapes = {tuple(batch[key].shape[1:]) for batch in batches if isinstance(batch.get(key), torch.Tensor)}
        if len(shapes) > 1:
            raise DataError(f"The modules give '{key}' the shapes {sorted(shapes)}. Make them agree.")


def _take(batch: Mapping[str, Any], rows: np.ndarray) -> Batch:
    def take(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value[torch.from_numpy(rows)]
        items = list(value)
        chosen = [items[row] for row in rows]
        return Ragged.from_sets(chosen) if isinstance(value, Ragged) else chosen

    return {key: take(value) for key, value in batch.items()}
