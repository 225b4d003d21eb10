"""What `feedline inspect` says of a DataModule's splits: their classes, what they leave out, and what leaks."""

import hashlib
import pickle
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from feedline.datamodule import DataModule
from feedline.datasets.packed import PackedDataset
from feedline.datasets.split import Split
from feedline.datasets.splits import shared_values
from feedline.delivery.tensors import plain
from feedline.errors import UnsupportedError, listed
from feedline.layouts.records import Records
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

MOST_COMPARED = 200_000
"""The limit on the samples of each split that are searched for copies."""

_MOST_COUNTED = 10_000_000
_MOST_CLASSES = 100_000  # larger labels are identifiers or measurements
_NOT_CONTENT = ("index", "name", "start", "source", "label")


def open_splits(data: DataModule) -> dict[str, Split]:
    """The splits that are trained or scored on."""
    return {name: data.dataset(name) for role in ("train", "val", "test") for name in data.sources.splits(role)}


def describe_splits(data: DataModule, most_samples: int | None, workers: int) -> tuple[list[str], list[str]]:
    """A line for each split, and warnings."""
    splits = open_splits(data)
    vocabulary = Vocabulary(data.classes or [])
    lines = [f"{name}: {len(split):,} samples{_describe_classes(split, vocabulary)}" for name, split in splits.items()]
    if "train" not in splits or len(splits) == 1:
        return lines, []
    most = most_samples or MOST_COMPARED
    if any(len(split) > most for split in splits.values()):
        lines.append(f"compared for copies: up to {most:,} evenly spaced samples of each split")
    train, warnings = splits.pop("train"), []
    trained = {digest: index for index, digest in digests(train, most, workers).items()}
    for name, split in splits.items():
        copies = {own: trained[digest] for own, digest in digests(split, most, workers).items() if digest in trained}
        if copies:
            own, other = next(iter(copies.items()))
            warnings.append(
                f"{len(copies):,} sample(s) of '{name}' are also in 'train', such as {name_of(split, own)}, which "
                f"equals {name_of(train, other)}."
            )
        for field in dict.fromkeys([data.selection.group_by, "speaker"]):
            if field in train.dataset.sample_fields():
                warnings += filter(None, [shared_values(str(field), train, name, split)])
        warnings += _compare_classes(data, name)
    return lines, warnings


def left_out(data: DataModule) -> tuple[list[str], list[str]]:
    """What is wrong with each file that the open splits skip: the damaged ones, and those that are only not read."""
    damaged: list[str] = []
    unread: list[str] = []
    for name, skipped in data.skipped.items():
        flaws = data.records(name).flaws if data.schema else {}
        place_of_reason = {reason: place for place, reason in skipped.items()}
        for reason, place in place_of_reason.items():
            is_unread = isinstance(place, str) or place in flaws or _is_unread(data.dataset(name), place, reason)
            if is_unread:
                unread.append(reason)
            else:
                damaged.append(reason)
    return damaged, unread


def class_counts(split: Split) -> dict[int, int]:
    """The number of samples of each class that it holds. Empty where the labels are no classes."""
    dataset = split.dataset
    if "label" in dataset.sample_fields():
        labels = split.field("label") if 0 < len(split) <= _MOST_COUNTED else np.empty(0)
        if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= _MOST_CLASSES:
            return {}
        counts = np.bincount(labels)
    else:
        records = getattr(dataset, "records", None)
        several = records.labels if isinstance(records, Records) else None
        if several is None or not np.isin(several.values, (0, 1)).all():
            return {}
        rows, positions = dataset.record_rows(), split.all_stored_positions()
        own_rows = positions if rows is None else rows[positions]
        counts = np.count_nonzero(several.values[own_rows], axis=0)
    return {number: count for number, count in enumerate(counts.tolist()) if count}


def class_names(data: DataModule, numbers: Iterable[int]) -> str:
    vocabulary = Vocabulary(data.classes or [])
    return listed(repr(vocabulary.name_of(number)) for number in sorted(numbers))


def _compare_classes(data: DataModule, name: str) -> list[str]:
    trained, own = (class_counts(data.dataset(split)).keys() for split in ("train", name))
    warnings = []
    if trained and own - trained:
        warnings.append(f"Training has no sample of {class_names(data, own - trained)}, which '{name}' scores.")
    if own and trained - own:
        warnings.append(f"'{name}' has no sample of {class_names(data, trained - own)}, so its scores leave that out.")
    return warnings


def _is_unread(split: Split, position: int, reason: str) -> bool:
    """Whether a skipped record is of a kind that is not read. A pack keeps only the message."""
    error = result_or_damage(split.dataset.check, position)
    return "not read" in reason or isinstance(getattr(error, "__cause__", None), UnsupportedError)


def _describe_classes(split: Split, vocabulary: Vocabulary) -> str:
    field = next((name for name in ("label", "task") if name in split.dataset.sample_fields()), None)
    if field is None or len(split) > _MOST_COUNTED or split.field(field).dtype.kind == "f":
        return ""
    values, _, counts = split.categories(field)
    if values == [""]:
        return ""
    named = (f"{vocabulary.name_of(value)} ({count:,})" for value, count in zip(values, counts, strict=True))
    sizes = " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))
    return f" of {len(values):,} {field}(s), with {sizes} each: {listed(named)}"


def digests(split: Split, most: int | None, workers: int) -> dict[int, bytes]:
    """The digests of evenly spaced samples, which are equal where their decoded values are."""
    indices = evenly_spaced(len(split), most or MOST_COMPARED)
    threads = workers if split.dataset.thread_safe else 0
    chunks = scan(partial(_digest_each, split), indices, threads, "Comparing samples")
    found = zip(indices.tolist(), (digest for chunk in chunks for digest in chunk), strict=True)
    return {index: digest for index, digest in found if digest}


def _digest_each(split: Split, indices: np.ndarray) -> list[bytes | None]:
    """Each sample's digest, or None for one that shows nothing to compare."""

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


def name_of(split: Split, index: int) -> str:
    if "name" in split.dataset.sample_fields():
        return repr(str(split.select(np.array([index])).field("name")[0]))
    return f"sample {index}"
