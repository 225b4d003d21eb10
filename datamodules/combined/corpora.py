"""The splits of several modules as one dataset."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.combined.joining import Joiner, Piece
from feedline.datamodules.combined.parts import ModuleSplit
from feedline.dataset import Batch, BatchDataset, Field
from feedline.datasets.fields import read_field
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span


class Corpora(BatchDataset):
    """Splits end to end.

    Args:
        joiners: What joins the modules' batches, by whether they are for training.
    """

    def __init__(self, parts: list[ModuleSplit], joiners: dict[bool, Joiner]) -> None:
        self.parts = parts
        self.joiners = joiners
        self.starts = np.cumsum([0, *(len(part.split) for part in parts)])
        self._datasets = [part.split.dataset for part in parts]
        self._has_transforms = any(part.transforms for part in parts)
        # A transform borrows the global generators.
        self.thread_safe = not self._has_transforms and all(dataset.thread_safe for dataset in self._datasets)
        self.drawn_keys = tuple({key for dataset in self._datasets for key in dataset.drawn_keys})

    def __len__(self) -> int:
        return int(self.starts[-1])

    def owners(self, indices: np.ndarray) -> np.ndarray:
        """Each sample's place in `parts`."""
        return self.starts.searchsorted(indices, side="right") - 1

    def _by_part(self, indices: np.ndarray) -> Iterator[tuple[ModuleSplit, np.ndarray, np.ndarray]]:
        """Each part that has any of these samples, with their rows and their indices in it."""
        owners = self.owners(indices)
        rows = owners.argsort(kind="stable")
        first = 0
        for place, count in enumerate(np.bincount(owners).tolist()):
            if count:
                own = rows[first : first + count]
                yield self.parts[place], own, indices[own] - self.starts[place]
                first += count

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        pieces = []
        for part, rows, own in self._by_part(indices):
            own_draws = None if draws is None else replace(draws, slots=draws.slots[rows])
            pieces.append(Piece(part, rows, part.build(own, own_draws)))
        return self.joiners[draws is not None](pieces, len(indices))

    def is_one_kernel(self, training: bool) -> bool:
        return not self._has_transforms and all(dataset.is_one_kernel(training) for dataset in self._datasets)

    def prepare_for_workers(self) -> None:
        for dataset in self._datasets:
            dataset.prepare_for_workers()

    def user_code(self) -> list[Any]:
        return [code for part in self.parts for code in part.user_code()]

    def image_keys(self, training: bool) -> Any:
        found = filter(None, (dataset.image_keys(training) for dataset in self._datasets))
        return max(found, key=lambda keys: len(keys.targets.keys), default=None)

    def spans(self, indices: np.ndarray) -> Iterator[Span]:
        for part, _, own in self._by_part(indices):
            yield from part.split.dataset.spans(part.split.stored_positions(own))

    def read_in_blocks(self) -> Blocks | None:
        found = [(part.split, part.split.dataset.read_in_blocks()) for part in self.parts]
        return Blocks.joined([(len(split), own and own.of(split.all_stored_positions())) for split, own in found])

    def times_read_at_random(self) -> float:
        return max(dataset.times_read_at_random() for dataset in self._datasets)

    def sample_fields(self) -> dict[str, Field]:
        first, *others = (dataset.sample_fields() for dataset in self._datasets)
        shared: dict[str, Field] = {
            name: partial(self._field, name) for name in first if all(name in each for each in others)
        }
        numbers = np.array([part.number for part in self.parts])
        return shared | {"source": lambda indices: numbers[self.owners(indices)]}

    def longest_in_training(self, indices: np.ndarray) -> np.ndarray:
        """The field "length", after each module's own cropping and changes of speed."""
        lengths = self._field("length", indices)
        for part, rows, _ in self._by_part(indices):
            variation = part.split.dataset.length_variation()
            if variation is not None:
                lengths[rows] = variation.longest(lengths[rows])
        return lengths

    def steps_per_second(self) -> float | None:
        rates = {dataset.steps_per_second() for dataset in self._datasets} - {None}
        return rates.pop() if len(rates) == 1 else None

    def padding(self) -> dict[str, float]:
        return {key: form.pad_value for key, form in self.joiners[False].forms.items() if form.pad_value is not None}

    def pad_to_longest(self) -> None:
        for dataset in self._datasets:
            dataset.pad_to_longest()

    def groups(self) -> np.ndarray:
        numbered = []
        for start, part in zip(self.starts, self.parts, strict=False):
            split = part.split
            if type(split.dataset).divided is not BatchDataset.divided:
                raise ConfigError(f"The samples of {part.title} are made anew for each split, so let it hold them out.")
            own = split.dataset.groups()
            own = np.arange(len(split)) if own is None else own[split.all_stored_positions()]
            numbered.append(start + np.unique(own, return_inverse=True)[1])
        return np.concatenate(numbered)

    def _field(self, name: str, indices: np.ndarray) -> np.ndarray:
        all_rows = []
        pieces = []
        for part, rows, own in self._by_part(indices):
            values = read_field(part.split.dataset, name, part.split.stored_positions(own))
            if name == "label" and part.renumbering and values.dtype.kind in "iu":
                values = part.renumbering.of(torch.from_numpy(values.astype(np.int64))).numpy()
            all_rows.append(rows)
            pieces.append(values)
        joined = np.concatenate(pieces)
        field = np.empty_like(joined)
        field[np.concatenate(all_rows)] = joined
        return field

    def fingerprint(self) -> str:
        return ",".join(f"{len(part.split)}:{part.split.dataset.fingerprint()}" for part in self.parts)
