"""Which samples a run has held out, as its checkpoints keep them, and finding those again in changed data."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from feedline.dataset import BatchDataset
from feedline.datasets.selection import Selection
from feedline.datasets.split import Split
from feedline.layouts.file_hashes import content_hashes, path_hashes
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.records import Records
from feedline.util.hparams import describe_changes
from feedline.util.indices import evenly_spaced

HeldOut = dict[str, Any]
"""Plain values and tensors: the "data", and under "splits" what tells each held-out split's samples."""

SETTINGS = ("val_fraction", "test_fraction", "split_seed", "fold", "stratify", "group_by")
"""The arguments that choose what is held out."""
_PROBED_FILES = 8


def other_settings(
    stream: Mapping[str, Any], selection: Selection, seed: int, among: Collection[str] = SETTINGS
) -> str:
    """How these arguments differ from those of a checkpoint's stream, or nothing."""
    now = selection.settings() | {f"{role}_fraction": share for role, share in selection.fractions.items()}
    if not selection.held_out and not any(map(stream.get, ("val_fraction", "test_fraction", "fold"))):
        return ""
    now["split_seed"] = seed if selection.held_out else None
    names = [name for name in SETTINGS if name in among]
    return describe_changes({name: stream.get(name) for name in names}, {name: now.get(name) for name in names})


def describe_held_out(train: Split, held_out: Mapping[str, Split]) -> HeldOut:
    described: HeldOut = {"data": _data_of(train.dataset), "splits": {}}
    ids = _sample_ids(train.dataset)
    for role, split in held_out.items():
        own: dict[str, Any] = {"positions": _positions_of(split, train.dataset)}
        described["splits"][role] = own
        if ids is None:
            continue
        positions = split.all_stored_positions()
        own_ids = np.unique(ids[positions])
        if not np.isin(ids[train.all_stored_positions()], own_ids).any():  # else a name does not tell the side
            own["names"] = torch.from_numpy(own_ids)
            own["contents"] = _contents_of(train.dataset, ids, positions)
    return described


def is_held_out_as(saved: HeldOut, parts: Mapping[str, Split]) -> bool:
    """Whether the data is unchanged, and divided as it was."""
    dataset = parts["train"].dataset
    now = {role: _positions_of(split, dataset) for role, split in parts.items() if role != "train"}
    before = {role: own["positions"] for role, own in saved["splits"].items()}
    return now.items() <= before.items() and saved["data"] == _data_of(dataset)


def found_again(saved: HeldOut, parts: Mapping[str, Split]) -> dict[str, Split] | None:
    """The same samples divided anew, with the saved ones held out by their names. None if any is gone or changed."""
    dataset = parts["train"].dataset
    ids = _sample_ids(dataset)
    if ids is None or not parts.keys() <= {"train", *saved["splits"]}:
        return None
    left = np.sort(np.concatenate([split.all_stored_positions() for split in parts.values()]))
    found = {}
    for role, own in saved["splits"].items():
        if "names" not in own:
            return None
        is_held_out = np.isin(ids[left], own["names"].numpy(force=True))
        positions, left = left[is_held_out], left[~is_held_out]
        if role not in parts:
            continue
        if len(np.unique(ids[positions])) < len(own["names"]):
            return None
        if _contents_of(dataset, ids, positions) != own["contents"]:  # as when files are numbered anew
            return None
        found[role] = Split(dataset, positions)
    return found | {"train": Split(dataset, left)}


def _data_of(dataset: BatchDataset) -> str:
    return f"{len(dataset)}:{dataset.fingerprint()}"


def _positions_of(split: Split, whole: BatchDataset) -> str:
    if split.dataset is not whole:  # made anew after holding out
        return _data_of(split.dataset)
    return _digest(split.all_stored_positions())


def _sample_ids(dataset: BatchDataset) -> np.ndarray | None:
    """A hash of each sample's name. None where names may only count the samples, as in a database or a shard."""
    records = getattr(dataset, "records", None)
    if not isinstance(records, Records):
        return None
    if records.files and not isinstance(records.main.locate(0)[0], LooseFiles):
        return None
    folders, names = path_hashes(records.names.flat())
    ids = folders * 31 + names
    rows = dataset.record_rows()
    return ids if rows is None else ids[rows]


def _contents_of(dataset: Any, ids: np.ndarray, positions: np.ndarray) -> str:
    """A digest of a few of these samples' files, which are chosen by their names."""
    if not dataset.records.files:
        return ""
    one_for_each_name = positions[np.unique(ids[positions], return_index=True)[1]]
    probed = one_for_each_name[evenly_spaced(len(one_for_each_name), _PROBED_FILES)]
    rows = dataset.record_rows()
    return _digest(content_hashes(dataset.records.main, probed if rows is None else rows[probed]))


def _digest(numbers: np.ndarray) -> str:
    return hashlib.blake2b(numbers.astype(np.int64).tobytes(), digest_size=8).hexdigest()
