"""Writing scene files that read back exactly."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.datamodules.scenes.examples import checked_configurations, examples_seen, from_python
from feedline.datamodules.scenes.objects import WIDTH, Configurations, Scenes
from feedline.errors import ConfigError
from feedline.storage.writing import new_path


def write_scenes(path: Any, scenes: Any) -> None:
    """Write `Configurations` as a list, and the five arrays as sectioned text, or as JSON if the name says so."""
    with new_path(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        as_json = draft.suffix.lower() == ".json"
        if isinstance(scenes, Configurations):
            if as_json:
                raise ConfigError(f"A configuration list has no JSON form. Give {path} another extension.")
            file.writelines(_configuration_lines(scenes))
            return
        scenes = from_python(scenes)
        if {scenes.targets.shape[1], scenes.refs.shape[1]} != {WIDTH} or scenes.labels is None:
            raise ConfigError(f"Scene files hold labels, and objects of {WIDTH} features. Keep others as arrays.")
        file.writelines([_json(scenes)] if as_json else _section_lines(scenes))


def _configuration_lines(configurations: Configurations) -> Iterator[str]:
    objects, counts, ids = checked_configurations(configurations)
    yield "\n"
    for number, scene in zip(ids.tolist(), np.split(objects, counts.cumsum()[:-1]), strict=True):
        yield f"{number}\n{''.join(map(_line, scene.tolist()))}\n"


def _section_lines(scenes: Scenes) -> Iterator[str]:
    if examples_seen(scenes) < (scenes.examples or 0) != len(scenes.labels):
        raise ConfigError("With labels for objects, text cannot hold a last example that has none. Write a .json file.")
    for name, rows, owners in (("targets", scenes.targets, scenes.t_batch), ("refs", scenes.refs, scenes.r_batch)):
        yield f"{name}\n"
        yield from (f"{owner} {_line(row.tolist())}" for owner, row in zip(owners.tolist(), rows, strict=True))
    yield "labels\n"
    yield from (_line([label]) for label in scenes.labels.tolist())
    for name, owners in (("t_idx", scenes.t_batch), ("r_idx", scenes.r_batch)):
        yield f"{name}\n"
        yield from map(
            _line, _by_example(np.arange(len(owners)), owners, scenes) if name == "t_idx" or len(owners) else ()
        )


def _json(scenes: Scenes) -> str:
    targets, refs = (
        _by_example(scenes.targets, scenes.t_batch, scenes),
        _by_example(scenes.refs, scenes.r_batch, scenes),
    )
    data = list(zip(targets, refs, strict=True)) if len(scenes.refs) else targets
    return json.dumps({"data": data, "labels": scenes.labels.tolist()})


def _by_example(rows: np.ndarray, owners: np.ndarray, scenes: Scenes) -> list[Any]:
    return [part.tolist() for part in np.split(rows, owners.searchsorted(np.arange(1, scenes.examples)))]


def _line(values: list[Any]) -> str:
    """SpatialSim's own readers need the space after the last value."""
    return "".join(f"{value!r} " for value in values) + "\n"
