"""Checking the five arrays against each other, and finding out what the labels count."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.datamodules.scenes.objects import WIDTH, Configurations, Scenes
from feedline.datamodules.scenes.rows import MOST_FLOAT32
from feedline.errors import ConfigError, DataError
from feedline.storage.columns import Column
from feedline.util.arguments import optional_whole_number

MOST_EMPTY_EXAMPLES = 10**6


class Labelling(NamedTuple):
    """What the labels of scenes count, and their type."""

    task: str
    label_type: str
    side: str | None


class Examples(NamedTuple):
    """The objects and labels of all examples."""

    targets: Column
    refs: Column
    labels: np.ndarray | Column | None

    @classmethod
    def of(cls, scenes: Scenes, labelling: Labelling, origin: str) -> "Examples":
        """The examples in arrays that have passed `checked`."""
        targets, refs = (
            Column.of_counts(np.asarray(rows, np.float32), np.bincount(owners, minlength=scenes.examples or 0))
            for rows, owners in ((scenes.targets, scenes.t_batch), (scenes.refs, scenes.r_batch))
        )
        if scenes.labels is None:
            return cls(targets, refs, None)
        labels = _typed(scenes.labels, labelling.label_type, origin)
        sides = {"targets": targets, "refs": refs}
        fitting = [name for name, side in sides.items() if len(side.rows) == len(labels)]
        if labelling.task == "scene":
            if len(labels) != scenes.examples:
                raise DataError(
                    f"{origin} has one label for each object of {fitting[0]}. Set task='object', or count from 0."
                )
            return cls(targets, refs, labels)
        if not fitting:
            raise DataError(f"{origin} has one label for each example, not for each object. Set task='scene'.")
        if labelling.side not in (None, *fitting):
            raise DataError(f"The labels of {origin} count the objects of {fitting[0]}. Leave labelled_side unset.")
        if labelling.side is None and len(fitting) == 2 and not np.array_equal(targets.offsets, refs.offsets):
            raise DataError(
                f"The {len(labels):,} labels of {origin} fit the objects of both targets and refs. Set "
                "labelled_side='refs', as SpatialSim's generator writes them, or 'targets'."
            )
        return cls(targets, refs, Column(labels, sides[labelling.side or fitting[0]].offsets))


def checked_configurations(configurations: Configurations) -> Configurations:
    objects, counts, ids = map(_array, Configurations._fields, configurations, (2, 1, 1))
    whole = counts.dtype.kind == ids.dtype.kind == "i" and counts.min() >= 0
    if not whole or objects.shape != (counts.sum(), WIDTH) or len(ids) != len(counts) or not len(objects):
        raise DataError(f"Give objects [sum of counts, {WIDTH}], and a whole count and id for each scene.")
    return Configurations(objects, counts, ids)


def from_python(arrays: Any, *, labels_of_objects: bool = False) -> Scenes:
    if not isinstance(arrays, Scenes) and not (isinstance(arrays, list | tuple) and len(arrays) == 5):
        raise ConfigError("A source must be one path, or the five arrays (targets, t_batch, refs, r_batch, labels).")
    given = Scenes(*arrays)
    targets, refs = _array("targets", given.targets, 2), _array("refs", given.refs, 2)
    width = targets.shape[1] or refs.shape[1]
    scenes = Scenes(
        targets if len(targets) else targets.reshape(0, width),
        _array("t_batch", given.t_batch, 1),
        refs if len(refs) else refs.reshape(0, width),
        _array("r_batch", given.r_batch, 1),
        None if given.labels is None else _array("labels", given.labels, 1),
        optional_whole_number("examples", given.examples),
    )
    for rows, owners in (("targets", "t_batch"), ("refs", "r_batch")):
        counts = [len(getattr(scenes, name)) for name in (rows, owners)]
        if counts[0] != counts[1]:
            raise DataError(f"{rows} has {counts[0]:,} rows and {owners} has {counts[1]:,}. Give one number a row.")
    seen, labels = examples_seen(scenes), 0 if scenes.labels is None else len(scenes.labels)
    if given.examples is None and not labels_of_objects and labels > seen and labels not in (len(targets), len(refs)):
        raise DataError(
            f"There are {labels:,} labels, and t_batch and r_batch reach {seen:,} examples. Give one label for each, "
            f"or if the last examples are empty, say so with Scenes(..., examples={labels})."
        )
    return checked(scenes, lambda name, row: f"{name}[{row}]" if name != "labels" else name)


def checked(scenes: Scenes, where: Callable[[str, int], str]) -> Scenes:
    """The scenes with int64 example numbers, and `examples` set.

    `where` names a row of "t_batch", "r_batch" or "labels".
    """
    most = len(scenes.targets) + len(scenes.refs) + MOST_EMPTY_EXAMPLES
    for name in ("t_batch", "r_batch"):
        owners = getattr(scenes, name)
        faults = {
            "no whole number from 0 on": (owners < 0) | (owners != np.floor(owners)),
            f"beyond the limit of {MOST_EMPTY_EXAMPLES:,} empty examples": owners >= most,
            "lower than the one before. Sort the rows by example": np.diff(owners.astype(float), prepend=0) < 0,
        }
        for fault, wrong in faults.items():
            if wrong.any():
                row = int(wrong.argmax())
                raise DataError(f"{where(name, row)}: the example number {owners[row]:g} is {fault}.")
    seen = examples_seen(scenes)
    examples = seen if scenes.examples is None else scenes.examples
    if not seen <= examples <= most:
        raise DataError(f"examples={examples}, but t_batch and r_batch reach {seen:,} examples. Correct it.")
    fits = (examples, *filter(None, (len(scenes.targets), len(scenes.refs))))
    if scenes.labels is not None and len(scenes.labels) not in fits:
        raise DataError(
            f"{where('labels', 0)}: {len(scenes.labels):,} labels fit neither the {examples:,} examples (numbered "
            f"from 0), the {len(scenes.targets):,} objects of targets nor the {len(scenes.refs):,} of refs. Give "
            "one label for each of any of these."
        )
    t_batch, r_batch = scenes.t_batch.astype(np.int64), scenes.r_batch.astype(np.int64)
    return scenes._replace(t_batch=t_batch, r_batch=r_batch, examples=examples)


def examples_seen(scenes: Scenes) -> int:
    return 1 + max((int(owners.max()) for owners in (scenes.t_batch, scenes.r_batch) if len(owners)), default=-1)


def _typed(labels: np.ndarray, label_type: str, origin: str) -> np.ndarray:
    if label_type == "float":
        return labels.astype(np.float32)
    odd = labels[(labels != np.floor(labels)) | (abs(labels) >= 2.0**63)]
    if len(odd):
        raise DataError(f"{origin} has the label {odd[0]:g}, which is no whole number. Set label_type='float'.")
    return labels.astype(np.int64)


def _array(name: str, values: Any, ndim: int) -> np.ndarray:
    try:
        array = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"{name} cannot become an array: {error}. Give rows of one length, in a type that NumPy has."
        ) from error
    if values is None or not len(np.atleast_1d(array)):
        return np.empty(array.shape if array.ndim == ndim else (0,) * ndim)
    array = array[:, 0] if array.shape[1:] == (1,) and ndim == 1 else array
    if array.ndim != ndim or array.dtype.kind not in "biuf":
        shape = "[rows, features]" if ndim == 2 else "[rows]"
        raise DataError(f"{name} must be numbers of the shape {shape}, but is {array.dtype} {list(array.shape)}.")
    finite = abs(array.astype(float)) <= MOST_FLOAT32
    if not finite.all():
        raise DataError(f"{name}[{np.argwhere(~finite)[0, 0]}] holds a NaN or an infinity. Give finite values.")
    return array.astype(np.int64 if array.dtype.kind == "b" else array.dtype)  # a copy, safe from later changes
