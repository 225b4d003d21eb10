"""Each dimension's mean and population deviation, over whole files."""

from typing import NamedTuple

import numpy as np

from feedline.datamodules.sequences.corpus import Corpus
from feedline.datasets.moments import Moments

_LEAST_DEVIATION = 1e-8


class Statistics(NamedTuple):
    mean: np.ndarray
    std: np.ndarray


def feature_statistics(corpus: Corpus, feature: int, utterances: np.ndarray) -> Statistics:
    """Of F0, only the voiced frames count. A constant dimension gets the deviation 1."""
    moments, is_f0 = Moments(corpus.features[feature].dim), corpus.features[feature].ext.lower().endswith(".f0")
    for utterance in utterances.tolist():
        by_dimension = np.ascontiguousarray(corpus.values(feature, utterance).T)
        if is_f0:
            for dimension, values in enumerate(by_dimension):
                moments.add(values[values > 0][None, None], dimension)
        else:
            moments.add(by_dimension[:, None])
    return Statistics(moments.mean, moments.std(_LEAST_DEVIATION))
