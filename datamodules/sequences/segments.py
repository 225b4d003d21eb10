"""Cutting utterances into samples, and leaving out those of the wrong length."""

import numpy as np

from feedline.datamodules.sequences.recipe import LengthLimits
from feedline.errors import ConfigError
from feedline.layouts.windows import Windows


def cut(lengths: np.ndarray, unit: int, limits: LengthLimits) -> tuple[Windows, dict[str, int]]:
    """The segments, in whole frames of `unit` steps, and how many utterances each limit has left nothing of."""
    step = limits.segment // unit * unit if limits.segment else max(int(lengths.max()), 1)
    if not step:
        raise ConfigError(f"segment_length={limits.segment} is below one frame of {unit} steps. Raise it.")
    windows = Windows.cut(lengths, step, least=(limits.least or 0) // unit * unit)
    if not windows:
        longest = min(lengths.max(), step)
        raise ConfigError(f"min_length={limits.least} leaves no sample: the longest has {longest} steps. Lower it.")
    before = _count_owners(windows)
    left_out = {f"min_length={limits.least}": len(lengths) - before}
    if limits.most is not None:
        kept = windows.lengths <= limits.most
        if not kept.any():
            shortest = windows.lengths.min()
            raise ConfigError(
                f"max_length={limits.most} leaves no sample: the shortest has {shortest} steps. Raise it."
            )
        windows = Windows(windows.owners[kept], windows.starts[kept], windows.lengths[kept])
        left_out[f"max_length={limits.most}"] = before - _count_owners(windows)
    return windows, {limit: count for limit, count in left_out.items() if count}


def _count_owners(windows: Windows) -> int:
    return int(np.count_nonzero(np.diff(windows.owners))) + 1
