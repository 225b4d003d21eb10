"""Episode batches. A sample is an episode, or a chunk of a long one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.datamodules.episodes.episode import POSE_WIDTH
from feedline.datamodules.episodes.instructions import Instructions
from feedline.datamodules.episodes.kernel import gather
from feedline.datamodules.episodes.on_device import EpisodeBuilder
from feedline.datamodules.episodes.rescaling import marked_lines, source_lines
from feedline.datamodules.episodes.selection import FoundEpisode
from feedline.datamodules.episodes.stores import IMAGES, DirectStore, EpisodeImages, frames_of
from feedline.dataset import Batch, BatchDataset, Field, fingerprint_of
from feedline.draws import Draws
from feedline.errors import DataError
from feedline.kernels.memory import MemoryPool
from feedline.layouts.windows import Windows
from feedline.ragged import Ragged
from feedline.storage.columns import Column, ColumnStorage
from feedline.storage.fetching.spans import Span
from feedline.util.indices import count_within

STEP_KEYS = ("rgbs", "pcds", "action", "gripper", "frame_id", "trajectory", "trajectory_length")
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True, kw_only=True)
class EpisodeOptions:
    """The arguments that decide what a batch holds of an episode."""

    max_episode_length: int | None
    too_long: str
    rescale: tuple[float, float]
    unit_rgb: bool
    gripper_map: bool
    ragged: bool
    trajectories: bool
    evaluation_seed: int


class EpisodePlan(NamedTuple):
    """What a batch's images show. Its S real steps lie in `slots` places, padding included."""

    counts: np.ndarray
    """Each episode's number of real steps: [B]."""
    slots: int
    places: np.ndarray
    """Each real step's slot: [S]."""
    rows: np.ndarray
    """The stored row that each row shows: [B, H]."""
    columns: np.ndarray
    marks: np.ndarray
    """The gripper marks, as positions in the flattened `rgbs`."""
    phrasings: np.ndarray | None


class EpisodeDataset(BatchDataset):
    """Builds batches of episodes."""

    device_builder = EpisodeBuilder
    drawn_keys = ("instr", "instr_mask")
    first_position = 0
    """The stored position of the first sample, by which evaluation draws. A processor's one episode may have any."""

    def __init__(
        self,
        found: list[FoundEpisode],
        store: ColumnStorage,
        instructions: Instructions | None,
        options: EpisodeOptions,
    ) -> None:
        if len(store.damaged) == len(found):
            raise DataError(f"All {len(found):,} episode(s) are damaged. The first: {store.damaged[0]}")
        self.found, self.store, self.instructions, self.options = found, store, instructions, options
        self.lengths = np.diff(store.columns["action"].offsets)
        self.length = options.max_episode_length or int(self.lengths.max())
        self.frame_shape = tuple(store.columns["frame_shape"].rows[0].tolist())
        self.has_byte_colours = bool(store.columns["has_byte_colours"].rows.all())
        cameras = store.columns["cameras"].of(int(self.lengths.argmax())).tobytes().decode()
        self.cameras = cameras.split(", ") if cameras else None
        self.views = {"the camera order": cameras, "(cameras, channels, height, width)": self.frame_shape}
        poses, pose_counts = store.columns["trajectory"].rows, store.columns["trajectory_length"].rows
        self._trajectories, self.longest_trajectory = Column.of_counts(poses, pose_counts), int(pose_counts.max())
        self._check_options()

        self.windows = Windows.cut(self.lengths, self.length)
        self._rgb_memory, self._point_memory, self._instruction_memory = MemoryPool(), MemoryPool(), MemoryPool()

    @property
    def rgb_shape(self) -> tuple[int, ...]:
        cameras, _, height, width = self.frame_shape
        return cameras, 3 + self.options.gripper_map, height, width

    def __len__(self) -> int:
        return len(self.windows)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        plan, fields = self.plan(indices, draws)
        rgbs = self._rgb_memory.array((plan.slots, *self.rgb_shape), _FLOAT)
        pcds = self._point_memory.array((plan.slots, *self.frame_shape), _FLOAT)
        starts = plan.places[plan.counts.cumsum() - plan.counts].tolist()
        for sample, (start, end) in enumerate(zip(starts, [*starts[1:], plan.slots], strict=True)):
            rgb, points = self.frames(indices[sample])
            view = plan.rows[sample], plan.columns[sample]
            gather(rgb, *view, self.options.unit_rgb, rgbs[start:end])
            gather(points, *view, False, pcds[start:end])
        rgbs.reshape(-1)[plan.marks] = 1
        fields |= {"rgbs": torch.from_numpy(rgbs), "pcds": torch.from_numpy(pcds)}
        return self.assemble(fields | self.instruction_field(plan))

    def is_one_kernel(self, training: bool) -> bool:
        return not isinstance(self.store, DirectStore) or self.store.is_cached_whole()

    def instruction_field(self, plan: EpisodePlan) -> Batch:
        if not self.instructions or plan.phrasings is None:
            return {}
        stored = self.instructions.embeddings
        chosen = self._instruction_memory.array((len(plan.phrasings), *stored.shape[1:]), stored.dtype)
        stored.take(plan.phrasings, 0, chosen, mode="clip")  # under "raise", NumPy fills a copy first
        return {"instr": torch.from_numpy(chosen)}

    def frames(self, index: int) -> EpisodeImages:
        steps = slice(self.windows.starts[index], self.windows.starts[index] + self.windows.lengths[index])
        return EpisodeImages(*(images[steps] for images in frames_of(self.store, self.windows.owners[index])))

    def plan(self, indices: np.ndarray, draws: Draws | None) -> tuple[EpisodePlan, dict[str, Any]]:
        """A batch's plan and its small fields, with those of `STEP_KEYS` as [slots, ...]."""
        episodes, counts = self.windows.owners[indices], self.windows.lengths[indices]
        if not counts.all():
            raise DataError(self.store.damaged[int(episodes[counts.argmin()])])
        samples, within = np.repeat(np.arange(len(indices)), counts), count_within(counts)
        steps = (self.store.columns["action"].offsets[episodes] + self.windows.starts[indices])[samples] + within
        places = np.arange(len(steps)) if self.options.ragged else samples * self.length + within
        slots = len(steps) if self.options.ragged else len(indices) * self.length

        own_draws = draws or Draws.for_evaluation(self.options.evaluation_seed, indices + self.first_position)
        uniform = own_draws.uniform(4)
        least, most = self.options.rescale if draws else (1.0, 1.0)
        scales = least + uniform[:, 0] * (most - least)
        cameras, channels, height, width = self.rgb_shape
        rows, columns = source_lines(height, scales, uniform[:, 1]), source_lines(width, scales, uniform[:, 2])
        pixels = self.store.columns["pixels"].rows[steps]
        y, x = (
            marked_lines(rows, scales, samples, pixels[..., 1]),
            marked_lines(columns, scales, samples, pixels[..., 0]),
        )
        planes = (places[:, None] * cameras + np.arange(cameras)) * channels + 3
        marks = ((planes * height + y) * width + x)[(y >= 0) & (x >= 0) & self.options.gripper_map]
        phrasings = self.instructions.choose(episodes, uniform[:, 3]) if self.instructions else None

        arrays = {"index": indices, "counts": counts}
        for name, values in self._step_fields(steps).items():
            arrays[name] = np.full((slots, *values.shape[1:]), -1 if name == "frame_id" else 0, values.dtype)
            arrays[name][places] = values
        if not self.options.ragged:
            arrays["padding_mask"] = np.arange(self.length) < counts[:, None]
        if self.instructions and self.instructions.masks is not None:
            arrays["instr_mask"] = self.instructions.masks[phrasings]
        found = [self.found[episode] for episode in episodes.tolist()]
        arrays["variation"] = np.array([each.variation for each in found])
        fields = {name: torch.from_numpy(values) for name, values in arrays.items()}
        plan = EpisodePlan(counts, slots, places, rows, columns, marks, phrasings)
        return plan, fields | {"task": [each.task for each in found]}

    def assemble(self, fields: dict[str, Any]) -> Batch:
        def by_sample(values: torch.Tensor) -> Any:
            if self.options.ragged:
                return Ragged.unchecked(values, fields["counts"])
            return values.unflatten(0, (-1, self.length))

        keys = ("index", *STEP_KEYS, "padding_mask", "instr", "instr_mask", "task", "variation")
        return {key: by_sample(fields[key]) if key in STEP_KEYS else fields[key] for key in keys if key in fields}

    def spans(self, indices: np.ndarray) -> list[Span]:
        return self.store.spans(self.windows.owners[indices], IMAGES)

    def known_damage(self) -> dict[int, str]:
        return self.windows.damage(self.store.damaged)

    def sample_fields(self) -> dict[str, Field]:
        def of_episodes(name: str) -> Field:
            return lambda indices: [getattr(self.found[each], name) for each in self.windows.owners[indices].tolist()]

        described = {name: of_episodes(name) for name in ("task", "variation", "taskvar")}
        return described | {"episode": self.windows.owners.take, "length": self.windows.lengths.take}

    def groups(self) -> np.ndarray:
        return self.windows.owners

    def record_rows(self) -> np.ndarray:
        return self.windows.owners

    def conventions(self) -> dict[str, Any]:
        longest = self.longest_trajectory if self.options.trajectories else None
        return self.views | {"unit_rgb": self.options.unit_rgb, "the longest trajectory": longest}

    def fingerprint(self) -> str:
        names = np.array([each.taskvar for each in self.found])
        content = fingerprint_of(names, self.windows.lengths, self.store.columns["action"].rows)
        return f"{content}, seen by {self.views['the camera order']}"

    def _step_fields(self, steps: np.ndarray) -> dict[str, np.ndarray]:
        columns = self.store.columns
        fields = {name: columns[name].rows[steps] for name in ("action", "gripper", "frame_id")}
        if self.options.trajectories:
            poses = self._trajectories.take(steps)
            lengths, longest = poses.counts.numpy(), self.longest_trajectory
            padded = np.zeros((len(steps), longest, POSE_WIDTH), np.float32)
            padded[np.arange(longest) < lengths[:, None]] = poses.values.numpy()
            fields |= {"trajectory": padded, "trajectory_length": lengths}
        return fields

    def _check_options(self) -> None:
        if self.options.too_long == "error" and self.lengths.max() > self.length:
            raise DataError(
                f"{self.found[self.lengths.argmax()].location} has {self.lengths.max()} steps, above "
                f"max_episode_length={self.length}. Raise that, or set too_long='chunk'."
            )
        has_pixels = self.store.columns["has_pixels"].rows
        if self.options.gripper_map and not has_pixels.all():
            first = self.found[np.flatnonzero(self.lengths)[has_pixels.argmin()]]
            raise DataError(f"{first.location} holds no gripper pixels. Set gripper_map=False.")
