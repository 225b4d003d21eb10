"""What `feedline inspect` says of a DataModule's splits: their classes, and what leaks from training."""

import hashlib
import pickle
from collections.abc import Mapping
from functools import partial

import numpy as np

from feedline.datamodule import DataModule
from feedline.datasets.packed import PackedDataset
from feedline.datasets.sources import role_of
from feedline.datasets.split import Split
from feedline.datasets.splits import shared_values
from feedline.delivery.tensors import plain
from feedline.errors import listed
from feedline.layouts.vocabulary import Vocabulary
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

MOST_COMPARED = 200_000
"""Samples of each split."""

_NOT_CONTENT = ("index", "name", "start", "source", "label")


def describe_splits(data: DataModule, most_samples: int | None, workers: int) -> tuple[list[str], list[str]]:
    """A line for each split, and warnings."""
    splits = {name: data.dataset(name) for role in ("train", "val", "test") for name in data.sources.splits(role)}
    vocabulary = data._class_vocabulary() or Vocabulary([])
    lines = [f"{name}: {len(split):,} samples{_class_counts(split, vocabulary)}" for name, split in splits.items()]
    if "train" not in splits or len(splits) == 1:
        return lines, []
    most, warnings = most_samples or MOST_COMPARED, []
    trained = {digest: index for index, digest in _digests(splits["train"], most, workers).items()}
    if any(len(split) > most for split in splits.values()):
        lines.append(f"compared for copies: up to {most:,} evenly spaced samples of each split")
    for name, split in splits.items():
        if role_of(name) == "train":
            continue
        if copies := {
            own: trained[digest] for own, digest in _digests(split, most, workers).items() if digest in trained
        }:
            own, other = next(iter(copies.items()))
            warnings.append(
                f"{len(copies):,} sample(s) of '{name}' are also in 'train', such as {_name_of(split, own)}, which "
                f"equals {_name_of(splits['train'], other)}."
            )
        for field in dict.fromkeys([data.selection.group_by, "speaker"]):
            if field in splits["train"].dataset.sample_fields():
                warnings += filter(None, [shared_values(str(field), splits["train"], name, split)])
    return lines, warnings


def _class_counts(split: Split, vocabulary: Vocabulary) -> str:
    field = next((name for name in ("label", "task") if name in split.dataset.sample_fields()), None)
    if field is None or len(split) > 50 * MOST_COMPARED or split.field(field).dtype.kind == "f":
        return ""
    values, _, counts = split.categories(field)
    if values == [""]:
        return ""
    named = (f"{vocabulary.name_of(value)} ({count:,})" for value, count in zip(values, counts, strict=True))
    sizes = " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))
    return f" of {len(values):,} {field}(s), with {sizes} each: {listed(named)}"


def _digests(split: Split, most: int, workers: int) -> dict[int, bytes]:
    indices = evenly_spaced(len(split), most)
    chunks = scan(partial(_digest_each, split), indices, workers * split.dataset.thread_safe, "Comparing samples")
    digests = zip(indices.tolist(), (digest for chunk in chunks for digest in chunk), strict=True)
    return {index: digest for index, digest in digests if digest}


def _digest_each(split: Split, indices: np.ndarray) -> list[bytes | None]:
    """None for a sample that shows nothing to compare."""

    def digest(index: int) -> bytes | None:
        sample, dataset = split[index], split.dataset
        content = sample[0] if isinstance(sample, tuple) else sample
        if isinstance(sample, Mapping):
            content = [value for key, value in sample.items() if key not in (*_NOT_CONTENT, *dataset.drawn_keys)]
            if not content and isinstance(dataset, PackedDataset):
                content = [column.of(int(sample["index"])).tobytes() for column in dataset.pack.columns.values()]
            if not content:
                return None
        return hashlib.blake2b(pickle.dumps(plain(content)), digest_size=12).digest()

    return list(map(digest, indices.tolist()))


def _name_of(split: Split, index: int) -> str:
    if "name" in split.dataset.sample_fields():
        return repr(str(split.select(np.array([index])).field("name")[0]))
    return f"sample {index}"
