"""The utterances of one split, packed and aligned."""

import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from feedline.datamodules.sequences.features import Feature, decode_frames, is_time_last
from feedline.datamodules.sequences.names import files_of
from feedline.errors import DataError
from feedline.storage.columns import Column
from feedline.storage.entries import Entry
from feedline.storage.packs import open_pack, parse_each
from feedline.storage.urls import locate

INT16_SCALE = 1 / 32768

_MOST_DISAGREEMENT, _SHORT = 0.1, 40


class Corpus:
    """Each feature has a column of int16 rows, of float32 rows, or both where files differ."""

    def __init__(
        self,
        names: list[str],
        features: Sequence[Feature],
        cache_dir: str | os.PathLike | None,
        workers: int,
        origin: str | None,
    ) -> None:
        self.names, self.features = np.array(names), list(features)
        files = list(zip(*(files_of(feature, names) for feature in features), strict=True))
        time_last = list(map(is_time_last, features, zip(*files, strict=True)))
        parse = partial(parse_each, partial(_read_utterance, features, time_last), files, workers)
        options = [(feature.ext, feature.dim, feature.is_raw) for feature in features]
        everything = [file for utterance in files for file in utterance]
        source = [origin, [str(locate(feature.folder)) for feature in features], options] if origin else None
        self.pack = open_pack(
            "sequences-1", everything, options, parse, size=len(names), cache_dir=cache_dir, source=source
        )
        self.damaged = dict(self.pack.damaged)

        self.frames = np.zeros((len(features), len(names)), np.int64)
        for number in range(len(features)):
            for column in self.columns(number):
                self.frames[number] += np.diff(column.offsets)
        self.sample_rates = [self._sample_rate(number, files) for number in range(len(features))]
        self.unit = max(feature.resolution for feature in features)
        self.lengths = self._align(files)

    def columns(self, feature: int) -> list[Column]:
        return [
            self.pack.columns[key] for key in (f"{feature}_int16", f"{feature}_float32") if key in self.pack.columns
        ]

    def values(self, feature: int, utterance: int) -> np.ndarray:
        """float64 [frames, dim], with audio on -1 to 1."""
        rows = max((column.of(utterance) for column in self.columns(feature)), key=len)
        return rows * INT16_SCALE if rows.dtype == np.int16 else rows.astype(np.float64)

    def _sample_rate(self, feature: int, files: list[tuple[Entry, ...]]) -> int:
        """The commonest. Files at another count as damaged."""
        if "rates" not in self.pack.columns:
            return 0
        column = self.pack.columns["rates"]
        utterances, rates = np.flatnonzero(np.diff(column.offsets)), column.rows[:, feature]
        found, counts = np.unique(rates, return_counts=True)
        usual = int(found[counts.argmax()])
        for utterance, rate in zip(utterances[rates != usual].tolist(), rates[rates != usual], strict=True):
            self.damaged[utterance] = (
                f"{files[utterance][feature]} is at {rate} Hz, and most files at {usual} Hz. Resample it."
            )
        return usual

    def _align(self, files: list[tuple[Entry, ...]]) -> np.ndarray:
        """Each utterance's finest steps: those of its shortest feature, in whole frames of the coarsest."""
        steps = self.frames * np.array([[feature.resolution] for feature in self.features])
        # A single frame describes the whole utterance, unless it is the odd one out and so a cut file.
        single = self.frames == 1
        timed = ~(single & (2 * single.sum(1, keepdims=True) >= (self.frames > 0).sum(1, keepdims=True)))
        longest = np.where(timed, steps, 0).max(0)
        shortest = np.where(timed.any(0), np.where(timed, steps, longest).min(0), self.unit)
        disagrees = (longest > _SHORT) & (longest - shortest > _MOST_DISAGREEMENT * longest)
        for utterance in np.flatnonzero(disagrees | (shortest < self.unit)).tolist():
            sizes = ", ".join(
                f"{file} has {count:,}" for file, count in zip(files[utterance], steps[:, utterance], strict=True)
            )
            problem = "disagree by more than 10%" if disagrees[utterance] else f"are below one frame of {self.unit}"
            self.damaged.setdefault(utterance, f"Lengths in finest steps {problem}: {sizes}. Check dim and resolution.")
        return shortest // self.unit * self.unit


def _read_utterance(
    features: Sequence[Feature], time_last: list[bool], files: tuple[Entry, ...]
) -> dict[str, np.ndarray]:
    if missing := [str(file) for file in files if not file.is_file]:
        raise DataError(f"{' and '.join(missing)} is missing. Add it, or take its name off the list.")
    codecs = [partial(decode_frames, *described) for described in zip(features, time_last, strict=True)]
    streams, rates = zip(*map(Entry.decode, files, codecs), strict=True)
    return {f"{number}_{rows.dtype.name}": rows for number, rows in enumerate(streams)} | {"rates": np.array([rates])}
