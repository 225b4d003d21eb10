"""One given utterance through evaluation's own preparation."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.sequences.alignment import Alignment
from feedline.datamodules.sequences.preparation import Preparation, side_by_side
from feedline.datamodules.sequences.recipe import LengthLimits, checked_frontend
from feedline.datamodules.sequences.segments import cut
from feedline.datamodules.sequences.serving.streams import ServedFeature
from feedline.datamodules.sequences.serving.texts import texts_of
from feedline.datamodules.sequences.sound.form import SIDES, Signals
from feedline.datamodules.sequences.sound.stages import Stages
from feedline.datamodules.sequences.statistics import Statistics
from feedline.datamodules.sequences.tokens import (
    Characters,
    PretrainedTokenizer,
    Tokenizer,
    checked_tokenizer,
    padded_tokens,
    token_digest,
)
from feedline.dataset import Batch
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.samples.stage import Sample, checked_transforms
from feedline.serving.processor import Processor, Restorer, Settings, own_step
from feedline.serving.samples import Given, as_array, check_shape, read_given, require_keys
from feedline.util.arguments import whole_number


class SequenceProcessor(Processor):
    """Takes a path, a file's bytes, `(samples, rate)`, or for stored features an array [frames, dim].

    Sound is resampled to training's rate. Several `inputs` take a list with one of these for each. A dict has that
    under "input", beside any "output", "text", "label", "start" and other fields. Under `segment_length`, the batch
    has a row for each segment. `restore` takes "label", "tokens", and a normalised "input" or "output".
    """

    user_arguments = (*Processor.user_arguments, "eval_augment", "tokenizer")

    def __init__(self, settings: Settings, **given: Any) -> None:
        super().__init__(settings, **given)
        self._streams = {key: [ServedFeature(**each) for each in settings[f"{key}s"]] for key in SIDES}
        self._preparation = Preparation(
            frontend=checked_frontend(settings["frontend"]),
            rate=self._streams["input"][0].rate,
            pad_value=settings["pad_value"],
            statistics={
                key: _joined_statistics(streams)
                for key, streams in self._streams.items()
                if any(each.statistics for each in streams)
            },
        )
        self._augment = checked_transforms("eval_augment", self.given["eval_augment"])

    def build(self, sample: Any, index: int) -> Batch:
        parts = _parts_of(sample)
        sides = {key: self._given_for(key, parts.pop(key)) for key in SIDES if key in parts}
        samples, starts = self._segments_of(sides)
        starts = starts + whole_number("The sample's start", parts.pop("start", 0), minimum=0)
        indices = index + np.arange(len(samples))
        others: Batch = {"index": torch.from_numpy(indices), "start": torch.from_numpy(starts)}
        for key, column in self.columns_of(parts).items():
            others[key] = column * len(samples) if isinstance(column, list) else torch.cat([column] * len(samples))

        draws = Draws.for_evaluation(self.settings["split_seed"], indices)
        stages = self._stages(has_targets="output" in sides)
        batch = self._preparation.batch(samples, others, stages, draws, lambda _: sides["input"][0].origin)
        if "text" in batch and self._tokenizer is not None:
            tokens = padded_tokens(self._tokenizer, batch["text"], self.settings["token_pad"])
            batch["tokens"], batch["tokens_length"] = map(torch.from_numpy, tokens)
        return batch

    def rows_in(self, batch: Batch) -> int:
        return len(next(iter(batch.values()))) if self.settings["segment_length"] else 1

    def steps(self) -> list[dict[str, Any]]:
        settings, frontend = self.settings, self._preparation.frontend
        formats = [{name: each[name] for name in ("ext", "dim", "resolution")} for each in settings["inputs"]]
        steps: list[dict[str, Any]] = [{"step": "decode", "inputs": formats, "layout": "float32 [T, D]"}]
        if settings["mono"]:
            steps.append({"step": "average_channels"})
        if self._preparation.rate:
            steps.append({"step": "resample", "rate": self._preparation.rate, "method": "soxr HQ"})
        if settings["segment_length"]:
            steps.append({"step": "segment", "length": settings["segment_length"]})
        stages = self._stages(has_targets=bool(settings["outputs"]))
        if stages.early:
            steps += [own_step("eval_augment", each) for each in stages.early.transforms]
        if frontend:
            steps.append({"step": "log_mel", **asdict(frontend), "frame_ms": 25, "hop_ms": 10})
        for key, statistics in self._preparation.statistics.items():
            steps.append({"step": "normalize", "key": key, **statistics._asdict()})
        if stages.late:
            steps += [own_step("eval_augment", each) for each in stages.late.transforms]
        if self.given["tokenizer"] is not None:
            steps.append(own_step("tokenizer", self.given["tokenizer"]))
        elif self._has_tokenizer():
            steps.append({"step": "tokenize", "tokenizer": settings["tokenizer"], "characters": settings["characters"]})
        return steps

    def restorers(self) -> dict[str, Restorer]:
        restorers = super().restorers()
        restorers |= {key: partial(self._unnormalized, key) for key in self._preparation.statistics}
        if self._streams["output"]:
            restorers.setdefault("output", lambda values, _: values)
        if self._has_tokenizer():
            restorers["tokens"] = self._texts
        return restorers

    def _has_tokenizer(self) -> bool:
        return self.given["tokenizer"] is not None or bool(self.settings["characters"] or self.settings["tokenizer"])

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        """Loaded when it is first needed, as sound alone needs none."""
        settings, given = self.settings, self.given["tokenizer"]
        if given is None and settings["characters"]:
            return Characters(settings["characters"])
        if given is None and settings["tokenizer"]:
            given = PretrainedTokenizer(settings["tokenizer"])
        tokenizer = checked_tokenizer(given)
        digest = token_digest(tokenizer)
        if digest and settings["token_digest"] not in (None, digest):
            raise ConfigError("tokenizer gives other ids than the one that the checkpoint was trained with. Give that.")
        return tokenizer

    def _stages(self, *, has_targets: bool) -> Stages:
        is_waveform = all(each.feature.is_audio for each in self._streams["input"])
        form = Signals(rate=self._preparation.rate, is_waveform=is_waveform, has_targets=has_targets, may_grow=True)
        return Stages("eval_augment", self._augment, form, has_frontend=bool(self._preparation.frontend))

    def _given_for(self, key: str, value: Any) -> list[Given]:
        count = len(self._streams[key])
        if not count:
            raise DataError(f"The sample has an {key!r}, and training had none. Leave it out.")
        if count == 1:
            return [read_given(value, f"the given {key}")]
        if not isinstance(value, list | tuple) or len(value) != count:
            raise DataError(f"Training had {count} {key}s. Expected a list with a value for each, in their order.")
        return [read_given(each, f"the given {key} {number}") for number, each in enumerate(value)]

    def _segments_of(self, sides: Mapping[str, list[Given]]) -> tuple[list[Sample], np.ndarray]:
        """The stored values of each segment, and where it starts."""
        pairs = [(key, *pair) for key in sides for pair in zip(self._streams[key], sides[key], strict=True)]
        read = [(key, stream.read(given, mono=self.settings["mono"])) for key, stream, given in pairs]
        resolutions = [stream.resolution for _, stream, _ in pairs]
        alignment = Alignment.of(np.array([[len(values)] for _, values in read]), resolutions)
        if alignment.problems:
            raise DataError(alignment.message(0, [given.origin for *_, given in pairs]))
        windows, _ = cut(alignment.lengths, max(resolutions), LengthLimits(self.settings["segment_length"]))

        def side(key: str, start: int, steps: int) -> np.ndarray:
            resolution = self._streams[key][0].resolution
            first, count = start // resolution, steps // resolution
            own = [values for owner, values in read if owner == key]
            return side_by_side([each if len(each) == 1 else each[first : first + count] for each in own], count)

        spans = zip(windows.starts.tolist(), windows.lengths.tolist(), strict=True)
        return [{key: side(key, *span) for key in sides} for span in spans], windows.starts

    def _unnormalized(self, key: str, values: Any, batch: Batch) -> Any:
        """[B, T, D], or a list with [T, D] for each sample."""
        if isinstance(values, list | tuple):
            return [self._unnormalized(key, as_array(each, f"The {key}")[None], batch)[0] for each in values]
        mean, std = (torch.tensor(each, dtype=torch.float32) for each in self._preparation.statistics[key])
        frames = torch.tensor(as_array(values, f"The {key}"), dtype=torch.float32)
        check_shape(f"the {key}", frames.shape, ("B", "T", len(mean)))
        return frames * std + mean

    def _texts(self, values: Any, batch: Batch) -> list[str]:
        return texts_of(values, batch, self._tokenizer, self.settings["token_pad"])


def _parts_of(sample: Any) -> dict[str, Any]:
    if not isinstance(sample, Mapping) or "sampling_rate" in sample:
        return {"input": sample}
    parts = dict(sample)
    if "audio" in parts and "input" not in parts:  # as `columns` and Hugging Face's tables call it
        parts["input"] = parts.pop("audio")
    require_keys(parts, ["input"])
    return parts


def _joined_statistics(streams: Sequence[ServedFeature]) -> Statistics:
    return Statistics.joined([each.statistics or Statistics.neutral(each.dim) for each in streams])
