"""What a few samples show of a user's own dataset: whether it is random, and which data it holds."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.util import generators
from feedline.util.indices import evenly_spaced

_PROBED, _MOST_SEEDS, _MOST_PARTS = 16, 8, 32
# Another machine may round or decode a little differently. Among few numbers, a small change is a real one.
_FEW_NUMBERS, _TOLERANCE_OF_FEW, _TOLERANCE_OF_MANY = 256, 0.001, 0.03

Mark = list[float]
"""A number that stands for one part of a sample, and how far it may stray for the same data."""
Marks = dict[int, dict[str, Mark]]
"""The marks, by the sample's index and the part's name. They are plain values, which a checkpoint can hold."""


class SampleMarks(NamedTuple):
    """The marks of a few samples, and the part of them that is random, if any."""

    marks: Marks
    """The marks of the parts that no seed changes, or if there are none, of those that one seed repeats."""
    seeded_marks: Marks
    """The marks of all the parts that one seed repeats. Another augmentation changes them too."""
    random_part: str | None
    """The name of one that differs between two readings."""


def probe(samples: Any) -> SampleMarks:
    """A sample that raises is passed over, as it will raise again at its batch."""
    indices = evenly_spaced(len(samples), _PROBED).tolist()
    with generators.borrowed():
        first, has_drawn = _read(samples, indices, seed=0)
        unrepeatable = _differing(first, _read(samples, indices, seed=0)[0])
        varying = set(unrepeatable)
        for seed in range(1, _MOST_SEEDS if has_drawn else 1):
            varying |= _differing(first, _read(samples, indices, seed)[0])
            if varying:
                break
    fixed, seeded = _without(first, varying), _without(first, unrepeatable)
    return SampleMarks(fixed if any(fixed.values()) else seeded, seeded, min(varying, default=None))


def first_change(before: Marks, now: Marks) -> str | None:
    """What to call a part that both have, and that holds other data now."""
    for index, parts in now.items():
        for name, mark in parts.items():
            if name in before.get(index, {}) and not _are_close(before[index][name], mark):
                return f"dataset[{index}]{name}"
    return None


def _read(samples: Any, indices: list[int], seed: int) -> tuple[Marks, bool]:
    """The marks, and whether a global generator was drawn from."""
    marks: Marks = {}
    has_drawn = False
    for number, index in enumerate(indices):
        generators.seed_cpu(seed * _PROBED + number)
        states = generators.snapshot()
        try:
            sample = samples[index]
        except Exception:  # only the user's code knows what it raises for a bad file
            continue
        has_drawn = has_drawn or bool(generators.used_since(states))
        parts = zip(range(_MOST_PARTS), _parts(sample, ""), strict=False)
        marks[index] = {name: mark for _, (name, mark) in parts}
    return marks, has_drawn


def _without(marks: Marks, names: set[str]) -> Marks:
    return {index: {name: parts[name] for name in parts if name not in names} for index, parts in marks.items()}


def _differing(first: Marks, second: Marks) -> set[str]:
    both = first.keys() & second.keys()
    return {name for index in both for name, mark in first[index].items() if second[index].get(name) != mark}


def _are_close(before: Mark, now: Mark) -> bool:
    return abs(before[0] - now[0]) <= before[1]


def _parts(value: Any, name: str) -> Iterator[tuple[str, Mark]]:
    """The marks of a sample's texts, numbers, arrays and pictures. Other objects may differ only in their identity."""
    if isinstance(value, str):
        file_name = value.rpartition("/")[2]  # as the data may move
        yield name, _exact(file_name.encode(errors="surrogatepass"))
    elif isinstance(value, bytes):
        yield name, _exact(value)
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta):
            yield from _parts((value.float() if value.is_floating_point() else value).numpy(force=True), name)
    elif isinstance(value, int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            yield name, _mark_of(array)
    elif isinstance(value, list | tuple):
        for place, item in enumerate(value):
            yield from _parts(item, f"{name}[{place}]")
    elif isinstance(value, Mapping) or is_dataclass(value):
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in items.items():
            yield from _parts(item, f"{name}[{key!r}]")


def _mark_of(array: np.ndarray) -> Mark:
    """An array's mark. Under random weights, the sums of two arrays differ by about the distance between them."""
    is_picture = array.dtype == np.uint8 and array.size > _FEW_NUMBERS
    if array.dtype.kind in "biu" and not is_picture:
        return _exact(array.astype(np.int64).tobytes())
    values = np.nan_to_num(array.real.astype(np.float64).ravel(), posinf=0, neginf=0)
    weights = np.random.RandomState(0).uniform(-1, 1, len(values))  # whose stream NumPy never changes
    tolerance = _TOLERANCE_OF_MANY if len(values) > _FEW_NUMBERS else _TOLERANCE_OF_FEW
    return [float((values * weights).sum()), tolerance * float(np.sqrt((values * values).sum()))]


def _exact(content: bytes) -> Mark:
    return [zlib.crc32(content), 0]
