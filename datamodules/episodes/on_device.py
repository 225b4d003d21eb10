"""Episode batches finished on a device, from images that are kept there or sent along."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from feedline.datamodules.episodes.episode import POSE_WIDTH, as_floats
from feedline.datasets.device_builder import DeviceBuilder, pick_pixels
from feedline.draws import Draws
from feedline.util.indices import count_within
from feedline.util.threads import scan

if TYPE_CHECKING:
    from feedline.datamodules.episodes.dataset import EpisodeDataset

_BYTES_A_CHUNK = 2**26


class EpisodeBuilder(DeviceBuilder):
    """Builds batches of episodes on a device."""

    dataset: "EpisodeDataset"
    _stored: dict[str, Tensor] | None = None
    _first_steps: np.ndarray

    def resident_bytes(self) -> int:
        values = int(self.dataset.windows.lengths[self.members].sum()) * math.prod(self.dataset.frame_shape)
        instructions = self.dataset.instructions
        return values * (self._types["rgb"].itemsize + 4) + (instructions.embeddings.nbytes if instructions else 0)

    def working_bytes(self) -> int:
        dataset = self.dataset
        values = dataset.length * math.prod(dataset.frame_shape)
        picked = 3 * values * (self._types["rgb"].itemsize + 4)
        finished = 4 * (2 * values + dataset.length * math.prod(dataset.rgb_shape))
        words = dataset.instructions.embeddings[0].nbytes if dataset.instructions else 0
        poses = dataset.length * (dataset.longest_trajectory + 4) * POSE_WIDTH * 4
        return picked + finished + words + poses + 8 * dataset.length * sum(dataset.frame_shape)

    def load(self, workers: int) -> None:
        counts = self.dataset.windows.lengths[self.members]
        shape, start = (int(counts.sum()), *self.dataset.frame_shape), 0
        stored = {name: torch.empty(shape, dtype=dtype, device=self.device) for name, dtype in self._types.items()}
        chunk = 1 + _BYTES_A_CHUNK * len(counts) // self.resident_bytes()
        for images in scan(self._images, self.members, workers, "Loading episodes", chunk):
            for name, values in images.items():
                stored[name][start : start + len(values)] = values
            start += len(images["points"])
        if self.dataset.instructions:
            stored["embeddings"] = torch.from_numpy(self.dataset.instructions.embeddings).to(self.device)
        self._stored, self._first_steps = stored, counts.cumsum() - counts

    def prepare(self, indices: np.ndarray, draws: Draws | None) -> dict[str, Any]:
        plan, parts = self.dataset.plan(indices, draws)
        samples, steps = np.repeat(np.arange(len(indices)), plan.counts), np.arange(len(plan.places))
        if self._stored is None:
            parts |= self._images(indices) | self.dataset.instruction_field(plan)
        else:
            steps = self._first_steps[self.rows_of(indices)][samples] + count_within(plan.counts)
            parts |= {} if plan.phrasings is None else {"phrasings": torch.from_numpy(plan.phrasings)}
        table = np.column_stack([plan.places, steps, plan.rows[samples], plan.columns[samples]])
        return parts | {"slots": plan.slots, "table": torch.from_numpy(table), "marks": torch.from_numpy(plan.marks)}

    def finish(self, parts: dict[str, Any]) -> dict[str, Any]:
        dataset, stored = self.dataset, self._stored or parts
        places, steps, rows, columns = parts["table"].split([1, 1, *dataset.frame_shape[2:]], 1)
        rgb, points = (
            pick_pixels(stored[name][steps[:, 0]].flatten(1, 2), rows, columns).unflatten(1, (-1, 3))
            for name in ("rgb", "points")
        )
        if rgb.dtype == torch.uint8:
            rgb = (rgb / self._half_range).sub_(1)
        if dataset.options.unit_rgb:
            rgb.mul_(0.5).add_(0.5)
        rgbs, pcds = (points.new_zeros(parts["slots"], *shape) for shape in (dataset.rgb_shape, dataset.frame_shape))
        rgbs[:, :, :3].index_copy_(0, places[:, 0], rgb)
        rgbs.view(-1).index_fill_(0, parts["marks"], 1)
        fields = parts | {"rgbs": rgbs, "pcds": pcds.index_copy_(0, places[:, 0], points)}
        if "phrasings" in parts:
            fields["instr"] = stored["embeddings"][parts["phrasings"]]
        return dataset.assemble(fields)

    @property
    def _types(self) -> dict[str, torch.dtype]:
        return {"rgb": torch.uint8 if self.dataset.has_byte_colours else torch.float32, "points": torch.float32}

    @cached_property
    def _half_range(self) -> Tensor:
        """A tensor, as CUDA divides by a plain number through its reciprocal, which rounds otherwise."""
        return self.constant(np.array([127.5], np.float32))

    def _images(self, indices: np.ndarray) -> dict[str, Tensor]:
        """The samples' real steps, end to end."""
        rgb, points = zip(*map(self.dataset.frames, indices), strict=True)
        pieces = {"rgb": rgb if self.dataset.has_byte_colours else list(map(as_floats, rgb)), "points": points}
        shape = (sum(map(len, points)), *self.dataset.frame_shape)
        images = {name: torch.empty(shape, dtype=dtype, device="cpu") for name, dtype in self._types.items()}
        for name, values in images.items():
            np.concatenate(pieces[name], out=values.numpy())
        return images
