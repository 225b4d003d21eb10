"""What equal shapes do not show, and sets must share to be served together."""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.datamodules.trajectories.formats.base import EpisodeSet
from feedline.errors import ConfigError
from feedline.util.hparams import describe_changes


def meaning_of(episodes: EpisodeSet, stored_names: Mapping[str, str], *, spans_time: bool) -> dict[str, Any]:
    """Its frame rate, if a window counts in it, and the order of each key's joints.

    An order is listed under its joints' names, so that only the same joints are compared. Others are another robot's.
    """
    meaning: dict[str, Any] = {}
    if spans_time and episodes.fps:
        meaning["the number of frames a second"] = round(episodes.fps)
    for name, stored_name in stored_names.items():
        joints = _joint_names(episodes.parts.get(stored_name))
        if joints:
            meaning[f"the order of {sorted(joints)} in {name!r}"] = joints
    return meaning


def shared_meaning(meanings: Sequence[tuple[object, dict[str, Any]]]) -> dict[str, Any]:
    """That of all these origins together."""
    shared: dict[str, Any] = {}
    for number, (origin, meaning) in enumerate(meanings):
        if describe_changes(shared, meaning):
            first, own = next(pair for pair in meanings[:number] if describe_changes(pair[1], meaning))
            raise ConfigError(
                f"{origin} does not fit {first}: {describe_changes(own, meaning)}. Give sets that agree, or set "
                "mix_unlike=True to serve them as they are stored."
            )
        shared |= meaning
    return shared


def _joint_names(names: Any) -> list[str]:
    """LeRobot lists them, or in older sets groups them, as in {"motors": [...]}."""
    if isinstance(names, dict):
        return [name for group in names.values() for name in _joint_names(group)]
    return list(map(str, names)) if isinstance(names, list) else []
