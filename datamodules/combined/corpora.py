"""The splits of several modules as one dataset."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.collates import merge_batches, take_samples
from feedline.dataset import Batch, BatchDataset, Field, user_code_of
from feedline.datasets.fields import read_field
from feedline.datasets.split import Split
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span


class Corpora(BatchDataset):
    """Splits end to end. With no `pad_value`, their batches must have equal shapes."""

    def __init__(self, parts: dict[int, Split], pad_value: float | None, dropped: set[str]) -> None:
        self.parts, self._pad_value, self._dropped = parts, pad_value, dropped
        self._starts = np.cumsum([0, *map(len, parts.values())])
        self.thread_safe = all(part.dataset.thread_safe for part in parts.values())
        self.drawn_keys = tuple({key for part in parts.values() for key in part.dataset.drawn_keys})

    def __len__(self) -> int:
        return int(self._starts[-1])

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        owners, batches = self._owners(indices), []
        for place, (number, part) in enumerate(self.parts.items()):
            if len(rows := np.flatnonzero(owners == place)):
                own = part.stored_positions(indices[rows] - self._starts[place])
                batch = part.dataset.build(own, draws and replace(draws, slots=draws.slots[rows]))
                batch = {key: value for key, value in batch.items() if key not in self._dropped}
                batches.append(batch | {"source": torch.full((len(rows),), number)})
        if self._pad_value is None:
            _check_same_shapes(batches)
        merged = batches[0] if len(batches) == 1 else merge_batches(batches, self._pad_value or 0)
        if (np.diff(owners) >= 0).all():
            return merged
        return take_samples(merged, np.argsort(np.argsort(owners, kind="stable")))

    def is_one_kernel(self, training: bool) -> bool:
        return all(part.dataset.is_one_kernel(training) for part in self.parts.values())

    def prepare_for_workers(self) -> None:
        for part in self.parts.values():
            part.dataset.prepare_for_workers()

    def user_code(self) -> list[Any]:
        return [code for part in self.parts.values() for code in user_code_of(part.dataset)]

    def image_keys(self, training: bool) -> Any:
        """The parts have the same keys."""
        return next(iter(self.parts.values())).dataset.image_keys(training)

    def spans(self, indices: np.ndarray) -> Iterator[Span]:
        owners = self._owners(indices)
        for place, part in enumerate(self.parts.values()):
            yield from part.dataset.spans(part.stored_positions(indices[owners == place] - self._starts[place]))

    def read_in_blocks(self) -> Blocks | None:
        found = [(part, part.dataset.read_in_blocks()) for part in self.parts.values()]
        return Blocks.joined([(len(part), own and own.of(part.all_stored_positions())) for part, own in found])

    def times_read_at_random(self) -> float:
        return max(part.dataset.times_read_at_random() for part in self.parts.values())

    def sample_fields(self) -> dict[str, Field]:
        first, *others = (part.dataset.sample_fields() for part in self.parts.values())
        shared = {name: partial(self._field, name) for name in first if all(name in each for each in others)}
        return shared | {"source": lambda indices: np.array(list(self.parts))[self._owners(indices)]}

    def groups(self) -> np.ndarray:
        numbered = []
        for start, (number, part) in zip(self._starts, self.parts.items(), strict=False):
            if type(part.dataset).divided is not BatchDataset.divided:
                raise ConfigError(f"Module {number} makes its samples anew for each split, so let it hold them out.")
            own = part.dataset.groups()
            own = np.arange(len(part)) if own is None else own[part.all_stored_positions()]
            numbered.append(start + np.unique(own, return_inverse=True)[1])
        return np.concatenate(numbered)

    def _owners(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, indices, side="right") - 1

    def _field(self, name: str, indices: np.ndarray) -> np.ndarray:
        owners, pieces = self._owners(indices), []
        for place, part in enumerate(self.parts.values()):
            if len(own := indices[owners == place] - self._starts[place]):
                pieces.append(read_field(part.dataset, name, part.stored_positions(own)))
        return np.concatenate(pieces)[np.argsort(np.argsort(owners, kind="stable"))]

    def fingerprint(self) -> str:
        return ",".join(f"{len(part)}:{part.dataset.fingerprint()}" for part in self.parts.values())


def _check_same_shapes(batches: list[Batch]) -> None:
    for key in batches[0]:
        shapes = {tuple(batch[key].shape[1:]) for batch in batches if isinstance(batch.get(key), torch.Tensor)}
        if len(shapes) > 1:
            raise DataError(f"The modules give '{key}' the shapes {sorted(shapes)}. Make them agree.")
