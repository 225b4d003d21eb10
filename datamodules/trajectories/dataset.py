"""Batches of windows."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.trajectories.frames import Frames
from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.likeness import forms_of, meaning_of, shared_meaning, values_of
from feedline.datamodules.trajectories.recipe import BatchOptions, WindowRecipe
from feedline.datamodules.trajectories.windows import Samples
from feedline.dataset import Batch, BatchDataset, Field, fingerprint_of
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.kernels.memory import MemoryPool
from feedline.storage.failures import result_or_damage
from feedline.storage.fetching.blocks import KEPT_BYTES, BlockCache, Blocks
from feedline.storage.fetching.spans import Span
from feedline.util.indices import evenly_spaced

_TRIED_SAMPLES = 8


class TrajectoryDataset(BatchDataset):
    """The windows of one split.

    Args:
        of_sets: The layouts of each set that has a chosen episode.
    """

    def __init__(self, frames: Frames, of_sets: list[dict[str, Layout]], options: BatchOptions) -> None:
        self.frames = frames
        self.episodes = frames.episodes
        self.options = options
        self.layouts = of_sets[0]
        """The layouts of the first set. The others give the same batches from theirs."""
        self.recipe = WindowRecipe(options, self.layouts)

        sets = self.episodes.chosen_sets()
        self._sets = np.unique(self.episodes.owners, return_inverse=True)[1]
        """Each episode's place in `of_sets`."""
        strides = [options.rates.stride(each) for each in sets]
        damaged = list(frames.damaged)
        self.samples = Samples(self.episodes.lengths, self._sets, strides, options.window, options.edges, damaged)
        chosen = [name for name in self.layouts if any(own[name].chosen for own in of_sets)]
        self.reordered = {name: _chosen_places(name, of_sets) for name in chosen}
        """The stored places of the numbers that `joints` chooses."""
        self._memory = {name: MemoryPool() for name in frames.keys}
        self._report_short_episodes()

        meanings = [meaning_of(options.rates.of(each), own, options) for each, own in zip(sets, of_sets, strict=True)]
        origins = [each.origin for each in sets]
        self.meaning = {} if options.mix_unlike else shared_meaning(list(zip(origins, meanings, strict=True)))
        self._conventions = self.meaning | forms_of(self.layouts, options)
        arguments = {name: each.argument for name, each in self._conventions.items()}
        self.reconciled_by = {"shapes": "pad_to or resize"} | arguments
        self._check_references(of_sets)

    def __len__(self) -> int:
        return len(self.samples)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        batch = self._gather(indices, draws, training=draws is not None)
        return self.recipe.finish(batch, indices, draws, lambda row: self._describe(indices[row]))

    def numbers(self, name: str, rows: np.ndarray) -> np.ndarray:
        """The values of an indexed key at these rows, with the numbers that `joints` chooses."""
        values = self.frames.indexed(name).take(rows, 0)
        places = self.reordered.get(name)
        if places is None:
            return values
        if len(places) == 1:
            return values.take(places[0], -1)
        episodes = self.frames.starts.searchsorted(rows, "right") - 1
        return np.take_along_axis(values, places[self._sets[episodes]], -1)

    def origins(self, name: str, rows: np.ndarray) -> np.ndarray:
        """What `relative` subtracts from a key in the samples at these rows."""
        layout = self.layouts[name]
        assert layout.reference is not None
        return layout.origin(self.numbers(layout.reference, rows))

    def place_of(self, row: int) -> tuple[str, int]:
        """A row's episode and its frame there, for messages."""
        episode = int(self.frames.starts.searchsorted(row, "right")) - 1
        return self.episodes.describe(episode), int(row - self.frames.starts[episode])

    def sound_index(self) -> int | None:
        """A sample for trials, unless the first few that are looked at are all damaged."""
        gather = partial(self._gather, draws=None, training=False)
        for index in evenly_spaced(len(self), _TRIED_SAMPLES).tolist():
            if not isinstance(result_or_damage(gather, np.array([index])), DataError):
                return index
        return None

    def try_out(self, *, training: bool) -> None:
        """Raise now what is wrong with an augmentation, and find out whether threads may share it."""
        augmentation = self.recipe.augmentations.get(training)
        index = None if augmentation is None else self.sound_index()
        if augmentation is not None and index is not None:
            batch = self._gather(np.array([index]), None, training=training)
            augmentation.try_out(self.recipe.prepare(batch, None), self._describe(index))
            self.thread_safe = self.thread_safe and augmentation.stage.thread_safe

    def is_one_kernel(self, training: bool) -> bool:
        return training not in self.recipe.augmentations and not self._decoded_keys()

    def user_code(self) -> list[Any]:
        return [transform for each in self.recipe.augmentations.values() for transform in each.stage.transforms]

    def _gather(self, indices: np.ndarray, draws: Draws | None, *, training: bool) -> Batch:
        episodes, frames = self.samples.locate(indices)
        damaged = self.frames.damaged and self.frames.damaged.keys() & episodes.tolist()
        if damaged:
            raise DataError(self.frames.damaged[min(damaged)])
        own_rows = self.frames.starts.take(episodes) + frames
        windows = {}
        batch: Batch = {"index": torch.from_numpy(indices)}
        for name, key in self.frames.keys.items():
            rows, real = own_rows, None
            steps = self.options.window.get(name)
            if steps:
                if steps not in windows:
                    windows[steps] = self.samples.rows(episodes, frames, steps, self.frames.starts)
                rows, real = windows[steps]
            if key.is_indexed:
                batch[name] = torch.from_numpy(self.numbers(name, rows))
            else:
                batch[name] = self._gather_large(name, episodes, rows, draws and draws.child(name), training)
            if real is not None:
                batch[f"{name}_mask"] = torch.from_numpy(real.copy())
            if self.layouts[name].reference:
                batch[f"{name}_origin"] = torch.from_numpy(self.origins(name, own_rows))
        batch["episode"] = torch.from_numpy(self.episodes.numbers.take(episodes))
        batch["frame"] = torch.from_numpy(frames)
        batch["task"] = self.frames.tasks_at(own_rows).tolist()
        for name in self.frames.text_keys:
            batch[name] = self.frames.texts_at(name, own_rows).tolist()
        return batch

    def _gather_large(
        self, name: str, episodes: np.ndarray, rows: np.ndarray, draws: Draws | None, training: bool
    ) -> torch.Tensor:
        key = self.frames.keys[name]
        memory = self._memory[name]
        pictures = self.recipe.pictures(training=training)
        stored = self.frames.held(name)
        if stored is None:
            distinct, places = np.unique(rows, return_inverse=True)
            rows = places.reshape(rows.shape)
            if key.is_picture:
                return pictures.spread(self.frames.decode_each(name, distinct), key, rows, draws, memory)
            stored = self.frames.decode(name, distinct)
        else:
            rows = (rows.T + self.frames.pack_starts[episodes] - self.frames.starts[episodes]).T
            if key.is_picture:
                return pictures.gather(stored, rows, draws, memory)
        values = memory.array((*rows.shape, *key.shape), stored.dtype)
        stored.take(rows, 0, values, mode="clip")  # under "raise", NumPy fills a copy first
        return torch.from_numpy(values)

    def _describe(self, index: int) -> str:
        episodes, frames = self.samples.locate(np.array([index]))
        return f"frame {frames[0]:,} of {self.episodes.describe(episodes[0])}"

    def spans(self, indices: np.ndarray) -> Iterable[Span]:
        episodes, frames = self.samples.locate(indices)
        for name in self._decoded_keys():
            steps = self.options.window.get(name, (0,))
            yield from self.frames.spans(
                name, np.unique(self.samples.rows(episodes, frames, steps, self.frames.starts)[0])
            )

    def read_in_blocks(self) -> Blocks | None:
        """A block is an episode. Packed or not, as that must not change the order."""
        frame_bytes = sum(key.nbytes for key in self.frames.keys.values())
        blocks = Blocks(self.groups(), int(self.episodes.lengths.max()) * frame_bytes)
        shared = self.episodes.sets[0].shared
        shared.blocks = BlockCache(max(shared.blocks.most_bytes, (blocks.window + 2) * blocks.most_bytes))
        return blocks

    def times_read_at_random(self) -> float:
        sets = self.episodes.sets
        names = [self.frames.stored_names[name] for name, key in self.frames.keys.items() if not key.is_indexed]
        together = [each.frames_read_together(name) for name in names for each in sets if name in each.keys]
        kept_share = KEPT_BYTES / max(self.frames.decoded_bytes, 1)
        return max(max(together, default=1) * (1 - kept_share), 1)

    def known_damage(self) -> dict[int, str]:
        starts = self.samples.starts.tolist()
        damaged = sorted(self.frames.damaged.items())
        return {index: reason for episode, reason in damaged for index in range(*starts[episode : episode + 2])}

    def conventions(self) -> dict[str, Any]:
        return values_of(self._conventions)

    def sample_fields(self) -> dict[str, Field]:
        fields: dict[str, Field] = {
            "episode": lambda indices: self.episodes.numbers[self.samples.locate(indices)[0]],
            "frame": lambda indices: self.samples.locate(indices)[1],
            "task": lambda indices: self.frames.tasks_at(self._rows_of(indices)),
            "source": lambda indices: self.episodes.owners[self.samples.locate(indices)[0]],
        }
        for name in self.options.columns:
            if name in self.frames.text_keys or self.frames.keys[name].is_one_number:
                fields[name] = partial(self._stored_field, name)
        return fields

    def _stored_field(self, name: str, indices: np.ndarray) -> np.ndarray:
        rows = self._rows_of(indices)
        if name in self.frames.text_keys:
            return self.frames.texts_at(name, rows)
        return self.frames.indexed(name).take(rows)

    def _rows_of(self, indices: np.ndarray) -> np.ndarray:
        episodes, frames = self.samples.locate(indices)
        return self.frames.starts[episodes] + frames

    def groups(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.episodes), dtype=np.int32), self.samples.counts)

    def record_rows(self) -> np.ndarray:
        return self.groups()

    def fingerprint(self) -> str:
        """The episodes, and values of one key. An action comes first, as most choices of keys have one."""
        indexed = {self.frames.stored_names[name]: name for name, key in self.frames.keys.items() if key.is_indexed}
        names = sorted(indexed, key=lambda name: ("action" not in name, len(name), name))
        values = [self.frames.indexed(indexed[name]) for name in names[:1]]
        return fingerprint_of(self.episodes.numbers, self.episodes.lengths, self.samples.starts, *values)

    def _check_references(self, of_sets: list[dict[str, Layout]]) -> None:
        for name, layout in self.layouts.items():
            if layout.reference is None:
                continue
            if any(own[name].origins != layout.origins for own in of_sets):
                raise ConfigError(
                    f"The sets of {self.episodes.origin} pair the numbers of {name!r} and {layout.reference!r} "
                    "differently. Give both keys one order, by joints."
                )
            if np.isfinite(self.frames.indexed(layout.reference)).all():
                continue
            finite = np.isfinite(self.origins(name, np.arange(self.frames.starts[-1]))).all(1)
            if not finite.all():
                episode, frame = self.place_of(finite.argmin())
                raise DataError(
                    f"{layout.reference!r} of {episode} is NaN or infinite at frame {frame:,}, so {name!r} cannot be "
                    "relative to it. Repair it, or leave it out by episodes."
                )

    def _decoded_keys(self) -> list[str]:
        return [name for name in self.frames.keys if self.frames.held(name) is None]

    def _report_short_episodes(self) -> None:
        short = np.flatnonzero(self.samples.counts == 0)
        if not len(short):
            return
        needs = f"A window needs {self.samples.spans[short[0]]:,} frame(s)"
        if len(short) == len(self.episodes):
            raise ConfigError(
                f"{needs}, and the longest of the {len(short):,} episodes of {self.episodes.origin} has "
                f"{self.episodes.lengths.max():,}. Shorten window, or set edges='repeat'."
            )
        warnings.warn(
            f"{needs}, so {len(short):,} of the {len(self.episodes):,} episodes are too short to give one, such as "
            f"{self.episodes.describe(short[0])}.",
            stacklevel=1,
        )


def _chosen_places(name: str, of_sets: list[dict[str, Layout]]) -> np.ndarray:
    """A row for each set, or one row if they all agree."""
    places = [own[name].chosen or list(range(own[name].shape[0])) for own in of_sets]
    if len(set(map(len, places))) > 1:
        raise ConfigError(
            f"joints[{name!r}] takes more numbers of one set than of another. Name each, with no pattern."
        )
    return np.array(places[:1] if all(each == places[0] for each in places) else places)
