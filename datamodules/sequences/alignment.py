"""How long an utterance is, given the frames of each of its features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MOST_DISAGREEMENT = 0.1
_SHORT = 40


class Alignment(NamedTuple):
    """The length of each utterance, and what is wrong with those whose features disagree."""

    lengths: np.ndarray
    """Each utterance's time steps: those of its shortest feature, in whole frames of the coarsest."""
    steps: np.ndarray
    """The stored numbers of steps: [features, utterances]."""
    problems: dict[int, str]

    @classmethod
    def of(cls, frames: np.ndarray, resolutions: Sequence[int]) -> "Alignment":
        """`frames` is [features, utterances]."""
        unit = max(resolutions)
        steps = frames * np.array(resolutions)[:, None]
        # A single frame describes the whole utterance, unless it is the odd one out and so a cut file.
        single = frames == 1
        timed = ~(single & (2 * single.sum(1, keepdims=True) >= (frames > 0).sum(1, keepdims=True)))
        longest = np.where(timed, steps, 0).max(0)
        shortest = np.where(timed.any(0), np.where(timed, steps, longest).min(0), unit)
        disagrees = (longest > _SHORT) & (longest - shortest > _MOST_DISAGREEMENT * longest)
        problems = dict.fromkeys(np.flatnonzero(shortest < unit).tolist(), f"are below one frame of {unit}")
        problems |= dict.fromkeys(np.flatnonzero(disagrees).tolist(), "disagree by more than 10%")
        return cls(shortest // unit * unit, steps, dict(sorted(problems.items())))

    def message(self, utterance: int, files: Sequence[str]) -> str:
        counts = self.steps[:, utterance]
        sizes = ", ".join(f"{file} has {count:,}" for file, count in zip(files, counts, strict=True))
        return f"Lengths in time steps {self.problems[utterance]}: {sizes}. Check dim and resolution."
