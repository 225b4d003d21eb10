"""Batches of windows."""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.datamodules.trajectories.frames import Frames
from feedline.datamodules.trajectories.likeness import meaning_of, shared_meaning
from feedline.datamodules.trajectories.normalization import Normalization
from feedline.datamodules.trajectories.pictures import Pictures
from feedline.datamodules.trajectories.windows import Samples, Steps
from feedline.dataset import Batch, BatchDataset, Field, fingerprint_of
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.kernels.memory import MemoryPool
from feedline.storage.fetching.blocks import KEPT_BYTES, BlockCache, Blocks
from feedline.storage.fetching.spans import Span


class BatchOptions(NamedTuple):
    window: Mapping[str, Steps]
    edges: str
    pictures: Pictures
    normalization: Normalization
    columns: list[str]
    """The batch keys that `columns` names, which are fields too."""
    mix_unlike: bool


class TrajectoryDataset(BatchDataset):
    def __init__(self, frames: Frames, options: BatchOptions) -> None:
        self.frames, self.episodes, self.options = frames, frames.episodes, options
        self.samples = Samples(self.episodes.lengths, options.window, options.edges, list(frames.damaged))
        self._steps = {steps: np.array(steps) for steps in [(0,), *options.window.values()]}
        self._memory = {name: MemoryPool() for name in frames.keys}
        self._report_short_episodes()
        self.meaning = {} if options.mix_unlike else self._meaning_of_sets()

    def __len__(self) -> int:
        return len(self.samples)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        episodes, frames = self.samples.locate(indices)
        if self.frames.damaged and (damaged := self.frames.damaged.keys() & episodes.tolist()):
            raise DataError(self.frames.damaged[min(damaged)])
        own_rows, windows = self.frames.starts.take(episodes) + frames, {}
        batch: Batch = {"index": torch.from_numpy(indices)}
        for name, key in self.frames.keys.items():
            rows, real = own_rows, None
            if steps := self.options.window.get(name):
                if steps not in windows:
                    windows[steps] = self.samples.rows(episodes, frames, self._steps[steps], self.frames.starts)
                rows, real = windows[steps]
            if key.is_indexed:
                batch[name] = torch.from_numpy(self.frames.indexed(name).take(rows, 0))
            else:
                batch[name] = self._gather_large(name, episodes, rows, draws)
            if name in self.options.normalization.modes:
                batch[name] = self._normalized(name, batch[name])
            if real is not None:
                if self.options.edges == "zero":
                    batch[name].numpy()[~real] = 0
                batch[f"{name}_mask"] = torch.from_numpy(real.copy())
        batch["episode"] = torch.from_numpy(self.episodes.numbers.take(episodes))
        batch["frame"], batch["task"] = torch.from_numpy(frames), self.frames.tasks_at(own_rows).tolist()
        for name in self.frames.text_keys:
            batch[name] = self.frames.texts_at(name, own_rows).tolist()
        return batch

    def is_one_kernel(self, training: bool) -> bool:
        return not self._decoded_keys()

    def _gather_large(self, name: str, episodes: np.ndarray, rows: np.ndarray, draws: Draws | None) -> torch.Tensor:
        key, memory, draws = self.frames.keys[name], self._memory[name], draws and draws.child(name)
        stored = self.frames.held(name)
        if stored is None:
            distinct, places = np.unique(rows, return_inverse=True)
            rows = places.reshape(rows.shape)
            if key.is_picture:
                return self.options.pictures.spread(self.frames.decode_each(name, distinct), key, rows, draws, memory)
            stored = self.frames.decode(name, distinct)
        else:
            rows = (rows.T + self.frames.pack_starts[episodes] - self.frames.starts[episodes]).T
            if key.is_picture:
                return self.options.pictures.gather(stored, rows, draws, memory)
        values = memory.array((*rows.shape, *key.shape), stored.dtype)
        stored.take(rows, 0, values, mode="clip")  # under "raise", NumPy fills a copy first
        return torch.from_numpy(values)

    def _normalized(self, name: str, values: torch.Tensor) -> torch.Tensor:
        shift, scale = self.options.normalization.scaling(name)
        scaled = (values := values.float()).numpy()
        scaled -= shift
        scaled /= scale
        return values

    def spans(self, indices: np.ndarray) -> Iterable[Span]:
        episodes, frames = self.samples.locate(indices)
        for name in self._decoded_keys():
            steps = self._steps[self.options.window.get(name, (0,))]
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
        return {"window": dict(self.options.window), "normalize": self.options.normalization.modes} | self.meaning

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

    def _meaning_of_sets(self) -> dict[str, Any]:
        spans_time = any(step != 0 for steps in self.options.window.values() for step in steps)
        names = {name: self.frames.stored_names[name] for name, key in self.frames.keys.items() if not key.is_picture}
        sets = [self.episodes.sets[owner] for owner in np.unique(self.episodes.owners).tolist()]
        return shared_meaning([(each.origin, meaning_of(each, names, spans_time=spans_time)) for each in sets])

    def _decoded_keys(self) -> list[str]:
        return [name for name in self.frames.keys if self.frames.held(name) is None]

    def _report_short_episodes(self) -> None:
        short, needs = np.flatnonzero(self.samples.counts == 0), f"A window needs {self.samples.span:,} frame(s)"
        if len(short) == len(self.episodes):
            raise ConfigError(
                f"{needs}, and the longest of the {len(short):,} episodes of {self.episodes.origin} has "
                f"{self.episodes.lengths.max():,}. Shorten window, or set edges='repeat'."
            )
        if len(short):
            warnings.warn(
                f"{needs}, so {len(short):,} of the {len(self.episodes):,} episodes are too short to give one, such as "
                f"{self.episodes.describe(short[0])}.",
                stacklevel=1,
            )
