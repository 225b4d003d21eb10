"""Zarr chunks that are not there: lost in copying, or never written because they held only zeros."""

import re
import warnings

from feedline.datamodules.trajectories.frames import Frames
from feedline.errors import DataError

_MOSTLY_ZERO = re.compile(r"reward|done|terminal|terminat|truncat|timeout|success|contact|(?<![a-z])is_", re.IGNORECASE)


def refuse_missing_chunks(frames: Frames) -> None:
    """Only in a key that is zero for long stretches, such as a reward or a flag, is a missing chunk ordinary."""
    problems = frames.missing_chunks()
    are_flags = {frames.stored_names[name] for name, key in frames.keys.items() if key.dtype == "bool"}
    advice = (
        "The copy may be incomplete, so fetch it again. But Zarr also leaves a chunk unwritten if it holds only the "
        "fill value, which is usually 0. If that is so here, set missing_chunks='fill'."
    )
    for name, problem in problems.items():
        if "action" in name.lower():
            raise DataError(f"{problem} {advice}")
        if name not in are_flags and not _MOSTLY_ZERO.search(name):
            raise DataError(f"{problem} {advice} Or name the other keys in keys.")
    if problems:
        warnings.warn(f"{next(iter(problems.values()))} {advice}", stacklevel=1)
