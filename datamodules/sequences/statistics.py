"""Each dimension's mean and population deviation, over whole files."""

from typing import NamedTuple

import numpy as np

from feedline.datamodules.sequences.corpus import Corpus

_LEAST_DEVIATION = 1e-8


class Statistics(NamedTuple):
    mean: np.ndarray
    std: np.ndarray


def feature_statistics(corpus: Corpus, feature: int, utterances: np.ndarray) -> Statistics:
    """Of F0, only the voiced frames count. A constant dimension gets the deviation 1."""
    described = corpus.features[feature]
    count, mean, squares = np.zeros((3, described.dim))
    for utterance in utterances.tolist():
        values = corpus.values(feature, utterance)
        counted = values > 0 if described.ext.lower().endswith(".f0") else np.ones(values.shape, bool)
        count += counted.sum(0)
        # Welford's update, a file at a time.
        before = np.where(counted, values - mean, 0)
        mean += before.sum(0) / np.maximum(count, 1)
        squares += (before * (values - mean)).sum(0)
    std = np.sqrt(np.maximum(squares, 0) / np.maximum(count, 1))
    return Statistics(mean, np.where(std < _LEAST_DEVIATION, 1.0, std))
