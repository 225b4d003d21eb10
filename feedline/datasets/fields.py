"""One value for each sample, such as its label or its speaker."""

from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.dataset import BatchDataset
from feedline.errors import ConfigError, listed

_CHUNK = 2**18  # keeps the working memory small beside millions of samples


class Categories(NamedTuple):
    """A field's different values, each sample's place among them, and how many have each."""

    values: list[Any]
    """The different ones, sorted."""
    codes: np.ndarray
    """Each sample's place among them, in the smallest type that holds it."""
    counts: np.ndarray


def read_field(dataset: BatchDataset, name: str, positions: np.ndarray) -> np.ndarray:
    fields = dataset.sample_fields()
    if name not in fields:
        raise ConfigError(f"The samples have no field {name!r}. {_what_there_is(dataset)}")
    return as_values(name, fields[name](positions))


def _what_there_is(dataset: BatchDataset) -> str:
    fields = dataset.sample_fields()
    if fields:
        return f"They have {listed(map(repr, fields))}."
    return "They have none: give a DatasetDataModule fields={name: values}, or write the dataset's sample_fields."


def as_values(name: str, given: Any) -> np.ndarray:
    """Texts from a list stay Python's own, as NumPy's would each take the room of the longest."""
    if isinstance(given, torch.Tensor):
        given = given.numpy(force=True)
    if isinstance(given, list | tuple) and any(isinstance(value, str | bytes) for value in given):
        values = np.fromiter(given, object, len(given))
    else:
        try:
            values = np.asarray(given)
        except ValueError:  # lists of several lengths
            values = np.empty((0, 0))
    if values.ndim != 1:
        raise ConfigError(f"The field {name!r} must hold one number or text for each sample.")
    return values


def categories(dataset: BatchDataset, name: str, positions: np.ndarray) -> Categories:
    numbers: dict[Any, int] = {}
    codes = np.empty(len(positions), np.int32)
    for start in range(0, len(positions), _CHUNK):
        chunk = read_field(dataset, name, positions[start : start + _CHUNK])
        if chunk.dtype.kind == "f":
            odd = chunk[~np.isfinite(chunk) | (chunk != chunk.round())]
            if odd.size:
                raise ConfigError(
                    f"The field {name!r} holds measurements such as {odd[0]:g}, not classes. Bin it first.",
                )
        distinct, places = np.unique(chunk, return_inverse=True) if chunk.dtype.kind in "biuf" else (chunk, slice(None))
        found = [numbers.setdefault(value, len(numbers)) for value in distinct.tolist()]
        codes[start : start + _CHUNK] = np.array(found)[places]
    try:
        values = sorted(numbers)
    except TypeError as error:
        raise ConfigError(f"The field {name!r} has missing values, or mixes kinds of them ({error}).") from error
    ranks = np.empty(len(values), np.min_scalar_type(len(values)))
    ranks[[numbers[value] for value in values]] = np.arange(len(values))
    codes = ranks[codes]
    return Categories(values, codes, np.bincount(codes))
