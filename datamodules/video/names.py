"""Which files were cut from one video, as the names of published sets tell."""

import re
from collections.abc import Iterable

import numpy as np

_CUT_FROM = re.compile(
    r"""(?:^|/)(?:
        (v_\w+_g\d+)_c\d+  # UCF101
        | ([-\w]{11})_\d{6}_\d{6}  # Kinetics
        | ([^/]+)_[fuhl]_[cn]m_np\d+_[a-z]{2}_(?:goo|med|bad)_\d+  # HMDB51
    )(?:\.\w+)?$""",
    re.VERBOSE,
)


def origins_of(names: Iterable[str]) -> np.ndarray:
    """A number from 0 for each name, equal for the clips that were cut from one video."""
    numbers: dict[object, int] = {}
    origins = []
    for row, name in enumerate(names):
        found = _CUT_FROM.search(name)
        origins.append(numbers.setdefault(found.groups() if found else row, len(numbers)))
    return np.array(origins)
