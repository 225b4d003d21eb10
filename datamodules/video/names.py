"""What the names of videos and of their classes tell."""

import re
from collections.abc import Iterable

import numpy as np
import torch

from feedline.layouts.label_columns import LabelColumn

_CUT_FROM = re.compile(
    r"""(?:^|/)(?:
        (v_\w+_g\d+)_c\d+  # UCF101
        | ([-\w]{11})_\d{6}_\d{6}  # Kinetics
        | ([^/]+)_[fuhl]_[cn]m_np\d+_[a-z]{2}_(?:goo|med|bad)_\d+  # HMDB51
    )(?:\.\w+)?$""",
    re.VERBOSE,
)
_SIDE = re.compile(r"(?<![a-z])(left|right)(?![a-z])|(Left|Right)(?![a-z])|(?<![A-Z])(LEFT|RIGHT)(?![A-Z])")
_OTHER_SIDE = {"left": "right", "right": "left", "Left": "Right", "Right": "Left", "LEFT": "RIGHT", "RIGHT": "LEFT"}


def origins_of(names: Iterable[str]) -> np.ndarray:
    """A number from 0 for each name, equal for the clips that were cut from one video."""
    numbers: dict[object, int] = {}
    origins = []
    for row, name in enumerate(names):
        found = _CUT_FROM.search(name)
        origins.append(numbers.setdefault(found.groups() if found else row, len(numbers)))
    return np.array(origins)


def mirrored_classes(labels: LabelColumn | None) -> torch.Tensor | None:
    """The label that each one has in a mirror, where "Swiping Left" is "Swiping Right". None if none changes."""
    if labels is None or labels.vocabulary is None:
        return None
    vocabulary, own = labels.vocabulary, list(range(len(labels.vocabulary.names)))
    twins = [vocabulary.number_of(_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name)) for name in vocabulary.names]
    mirrored = [number if twin is None else twin for number, twin in enumerate(twins)]
    return None if mirrored == own else torch.tensor(mirrored)
