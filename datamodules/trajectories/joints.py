"""`joints`, `relative`, `absolute` and `pad_to`: which numbers of a key a batch holds, and from where they count."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from feedline.datamodules.trajectories.formats.base import MOST_INDEXED_VALUES
from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.patterns import matches, places_of_joint
from feedline.errors import ConfigError, listed
from feedline.util.arguments import whole_number


class Arrangement:
    """The four arguments, each as {batch key: value}."""

    def __init__(self, *, joints: Any, relative: Any, absolute: Any, pad_to: Any) -> None:
        self.joints = _by_key("joints", joints, _checked_joints, "['shoulder', 'elbow']")
        self.relative = _by_key("relative", relative, _checked_reference, "'observation.state'")
        self.absolute = _by_key("absolute", absolute, _checked_joints, "['gripper']")
        self.pad_to = _by_key("pad_to", pad_to, _checked_width, "32")
        for name in self.absolute:
            if name not in self.relative:
                raise ConfigError(f"absolute names {name!r}, which relative does not. All its numbers are absolute.")

    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.joints, *self.relative, *self.relative.values(), *self.pad_to]))

    def agrees_with(self, trained: Mapping[str, Any] | None, layouts: Mapping[str, Layout]) -> bool:
        """Whether `joints` serves what this other value of it did, which gave these layouts.

        Naming the joints that were served does, so a set that stores them in another order can be evaluated.
        """
        trained = trained or {}
        for name in {*self.joints, *trained}:
            wanted = self.joints.get(name)
            served = layouts[name].served_joints if name in layouts else None
            if wanted != trained.get(name) and (wanted is None or wanted != served):
                return False
        return True

    def arranged(self, stored: Mapping[str, Layout], origin: object) -> dict[str, Layout]:
        """The layouts of one set's keys under these arguments."""
        layouts = dict(stored)
        for name in self.keys():
            shape = layouts[name].shape
            if layouts[name].kind != "numbers" or len(shape) != 1 or shape[0] > MOST_INDEXED_VALUES:
                raise ConfigError(
                    f"joints, relative and pad_to take keys with one row of up to {MOST_INDEXED_VALUES:,} numbers a "
                    f"frame, but {name!r} of {origin} has the shape {shape}. Leave it out of them."
                )
        for name, wanted in self.joints.items():
            layouts[name] = _with_joints(name, layouts[name], wanted, origin)
        for name, reference in self.relative.items():
            places = self._origins(name, layouts[name], layouts[reference], origin)
            layouts[name] = replace(layouts[name], reference=reference, origins=places)
        for name, width in self.pad_to.items():
            [count] = layouts[name].chosen_shape
            if count > width:
                raise ConfigError(
                    f"pad_to[{name!r}] is {width}, and {origin} has {count} numbers there. Nothing is cut, so raise "
                    "it, or choose some by joints."
                )
            layouts[name] = replace(layouts[name], padded_to=width)
        return layouts

    def _origins(self, name: str, layout: Layout, reference: Layout, origin: object) -> list[int]:
        """A number is paired with the one of its name, or where the two keys share no names, with that at its place."""
        [count], [available] = layout.chosen_shape, reference.chosen_shape
        joints = layout.served_joints or []
        theirs = reference.served_joints or []
        own = [_spelled_as_in(theirs, joint) for joint in joints]
        absolute = _places(f"absolute[{name!r}]", self.absolute.get(name, []), joints, count, origin)
        moving = [place for place in range(count) if place not in absolute]
        pairs = {place: place for place in moving}
        if own and theirs and own != theirs[:count] and any(own[place] in theirs for place in moving):
            unpaired = [joints[place] for place in moving if theirs.count(own[place]) != 1]
            if unpaired:
                raise ConfigError(
                    f"relative cannot pair {listed(map(repr, unpaired))} of {name!r} with one number of "
                    f"{self.relative[name]!r} in {origin}, which has {theirs}. Name them in absolute."
                )
            pairs = {place: theirs.index(own[place]) for place in moving}
        beyond = [place for place, paired in pairs.items() if paired >= available]
        if beyond:
            raise ConfigError(
                f"{name!r} of {origin} has {count} numbers, and {self.relative[name]!r} only {available} to subtract. "
                f"Set absolute={{{name!r}: {beyond}}}."
            )
        return [pairs.get(place, -1) for place in range(count)]


def joint_names(names: Any) -> list[str]:
    """LeRobot lists them, or in older sets groups them, as in {"motors": [...]}, or gives each its place."""
    if isinstance(names, dict) and all(isinstance(place, int) for place in names.values()):
        return sorted(names, key=names.__getitem__)
    groups = list(names.values()) if isinstance(names, dict) else names
    if not isinstance(groups, list):
        return []
    return [name for each in groups for name in (joint_names(each) if isinstance(each, list | dict) else [str(each)])]


def _with_joints(name: str, layout: Layout, wanted: list[Any], origin: object) -> Layout:
    [count] = layout.shape
    if layout.joints is None and all(isinstance(each, str) for each in wanted):
        if len(wanted) != count:
            raise ConfigError(
                f"{origin} has no names for the {count} numbers of {name!r}, so joints[{name!r}] must name all in "
                "their stored order, or choose some by their places, as in [0, 1, 2]."
            )
        return replace(layout, joints=wanted)
    chosen = _places(f"joints[{name!r}]", wanted, layout.joints, count, origin)
    if len(set(chosen)) < len(chosen):
        raise ConfigError(f"joints[{name!r}] takes a number of {origin} twice. Name each once.")
    return replace(layout, chosen=chosen)


def _places(argument: str, wanted: list[Any], names: list[str] | None, count: int, origin: object) -> list[int]:
    """The places of these names, patterns and places, among `count` numbers."""
    places = []
    for each in wanted:
        if isinstance(each, int):
            found = [each % count] if -count <= each < count else []
        else:
            found = places_of_joint(each, names or [], fits=matches)
        if not found:
            there = f"Its numbers are {names}." if names else f"It has {count} numbers without names: give places."
            raise ConfigError(f"{argument} asks for {each!r}, which {origin} lacks. {there}")
        places += found
    return places


def _spelled_as_in(names: list[str], joint: str) -> str:
    places = places_of_joint(joint, names)
    return names[places[0]] if places else joint


def _by_key(argument: str, given: Any, check: Callable[[str, Any], Any], example: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise ConfigError(f"{argument} takes a value for each key, as in {{'action': {example}}}, but is {given!r}.")
    return {name: check(f"{argument}[{name!r}]", value) for name, value in (given or {}).items()}


def _checked_joints(argument: str, given: Any) -> list[Any]:
    joints = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(joints, Sequence) and not isinstance(joints, str) and 0 < len(joints) <= MOST_INDEXED_VALUES
    if not is_list or not all(isinstance(each, str | Integral) and not isinstance(each, bool) for each in joints):
        raise ConfigError(f"{argument} takes a list of names or places, such as ['gripper'] or [6], but is {given!r}.")
    if len(set(joints)) < len(joints):
        raise ConfigError(f"{argument} names a number twice: {given!r}.")
    return [each if isinstance(each, str) else int(each) for each in joints]


def _checked_reference(argument: str, given: Any) -> str:
    if not isinstance(given, str):
        raise ConfigError(f"{argument} takes the key to subtract, such as 'observation.state', but is {given!r}.")
    return given


def _checked_width(argument: str, given: Any) -> int:
    width = whole_number(argument, given, minimum=1)
    if width > MOST_INDEXED_VALUES:
        raise ConfigError(f"{argument} is {width:,}, above the limit of {MOST_INDEXED_VALUES:,} numbers.")
    return width
