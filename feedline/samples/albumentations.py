"""albumentations' transforms, of versions 1 and 2, on a sample. The library itself is never imported."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline.samples.pixels import as_array, as_writable
from feedline.samples.stage import Sample, WrongResult
from feedline.samples.targets import Targets
from feedline.samples.vision import class_names

# What each release calls the value that pads a mask.
_MASK_FILLS = ("fill_mask", "mask_value", "cval_mask", "mask_pad_val", "pad_cval_mask")
_PADDING = -(2**24)
"""Marks the padding until each target gets its own, as albumentations has one value for all masks."""


def is_albumentations(transform: Any) -> bool:
    return bool(class_names(transform, "albumentations."))


def moves_targets(transform: Any) -> bool:
    """Whether it takes more than the image."""
    takes_more = any("DualTransform" in class_names(leaf, "albumentations.") for leaf in _leaves(transform))
    return takes_more or bool(getattr(transform, "processors", None))


class Pipeline:
    """A transform or a composition, as a function of a sample.

    A second image that the user's `additional_targets` names is treated as that says. Any other only follows geometry.
    """

    def __init__(self, transform: Any, targets: Targets) -> None:
        self._transform, self._targets = transform, targets
        declared = getattr(transform, "additional_targets", {})
        self._names = {key: key for key in ("image", *targets.keys)}
        """Of each key, in a call."""
        self._settings: list[tuple[Any, str, Any]] = []
        """The attributes that have another value during a call."""
        for key in (*targets.blended, *targets.unblended):
            if key not in declared:
                self._add_target(key)
        if targets.unblended or (targets.has_mask and targets.mask_fill):
            self._mark_padding()

    def __call__(self, sample: Sample) -> Sample:
        given = {name: as_writable(sample[key]) for key, name in self._names.items()}
        if self._targets.has_mask:
            given["mask"] = given["mask"][..., 0]
        with self._adjusted():
            result = self._transform(**given)
        if not isinstance(result, Mapping) or not result.keys() >= given.keys():
            raise WrongResult(f"a {type(result).__name__} without {list(given)}. Return the dict of all targets")
        changed = {key: as_array(result[name]) for key, name in self._names.items()}
        for key in self._targets.unblended:
            changed[key] = np.where(changed[key] == _PADDING, np.float32(0), changed[key])
        if self._targets.has_mask:
            mask = changed["mask"][..., 0].astype(np.int32)
            mask[mask <= _PADDING // 2] = self._targets.mask_fill or 0
            changed["mask"] = mask
        return sample | changed

    def _add_target(self, key: str) -> None:
        is_blended = key in self._targets.blended
        name = self._names[key] = f"{key}, {'blended' if is_blended else 'unblended'}"
        for leaf in _leaves(self._transform):
            kind = "image" if is_blended and _is_geometry(leaf) else "mask"
            if "DualTransform" in class_names(leaf, "albumentations."):
                leaf.add_targets(getattr(leaf, "_additional_targets", {}) | {name: kind})
        if getattr(self._transform, "strict", False) and hasattr(self._transform, "transforms"):
            self._settings.append((self._transform, "strict", False))  # which refuses a key that it was not told of

    def _mark_padding(self) -> None:
        """Where the user has left the masks' padding at its default."""
        for leaf in filter(_is_geometry, _leaves(self._transform)):
            for name in _MASK_FILLS:
                if name in vars(leaf) and not np.any(getattr(leaf, name) or 0):
                    self._settings.append((leaf, name, _PADDING))

    @contextmanager
    def _adjusted(self) -> Iterator[None]:
        before = [(owner, name, getattr(owner, name)) for owner, name, _ in self._settings]
        for owner, name, value in self._settings:
            setattr(owner, name, value)
        try:
            yield
        finally:
            for owner, name, value in before:
                setattr(owner, name, value)


def _leaves(transform: Any) -> list[Any]:
    members = getattr(transform, "transforms", None)
    return [transform] if members is None else [leaf for member in members for leaf in _leaves(member)]


def _is_geometry(leaf: Any) -> bool:
    """Dropouts take masks too, but hide pixels and move none."""
    packages = ("albumentations.augmentations.geometric", "albumentations.augmentations.crops")
    return any(class_names(leaf, package) for package in packages)
