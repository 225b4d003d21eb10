"""`feedline inspect` for robot demonstrations."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from feedline.datamodules.trajectories.choice import Episodes
from feedline.datamodules.trajectories.datamodule import TrajectoryDataModule
from feedline.datamodules.trajectories.formats.base import Key, Shared
from feedline.datamodules.trajectories.formats.finding import KNOWN, is_set, kind_of
from feedline.errors import DataError, listed
from feedline.inspection import Report, Source, spread
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced

DESCRIPTION = f"robot demonstrations ({KNOWN})"

_STATES = (
    *("observation.state", "observations/qpos", "state", "obs/robot0_eef_pos", "obs/ee_states", "robot0_eef_pos"),
    *("observation/state", "observation/joint_position", "observation/robot_state", "observation/proprio"),
)
_ACTIONS = ("action", "actions")
_PREVIEWED_STEPS, _MOST_SIDE = 32, 224
_SEARCHED_CHILDREN = (8, 2, 2)  # of a folder at each level


def recognises(source: Source) -> bool:
    """Whether a source holds demonstrations.

    It looks into a few folders only, as there may be a million photographs.
    """
    first = next(_first_sets(source.entry, _SEARCHED_CHILDREN), None)
    if first is None:
        return False
    return first is source.entry or not isinstance(result_or_damage(kind_of, first, Shared()), DataError)


def _first_sets(entry: Entry, widths: tuple[int, ...]) -> Iterator[Entry]:
    if is_set(entry):
        yield entry
    elif widths and entry.is_folder:
        for name in entry.names()[: widths[0]]:
            yield from _first_sets(entry / name, widths[1:])


def inspect(source: Source) -> Report:
    """The report on a set. It reads every number, and decodes the pictures of as many episodes as `--sample` says."""
    whole = partial(source.opened, TrajectoryDataModule, train=source.path, splits={"train": None}, pack=False)
    every: Episodes = whole().found("train")
    sets = every.sets
    shared = {name: key for name, key in sets[0].keys.items() if all(each.keys.get(name) == key for each in sets)}
    indexed = [name for name, key in shared.items() if key.is_indexed and not key.is_text]
    frames = _frames(whole(keys=indexed or None))
    sound = np.delete(frames.episodes.numbers, [*frames.damaged, *np.flatnonzero(frames.episodes.lengths == 0)])
    checked = sound[evenly_spaced(len(sound), source.most_records or len(sound))].tolist()
    damaged, usable = list(frames.damaged.values()), list(indexed)
    left_out = {name: why for each in sets for name, why in (each.unserved | each.refused).items()}
    for name in (name for name, key in shared.items() if not key.is_indexed):
        own = result_or_damage(_frames, whole(keys=[name], episodes=checked))
        if isinstance(own, DataError):
            left_out[name] = str(own)
        else:
            usable.append(name)
            damaged += own.damaged.values()
            sound = np.setdiff1d(sound, own.episodes.numbers[list(own.damaged)])
    left_out |= {name: "it differs between the sets" for each in sets for name in each.keys if name not in shared}

    tasks = Counter(frames.tasks_at(frames.starts[:-1][np.diff(frames.starts) > 0]).tolist())
    formats = Counter({each.origin: each.format for each in sets}.values())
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
    placeholders = sum(each.placeholder_steps for each in sets)
    if placeholders:
        facts["last steps"] = f"{placeholders:,} hold no action, and are no samples"
    masks = {name: own for each in sets if each.origin == sets[0].origin for name, own in each.masks().items()}
    if masks:
        facts["masks"] = listed(f"{name} ({len(numbers):,})" for name, numbers in masks.items())
    keys = {name: shared[name] for name in usable}
    arguments, model = _config(keys)
    if model and any(keys[name].is_picture for name in arguments["keys"]):
        facts["cameras"] = (
            f"served for previews and a model of your own, as the example sees only {model['state_key']}. "
            "Take them out of keys and window to train and run it without them"
        )
    return Report(
        facts=facts,
        damaged=damaged,
        datamodule=TrajectoryDataModule,
        arguments=source.splits(TrajectoryDataModule) | arguments,
        preview=_preview(whole, keys, next((number for number in checked if number in sound), checked[0])),
        model="action_chunking.ChunkPolicy" if model else None,
        model_arguments=model,
        for_comparing={"keys": indexed or None, "window": None, "pack": False},
    )


def _frames(data: TrajectoryDataModule) -> Any:
    return data.dataset("train").dataset.frames  # type: ignore[attr-defined]


def _preview(whole: Callable[..., TrajectoryDataModule], keys: dict[str, Key], episode: int) -> dict[str, Any]:
    shown = [name for name, key in keys.items() if key.is_picture or name in (*_ACTIONS, "robot0_eef_pos")] or [*keys]
    length = len(whole(keys=shown, episodes=[episode]).dataset("train"))
    window = dict.fromkeys(shown, evenly_spaced(length, _PREVIEWED_STEPS).tolist())
    data = whole(keys=shown, episodes=[episode], window=window, dtype="uint8")
    return data.preview(data.batch("train", [0]))


def _config(keys: dict[str, Key]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two steps of the state and of each camera, and sixteen actions, or else sixteen states."""
    arguments: dict[str, Any] = {"batch_size": 64}
    state, action = (next((name for name in names if name in keys), None) for names in (_STATES, _ACTIONS))
    cameras = [name for name, key in keys.items() if key.is_picture and not name.startswith("next_obs/")]
    if cameras:
        arguments["dtype"] = "uint8"
    large = [keys[name].shape[:2] for name in cameras if min(keys[name].shape[:2]) > _MOST_SIDE]
    if large:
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
    return arguments, {"state_key": state, "action_key": action, **sizes}
