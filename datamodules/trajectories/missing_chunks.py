"""Zarr chunks that are not there: lost in copying, or never written because they held only zeros."""

import re
import warnings

from feedline.datamodules.trajectories.formats.base import Key
from feedline.datamodules.trajectories.frames import Frames
from feedline.errors import DataError

_MOSTLY_ZERO = re.compile(r"reward|done|terminal|terminat|truncat|timeout|success|contact|(?<![a-z])is_", re.IGNORECASE)


def refuse_missing_chunks(frames: Frames) -> None:
    """Refuses missing chunks, except in a key that is zero for long stretches, such as a reward or a flag."""
    problems = frames.missing_chunks()
    keys = {frames.stored_names[name]: key for name, key in frames.keys.items()}
    advice = (
        "The copy may be incomplete, so fetch it again. But Zarr also leaves a chunk unwritten if it holds only the "
        "fill value, which is usually 0. If that is so here, set missing_chunks='fill'."
    )
    for name, problem in problems.items():
        if name in frames.actions:
            raise DataError(f"{problem} {advice}")
        if name not in keys or not _is_mostly_zero(name, keys[name]):
            raise DataError(f"{problem} {advice} Or name the other keys in keys.")
    if problems:
        warnings.warn(f"{next(iter(problems.values()))} {advice}", stacklevel=1)


def _is_mostly_zero(name: str, key: Key) -> bool:
    """Several numbers a frame are a measurement whatever their name, as `contact_force` is."""
    return key.dtype == "bool" or (key.is_one_number and bool(_MOSTLY_ZERO.search(name)))
