"""How sure a model is of the class that it names."""

from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError

_COARSE_TYPES = (torch.float16, torch.bfloat16, np.float16)


class ScoreColumn:
    """A "probability" only where the model gives a distribution over the classes, and else its own best "score".

    Other scores may be logits, but also sigmoids, margins or similarities, whose softmax would mean nothing.
    """

    def __init__(self) -> None:
        self._title: str | None = None
        """The first batch decides it."""

    def of(self, scores: np.ndarray, dtype: Any) -> dict[str, list[Any]]:
        """`scores` is [B, K], and was computed in `dtype`."""
        probabilities = _probabilities(scores, tolerance=2e-2 if dtype in _COARSE_TYPES else 1e-4)
        add_up = not np.isnan(probabilities).any()
        if self._title is None:
            self._title = "probability" if add_up else "score"
        if self._title == "score":
            return {"score": list(scores.max(axis=1))}
        if not add_up:
            raise ConfigError(
                "predict_step's scores added up to 1 in the first batch, as probabilities do, but later ones do not. "
                'Return logits.softmax(1), or name the columns: {"label": scores.argmax(1), "score": scores.amax(1)}.'
            )
        return {"probability": list(probabilities)}


def _probabilities(scores: np.ndarray, tolerance: float) -> np.ndarray:
    """The largest of each row that holds probabilities or their logarithms, and NaN for any other."""
    if scores.dtype.kind != "f":  # votes, or a choice without any doubt
        return np.full(len(scores), np.nan)
    are_logarithms = (scores <= 0).all(axis=1, keepdims=True)
    chances = np.where(are_logarithms, np.exp(np.minimum(scores, 0)), scores)
    add_up = (chances >= 0).all(axis=1) & (np.abs(chances.sum(axis=1) - 1) <= tolerance)
    return np.where(add_up, chances.max(axis=1), np.nan)
