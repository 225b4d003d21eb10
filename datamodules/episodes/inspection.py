"""`feedline inspect` for episodes."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from feedline.datamodules.episodes.datamodule import CAMERAS, EpisodeDataModule
from feedline.datamodules.episodes.instructions import read_instructions
from feedline.datamodules.episodes.selection import Found, split_roots, taskvar_folders
from feedline.errors import DataError, listed
from feedline.inspection import Report, own_splits, spread
from feedline.storage import entry_at, open_source
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced

DESCRIPTION = "RLBench episodes (a root of <task>+<variation> folders, one of them, or a folder of roots by split)"


def recognises(source: Entry) -> bool:
    return source.is_folder and bool(taskvar_folders(source) or split_roots(source))


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """`most_records` counts for each task variation. This packs what it reads."""
    whole: dict[str, Any] = {"splits": {"train": None}, "max_episodes_per_taskvar": most_records}
    listing = EpisodeDataModule(train=path, **whole).found("train")
    found = listing.episodes
    stored = _stored_cameras(found)
    arguments: dict[str, Any] = {"train": str(path), "batch_size": 16}
    arguments["cameras"] = list(CAMERAS if set(CAMERAS) <= set(stored) else stored) or None
    arguments |= {} if stored else {"gripper_map": False}
    model: dict[str, Any] = {}
    instructions = "no instructions.pkl is here or one folder up"
    if stores := [file for folder in (path, path.parent) if entry_at(file := folder / "instructions.pkl").is_file]:
        if isinstance(read := result_or_damage(read_instructions, stores[0], [f.taskvar for f in found]), DataError):
            instructions = f"left out. {read}"
        else:
            model["instruction_width"] = read.embeddings.shape[2]
            instructions = arguments["instructions"] = str(stores[0])

    data = EpisodeDataModule(**arguments, **whole, on_error="skip", num_workers=workers)
    samples, dataset = data.dataset("train"), data.opened_datasets()[0]
    positions = dataset.store.columns["action"].rows[:, :3]
    spans = zip("xyz", positions.min(0), positions.max(0), strict=True)
    counts = Counter(each.taskvar for each in found)
    facts = {
        "episodes": f"{len(found):,}: {listed(f'{count:,} of {name}' for name, count in counts.items())}",
        "steps": spread(dataset.lengths[dataset.lengths > 0]),
        "cameras": ", ".join(stored) or f"{dataset.frame_shape[0]}, not named",
        "images": "{}x{} pixels, with colours that {} be kept as bytes".format(
            *dataset.frame_shape[2:], "can" if dataset.has_byte_colours else "cannot"
        ),
        "goal positions": "; ".join(f"{axis} {least:.2f} to {most:.2f}" for axis, least, most in spans),
        "instructions": instructions,
    }
    if held := split_roots(open_source(path)):
        facts["splits"] = listed(held)
        arguments |= own_splits(EpisodeDataModule, str(path))
    trained = EpisodeDataModule(train=path, max_episodes_per_taskvar=most_records).found("train")
    if "val" not in arguments and np.count_nonzero(dataset.lengths[listing.shared_with(trained)]) >= 10:
        arguments["val_fraction"] = 0.1
    damaged = [*dataset.store.damaged.values(), *listing.unread.values()]
    if damaged:
        arguments["on_error"] = "skip"
    return Report(
        facts=facts,
        damaged=damaged,
        datamodule=EpisodeDataModule,
        arguments=arguments,
        preview=data.preview(data.batch("train", evenly_spaced(len(samples), 4))),
        model={"class_path": "feedline.examples.policy.PointingPolicy", "init_args": model},
    )


def _stored_cameras(found: list[Found]) -> tuple[str, ...]:
    """Of the first sound episode."""
    episodes = (result_or_damage(each.location.read) for each in found)
    return next((tuple(episode.cameras) for episode in episodes if not isinstance(episode, DataError)), ())
