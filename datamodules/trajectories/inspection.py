"""`feedline inspect` for robot demonstrations."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from feedline.datamodules.trajectories.choice import Episodes
from feedline.datamodules.trajectories.datamodule import TrajectoryDataModule
from feedline.datamodules.trajectories.formats.base import Key, Shared
from feedline.datamodules.trajectories.formats.finding import KNOWN, is_set, kind_of
from feedline.errors import DataError, listed
from feedline.inspection import Report, own_splits, spread
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage
from feedline.storage.patterns import expand
from feedline.util.indices import evenly_spaced

DESCRIPTION = f"robot demonstrations ({KNOWN})"

_STATES = ("observation.state", "observations/qpos", "state", "obs/robot0_eef_pos", "obs/ee_states", "robot0_eef_pos")
_ACTIONS = ("action", "actions")
_PREVIEWED_STEPS, _MOST_SIDE, _MOST_LISTED = 32, 224, 50
_SEARCHED_CHILDREN = (8, 2, 2)  # of a folder at each level


def recognises(source: Entry) -> bool:
    """It looks into a few folders only, as the source may be a million photographs."""
    first = next(_first_sets(source, _SEARCHED_CHILDREN), None)
    if first is None:
        return False
    return first is source or not isinstance(result_or_damage(kind_of, first, Shared()), DataError)


def _first_sets(entry: Entry, widths: tuple[int, ...]) -> Iterator[Entry]:
    if is_set(entry):
        yield entry
    elif widths and entry.is_folder:
        for name in entry.names()[: widths[0]]:
            yield from _first_sets(entry / name, widths[1:])


def recognises_pattern(pattern: Any) -> bool:
    return recognises(open_source(expand(pattern)[0]))


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """It reads every number. Of the pictures, it decodes those of `most_records` episodes."""
    source: dict[str, Any] = {"train": str(path), "splits": {"train": None}, "num_workers": workers}
    every: Episodes = TrajectoryDataModule(**source).found("train")
    sets = every.sets
    shared = {name: key for name, key in sets[0].keys.items() if all(each.keys.get(name) == key for each in sets)}
    indexed = [name for name, key in shared.items() if key.is_indexed and not key.is_text]
    frames = _opened(source, keys=indexed or None).frames
    sound = np.delete(frames.episodes.numbers, [*frames.damaged, *np.flatnonzero(frames.episodes.lengths == 0)])
    checked = sound[evenly_spaced(len(sound), most_records or len(sound))].tolist()
    damaged, usable, unusable = list(frames.damaged.values()), list(indexed), {}
    for name in (name for name, key in shared.items() if not key.is_indexed):
        if isinstance(own := result_or_damage(lambda n: _opened(source, keys=[n], episodes=checked), name), DataError):
            unusable[name] = str(own)
        else:
            usable.append(name)
            damaged += own.frames.damaged.values()
            sound = np.setdiff1d(sound, own.frames.episodes.numbers[list(own.frames.damaged)])
    left_out = {name: why for each in sets for name, why in (each.unserved | each.refused).items()} | unusable
    left_out |= {name: "it differs between the sets" for each in sets for name in each.keys if name not in shared}

    tasks = Counter(frames.tasks_at(frames.starts[:-1][np.diff(frames.starts) > 0]).tolist())
    formats = Counter(each.format for each in sets)
    rate = f" at {sets[0].fps:g} a second" if sets[0].fps else ""
    facts = {
        "format": listed(name if count == 1 else f"{name} ({count:,} sets)" for name, count in formats.items()),
        "episodes": f"{len(every):,}, with {every.lengths.sum():,} frames{rate}",
        "frames an episode": spread(frames.episodes.lengths),
        "tasks": listed(f"{task!r} ({count:,})" for task, count in tasks.items()) if any(tasks) else "none are stored",
        **{f"key {name}": str(shared[name]) for name in shared if name in usable},
        **{f"key {name}": "text, which columns can serve" for name, key in shared.items() if key.is_text},
        **{f"key {name}": f"left out: {why}" for name, why in left_out.items()},
    }
    if masks := sets[0].masks():
        facts["masks"] = listed(f"{name} ({len(numbers):,})" for name, numbers in masks.items())
    keys = {name: shared[name] for name in usable}
    arguments, model = _config(keys)
    arguments = _splitting(str(path), every, sound) | arguments
    damaged += every.unread.values()
    if damaged:
        arguments["on_error"] = "skip"
    return Report(
        facts=facts,
        damaged=damaged,
        datamodule=TrajectoryDataModule,
        arguments=arguments,
        preview=_preview(source, keys, next((number for number in checked if number in sound), checked[0])),
        model=model,
        for_comparing={"keys": indexed or None, "window": None, "pack": False},
    )


def _opened(source: dict[str, Any], **options: Any) -> Any:
    return TrajectoryDataModule(**source, **options, on_error="skip", pack=False).dataset("train").dataset


def _preview(source: dict[str, Any], keys: dict[str, Key], episode: int) -> dict[str, Any]:
    shown = [name for name, key in keys.items() if key.is_picture or name in (*_ACTIONS, "robot0_eef_pos")] or [*keys]
    options: dict[str, Any] = {"keys": shown, "episodes": [episode], "pack": False, "on_error": "skip"}
    length = len(TrajectoryDataModule(**source, **options).dataset("train"))
    window = dict.fromkeys(shown, evenly_spaced(length, _PREVIEWED_STEPS).tolist())
    data = TrajectoryDataModule(**source, **options, window=window, dtype="uint8")
    return data.preview(data.batch("train", [0]))


def _splitting(path: str, every: Episodes, sound: np.ndarray) -> dict[str, Any]:
    """The source's own splits, and a held-out share where it has none for validation."""
    arguments: dict[str, Any] = {"train": path, **own_splits(TrajectoryDataModule, path)}
    trained = every.shared_with(TrajectoryDataModule(**arguments).found("train"))
    episodes = np.isin(every.numbers[trained], sound).sum().item()
    if "val" not in arguments and episodes > 1:
        arguments["val_fraction"] = max(0.1, round(1 / episodes, 2))
    if trained.all() and 0 < episodes < len(every) and episodes <= _MOST_LISTED:
        arguments["episodes"] = sound.tolist()  # of a few episodes, only damaged ones might be held out
    return arguments


def _config(keys: dict[str, Key]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two steps of the state and of each camera, and sixteen actions, or else sixteen states."""
    arguments: dict[str, Any] = {"batch_size": 64}
    state, action = (next((name for name in names if name in keys), None) for names in (_STATES, _ACTIONS))
    cameras = [name for name, key in keys.items() if key.is_picture and not name.startswith("next_obs/")]
    arguments |= {"dtype": "uint8"} if cameras else {}
    if large := [size for name in cameras if min(size := keys[name].shape[:2]) > _MOST_SIDE]:
        arguments["resize"] = [side * _MOST_SIDE // min(large[0]) for side in large[0]]
    if not state:
        return arguments | {"keys": list(keys)}, {}
    window = {name: [-1, 0] for name in (*cameras, state)} | {action or state: list(range(0 if action else -1, 16))}
    arguments |= {
        "keys": list(window),
        "window": window,
        "normalize": dict.fromkeys([state, action or state], "min_max"),
    }
    if not action:
        return arguments, {}
    sizes = {"state_size": prod(keys[state].shape), "action_size": prod(keys[action].shape)}
    sizes |= {"history": len(window[state]), "horizon": len(window[action])}
    model = {"class_path": "feedline.examples.action_chunking.ChunkPolicy"}
    return arguments, model | {"init_args": {"state_key": state, "action_key": action, **sizes}}
