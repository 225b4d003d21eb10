"""albumentations' transforms, of versions 1 and 2, on a sample. The library itself is never imported."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from feedline.samples.pixels import as_array, as_writable
from feedline.samples.settings import Setting, in_force
from feedline.samples.stage import Sample, WrongResult
from feedline.samples.targets import Targets
from feedline.samples.vision import class_names

# What each release calls the value that pads a mask.
_MASK_FILLS = ("fill_mask", "mask_value", "cval_mask", "mask_pad_val", "pad_cval_mask")
_TARGET_TABLES = ("_additional_targets", "_key2func", "_available_keys")  # what `add_targets` writes to
_PADDING = -(2**24)
"""The first of the numbers that mark padding until each target gets its own, as all masks share one fill."""
_MOST_MARKS = 256


def is_albumentations(transform: Any) -> bool:
    return bool(class_names(transform, "albumentations."))


def moves_targets(transform: Any) -> bool:
    """Whether it takes more than the image."""
    takes_more = any("DualTransform" in class_names(leaf, "albumentations.") for leaf in _leaves(transform))
    return takes_more or bool(getattr(transform, "processors", None))


def own_leaves(transform: Any) -> list[Any]:
    """The transforms that run the user's code, which may move the image alone."""
    return [
        leaf
        for leaf in _leaves(transform)
        if not type(leaf).__module__.startswith("albumentations.") or "Lambda" in class_names(leaf, "albumentations.")
    ]


def coloured_keys(transform: Any) -> list[str]:
    """The second images that the user's `additional_targets` gives the image's colour changes."""
    return [key for key, kind in getattr(transform, "additional_targets", {}).items() if kind == "image"]


class Pipeline:
    """A transform or a composition, as a function of a sample.

    A second image that the user's `additional_targets` names is treated as that says. Any other only follows geometry.
    """

    def __init__(self, transform: Any, targets: Targets) -> None:
        self._transform, self._targets = transform, targets
        seconds, coloured = (*targets.blended, *targets.unblended), coloured_keys(transform)
        added = [key for key in seconds if key not in getattr(transform, "additional_targets", {})]
        self._names = {key: f"{key}, moved" if key in added else key for key in ("image", *targets.keys)}
        """The name of each key in a call."""
        self._whites = {key: np.float32(white) for key, white in targets.whites.items() if key in coloured}
        self._marked = [
            key for key in seconds if key not in coloured and (key in targets.unblended or key not in added)
        ]
        """The second images that go as masks, and so get the marks."""
        self._settings: list[Setting] = []
        """The attributes that have another value during a call."""
        self._fills: dict[int, int] = {}
        """What each mark stands for in the mask."""
        if targets:
            self._add_targets(added)
            self._mark_padding()
            self._ignore_padding()

    def __call__(self, sample: Sample) -> Sample:
        pictures = {key: as_writable(sample[key]) for key in self._names}
        given = pictures | {key: pictures[key] / white for key, white in self._whites.items()}
        given |= {key: pictures[key].astype(np.float32, copy=False) for key in self._marked}
        if self._targets.has_mask:
            given["mask"] = given["mask"][..., 0]
        with in_force(self._settings):
            result = self._transform(**{self._names[key]: values for key, values in given.items()})
        if not isinstance(result, Mapping) or not result.keys() >= set(self._names.values()):
            raise WrongResult(f"a {type(result).__name__} without {list(given)}. Return the dict of all targets")
        changed = {key: as_array(result[name]) for key, name in self._names.items()}
        changed |= {key: changed[key] * white for key, white in self._whites.items()}
        for key in self._marked:
            is_padding = (changed[key] >= _PADDING) & (changed[key] < _PADDING + _MOST_MARKS)
            changed[key] = np.where(is_padding, 0, changed[key]).astype(pictures[key].dtype, copy=False)
        if self._targets.has_mask:
            changed["mask"] = self._filled(changed["mask"][..., 0].astype(np.int32))
        return sample | changed

    def _filled(self, mask: np.ndarray) -> np.ndarray:
        for mark, fill in self._fills.items():
            if mark != _PADDING:
                mask[mask == mark] = fill
        mask[mask <= _PADDING // 2] = self._targets.mask_fill or 0
        return mask

    def _add_targets(self, keys: list[str]) -> None:
        for leaf in _leaves(self._transform):
            names = class_names(leaf, "albumentations.")
            if "Morphological" in names and hasattr(leaf, "_key2func"):
                on_floats = {"mask": partial(_on_floats, leaf.apply_to_mask)}
                self._settings.append((leaf, "_key2func", leaf._key2func | on_floats))
            elif keys and "DualTransform" in names and not _is_dropout(leaf):
                blended = self._targets.blended if _is_geometry(leaf) else ()
                kinds = {self._names[key]: "image" if key in blended else "mask" for key in keys}
                self._settings += _with_targets(leaf, kinds)
        if keys and getattr(self._transform, "strict", False) and hasattr(self._transform, "transforms"):
            self._settings.append((self._transform, "strict", False))  # which refuses a key that it was not told of

    def _mark_padding(self) -> None:
        """Marks the padding where the mask is to get `mask_fill`, or a second image must not get the mask's fill."""
        for leaf in filter(_is_geometry, _leaves(self._transform)):
            for name in vars(leaf).keys() & _MASK_FILLS:
                fill = int(np.max(getattr(leaf, name) or 0))
                if self._marked or (self._targets.mask_fill and not fill):
                    mark = _PADDING + len(self._fills) + 1 if fill else _PADDING
                    self._fills[mark] = fill
                    self._settings.append((leaf, name, mark))

    def _ignore_padding(self) -> None:
        """A crop that seeks an object would take padding for one."""
        for leaf in _leaves(self._transform):
            if "ignore_values" in vars(leaf):
                ignored = [*(leaf.ignore_values or ()), *self._fills, self._targets.mask_fill or 0]
                self._settings.append((leaf, "ignore_values", ignored))


def _with_targets(leaf: Any, kinds: dict[str, str]) -> list[Setting]:
    """The settings under which it takes these targets too."""
    copies = [(leaf, name, copy(getattr(leaf, name))) for name in _TARGET_TABLES if hasattr(leaf, name)]
    with in_force(copies):
        leaf.add_targets(getattr(leaf, "_additional_targets", {}) | kinds)
        return [(leaf, name, getattr(leaf, name)) for _, name, _ in copies]


def _on_floats(function: Callable[..., np.ndarray], mask: np.ndarray, **parameters: Any) -> np.ndarray:
    """OpenCV's morphology takes no int32."""
    return function(mask.astype(np.float32), **parameters).astype(mask.dtype)


def _is_dropout(leaf: Any) -> bool:
    is_in_package = bool(class_names(leaf, "albumentations.augmentations.dropout"))
    return is_in_package or "PixelDropout" in class_names(leaf, "albumentations.")


def _leaves(transform: Any) -> list[Any]:
    members = getattr(transform, "transforms", None)
    return [transform] if members is None else [leaf for member in members for leaf in _leaves(member)]


def _is_geometry(leaf: Any) -> bool:
    """Dropouts take masks too, but hide pixels and move none."""
    packages = ("albumentations.augmentations.geometric", "albumentations.augmentations.crops")
    return any(class_names(leaf, package) for package in packages)
