"""Each dimension's mean and population deviation, over whole files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.resampling import as_floats
from feedline.datamodules.sequences.sound.log_mel import LogMel
from feedline.datasets.moments import Moments
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

MOST_ANALYSED = 10_000
"""The utterances from which a front end's statistics come."""

_LEAST_DEVIATION = 1e-8


class Statistics(NamedTuple):
    """A mean and a deviation for each dimension."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def neutral(cls, dim: int) -> "Statistics":
        """Statistics that leave values as they are."""
        return cls(np.zeros(dim), np.ones(dim))

    @classmethod
    def joined(cls, parts: Sequence["Statistics"]) -> "Statistics":
        """The statistics of features that lie side by side."""
        return cls(np.concatenate([each.mean for each in parts]), np.concatenate([each.std for each in parts]))

    def normalized(self, values: np.ndarray) -> np.ndarray:
        """The normalised values in float32, as the kernel for packs computes them."""
        return (values - self.mean.astype(np.float32)) / self.std.astype(np.float32)


def feature_statistics(corpus: Corpus, feature: int, utterances: np.ndarray) -> Statistics:
    """A feature's statistics. Of F0, only the voiced frames count, and a constant dimension gets the deviation 1."""
    moments, is_f0 = Moments(corpus.features[feature].dim), corpus.features[feature].ext.lower().endswith(".f0")
    for utterance in utterances.tolist():
        by_dimension = np.ascontiguousarray(corpus.values(feature, utterance).T)
        if is_f0:
            for dimension, values in enumerate(by_dimension):
                moments.add(values[values > 0][None, None], dimension)
        else:
            moments.add(by_dimension[:, None])
    return Statistics(moments.mean, moments.std(_LEAST_DEVIATION))


def frontend_statistics(corpus: Corpus, frontend: LogMel, utterances: np.ndarray, workers: int) -> Statistics:
    def moments_of(some: np.ndarray) -> Moments:
        moments = Moments(frontend.bins)
        for utterance in some.tolist():
            frames = frontend.features(as_floats(corpus.rows(0, utterance))[:, 0], corpus.sample_rates[0]).frames
            moments.add(_by_dimension(frames))
        return moments

    total, chosen = Moments(frontend.bins), utterances[evenly_spaced(len(utterances), MOST_ANALYSED)]
    for moments in scan(moments_of, chosen, workers, "Measuring features", chunk=32):
        total.merge(moments)
    return Statistics(total.mean, total.std(_LEAST_DEVIATION))


def own_statistics(frames: np.ndarray) -> Statistics:
    """The statistics of one utterance's [T, D]."""
    deviations = frames.std(0, dtype=np.float64)
    return Statistics(frames.mean(0, dtype=np.float64), np.where(deviations < _LEAST_DEVIATION, 1, deviations))


def _by_dimension(frames: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(frames.T, np.float64)[:, None]
