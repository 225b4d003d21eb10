"""From the stored values of samples to a batch: augmenting, the front end, normalising and padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from feedline.datamodules.sequences.kernel import fill_padding
from feedline.datamodules.sequences.sound.form import SIDES
from feedline.datamodules.sequences.sound.log_mel import WHISPER_FRAMES, Features, LogMel
from feedline.datamodules.sequences.sound.stages import Stages
from feedline.datamodules.sequences.statistics import Statistics, own_statistics
from feedline.dataset import Batch
from feedline.draws import Draws
from feedline.kernels.memory import MemoryPool
from feedline.samples.joining import joined, values_of
from feedline.samples.stage import Sample

_TRIALS = 4


@dataclass(kw_only=True, eq=False)
class Preparation:
    """Makes a batch of samples' values. It holds no data, so that a processor runs the very code that evaluation does.

    A sample has float32 [T, D] under "input" and any "output".
    """

    frontend: LogMel | None
    rate: int
    pad_value: float
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """The statistics, by the key of each side that has values to normalise."""
    _values: MemoryPool = field(default_factory=MemoryPool)
    _masks: MemoryPool = field(default_factory=MemoryPool)

    def batch(
        self, samples: Sequence[Sample], others: Batch, stages: Stages, draws: Draws, describe: Callable[[int], str]
    ) -> Batch:
        """`others` has the samples' `index`, and all that is not decoded."""
        if stages.take_whole_samples:
            samples = [values_of(others, row) | sample for row, sample in enumerate(samples)]
        if stages.early:
            samples = stages.early.apply(samples, draws.child("augment").seeds(), describe)
        features = [self._features(sample["input"]) for sample in samples]
        samples = [self._with_features(sample, own) for sample, own in zip(samples, features, strict=True)]
        if stages.late:
            samples = stages.late.apply(samples, draws.child("augment features").seeds(), describe)

        batch = {"index": others["index"]} | self._padded_inputs([each["input"] for each in samples], features)
        if all("output" in sample for sample in samples):
            batch |= self._padded("output", [each["output"] for each in samples])
        if stages.take_whole_samples:
            rest = [{key: value for key, value in each.items() if key not in batch} for each in samples]
            others = others | joined(stages.argument, rest, others, 1)
        return batch | others

    def try_out(self, stages: Stages, sample: Sample, others: Batch, name: str) -> None:
        if stages.take_whole_samples:
            sample = values_of(others, 0) | sample
        if stages.early:
            stages.early.try_out(sample, name, _TRIALS)
            [sample] = stages.early.apply([sample], np.zeros(1, np.int64), lambda _: name)
        if stages.late:
            stages.late.try_out(self._with_features(sample, self._features(sample["input"])), name, _TRIALS)

    def empty(self, count: int, frames: int, dim: int) -> np.ndarray:
        return self._values.array((count, frames, dim), np.dtype(np.float32))

    def tensors(self, key: str, values: np.ndarray, lengths: np.ndarray) -> Batch:
        """One side of a batch, from what `empty` gave once its real frames are filled."""
        mask = self._masks.array(values.shape[:2], np.dtype(bool))
        fill_padding(values, mask, lengths, self.pad_value)
        arrays = {key: values, f"{key}_length": lengths, f"{key}_mask": mask}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _features(self, values: np.ndarray) -> Features:
        return self.frontend.features(values[:, 0], self.rate) if self.frontend else Features(values, None)

    def _with_features(self, sample: Sample, features: Features) -> Sample:
        sample = sample | {"input": features.frames}
        if self.frontend and self.frontend.normalize == "utterance":
            sample["input"] = own_statistics(features.frames).normalized(features.frames)
        for key in SIDES:
            if key in sample and key in self.statistics:
                sample[key] = self.statistics[key].normalized(sample[key])
        return sample

    def _padded_inputs(self, inputs: list[np.ndarray], features: list[Features]) -> Batch:
        """Whisper's padding is the features of silence, which depend on how loud the sample is."""
        if not (self.frontend and self.frontend.is_whisper):
            return self._padded("input", inputs)
        side = self._padded("input", inputs, least=WHISPER_FRAMES)
        for row, real, (_, fading) in zip(side["input"].numpy(), inputs, features, strict=True):
            assert fading is not None
            padding = row[len(real) :]
            padding[:] = fading[-1, 0]
            padding[: len(fading)] = fading[: len(padding)]
        return side

    def _padded(self, key: str, rows: list[np.ndarray], least: int = 0) -> Batch:
        lengths = np.array([len(row) for row in rows], np.int64)
        values = self.empty(len(rows), max(int(lengths.max()), least), rows[0].shape[1])
        for number, row in enumerate(rows):
            values[number, : len(row)] = row
        return self.tensors(key, values, lengths)


def side_by_side(parts: Sequence[np.ndarray], frames: int) -> np.ndarray:
    """The features of one side. One of a single frame is repeated over time."""
    if len(parts) == 1 and len(parts[0]) == frames:
        return parts[0]
    return np.concatenate([np.broadcast_to(part, (frames, part.shape[1])) for part in parts], axis=1)
