"""Depth maps, which follow their cameras' geometry. No two of their values are blended, as 0 may mark a hole."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.patterns import matches_any
from feedline.datamodules.trajectories.pictures import CameraGeometry
from feedline.draws import Draws
from feedline.errors import ConfigError

_LEAST_SIDE = 8
_KINDS_OF_VIEW = re.compile(r"depths?|images?|imgs?|rgb|colou?r|segmentation|maps?|[\W_]")


def checked_depth_maps(given: Any) -> list[str] | None:
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Sequence) or not all(isinstance(each, str) for each in given):
        raise ConfigError(f"depth_maps takes a list of keys or patterns, such as ['*_depth'], but is {given!r}.")
    return list(given)


def map_size(shape: Sequence[int]) -> tuple[int, int] | None:
    """The height and width, if this is [H, W], [H, W, 1] or [1, H, W]."""
    sides = [side for side in shape if side != 1]
    if len(sides) != 2 or len(shape) > 3 or min(sides) < _LEAST_SIDE or shape[1] == 1:
        return None
    return sides[0], sides[1]


def is_depth_map(name: str, layout: Layout, patterns: list[str] | None, *, is_marked: bool) -> bool:
    if layout.kind != "numbers" or map_size(layout.shape) is None:
        return False
    if patterns is None:
        return is_marked or "depth" in f"{name} {layout.stored_name}".lower()
    return matches_any(name, patterns)


def resized_size(layout: Layout, pictures: CameraGeometry) -> tuple[int, int]:
    """The size of a picture or a depth map, before it is cropped."""
    return pictures.resizing.resized_size(map_size(layout.shape) or (layout.shape[0], layout.shape[1]))


def camera_of(depth: Layout, layouts: Mapping[str, Layout], pictures: CameraGeometry) -> str | None:
    """The camera of the same size and, but for words such as "rgb" and "depth", of the same stored name.

    Failing that, the only one whose name goes on from the map's, as `obs/front_image` does from `obs/depth`.
    """
    size, view = resized_size(depth, pictures), _view_of(depth)
    cameras = {name: each for name, each in layouts.items() if each.kind == "picture"}
    views = {name: _view_of(each) for name, each in cameras.items() if resized_size(each, pictures) == size}
    namesakes = [name for name in views if views[name] == view]
    if namesakes:
        return namesakes[0]
    longer = [name for name in views if views[name].startswith(view)]
    return longer[0] if len(longer) == 1 else None


def cut_shape(layout: Layout, pictures: CameraGeometry) -> list[int]:
    """The shape of one map in a batch."""
    sides = iter(pictures.cropping.output_size or resized_size(layout, pictures))
    return [side if side == 1 else next(sides) for side in layout.shape]


def cut_maps(values: np.ndarray, layout: Layout, pictures: CameraGeometry, draws: Draws | None) -> np.ndarray:
    """[B, ...] maps, resized by their nearest values and cropped as pictures are under these draws."""
    stored, resized = map_size(layout.shape), resized_size(layout, pictures)
    size = pictures.cropping.output_size or resized
    if stored is None or stored == resized == size:
        return values
    rows, columns = (((2 * np.arange(new) + 1) * old) // (2 * new) for old, new in zip(stored, resized, strict=True))
    windows = pictures.cropping.windows(np.full((len(values), 2), resized), size, draws)
    maps = values.reshape(len(values), -1, *stored)
    cut = np.empty((*maps.shape[:2], *size), values.dtype)
    for sample, (top, left, _) in enumerate(windows.tolist()):
        cut[sample] = maps[sample].take(rows[top : top + size[0]], 1).take(columns[left : left + size[1]], 2)
    return cut.reshape(*values.shape[: -len(layout.shape)], *cut_shape(layout, pictures))


def _view_of(layout: Layout) -> str:
    return _KINDS_OF_VIEW.sub("", layout.stored_name.lower())
