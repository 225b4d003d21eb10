"""Refusing a split whose keys do not fit the arguments, or whose episodes are damaged."""

from collections.abc import Mapping

from feedline.datamodules.trajectories.choice import (
    Episodes,
)
from feedline.datamodules.trajectories.depth import resized_size
from feedline.datamodules.trajectories.formats.base import Key
from feedline.datamodules.trajectories.joints import Arrangement
from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.recipe import BatchOptions
from feedline.errors import ConfigError, DataError


def refuse_unfit_keys(layouts: Mapping[str, Layout], options: BatchOptions, arrangement: Arrangement) -> None:
    """Refuses a key that the arguments cannot apply to, or that has the name of one that they add."""
    window, pictures = options.window, options.pictures
    added = {f"{name}_mask": "a window's mask" for name in window}
    added |= {f"{name}_dims": "the mask of pad_to" for name in arrangement.pad_to}
    added |= {f"{name}_origin": "what relative subtracts" for name in arrangement.relative}
    for name, layout in layouts.items():
        if layout.kind == "text" and name in (*window, *options.normalization.named):
            raise ConfigError(f"{name!r} holds text, so window and normalize cannot name it.")
        if name in added:
            raise ConfigError(f"The stored key {name!r} has the name of {added[name]}. Leave it out of keys.")
        if layout.kind == "picture" and name in options.normalization.named and pictures.dtype == "uint8":
            raise ConfigError(f"normalize names the pictures {name!r}, which dtype='uint8' cannot hold then.")
        if layout.kind in ("picture", "depth"):
            pictures.check_crop(name, Key((*resized_size(layout, pictures), 3), "uint8"))


def refuse_damaged_episodes(damaged: Mapping[int, str], episodes: Episodes, split: str, *, skip: bool) -> None:
    """Refuses a split with a damaged episode or, where those are skipped, with no sound one."""
    if len(damaged) == len(episodes):
        others = f" None of the {len(episodes):,} episodes is sound." if len(episodes) > 1 else ""
        raise DataError(damaged[0] + others)
    if damaged and not skip:
        raise DataError(
            f"{damaged[min(damaged)]} Set on_error='skip' to leave out the {len(damaged):,} "
            f"damaged episode(s) of the {len(episodes):,} in '{split}'."
        )
