"""Finding each module's state in a mixture's checkpoint, and making the modules again from those."""

from typing import Any

import feedline.datamodules as datamodules
from feedline.datamodule import DataModule
from feedline.datamodule.meaning import CHANGE_VALUES
from feedline.datamodule.states import State, data_states, state_among
from feedline.datamodules.combined.members import Member
from feedline.errors import ConfigError


def states_of(members: list[Member], mixture: State) -> list[State]:
    """Each module's state, found by name, else by kind and training source, else by place. Empty if there is none."""
    states = mixture.get("modules") or _states_in_settings(mixture, len(members))
    by_name = {state.get("name"): state for state in states}
    names = {member.name for member in members if member.name is not None}
    unclaimed = [state for state in states if state.get("name") not in names]
    found = []
    for member in members:
        module = member.module
        if member.name is not None and member.name in by_name:
            own = by_name[member.name]
        else:
            own = state_among(unclaimed, module.kind(), module.hparams.get("train"))
        if own is None and len(unclaimed) == len(members):
            own = states[member.number]
        found.append(own or {})
    return found


def refuse_other_places(members: list[Member], states: list[State]) -> None:
    """A model may have learned what each number in `source` stands for."""
    for member, state in zip(members, states, strict=True):
        trained_as = state.get("in_mixture", {}).get("source", member.number)
        if trained_as != member.number:
            raise ConfigError(
                f"The checkpoint was trained with {member} as source {trained_as}, and it is now source "
                f"{member.number}. Keep the modules in training's order, with new ones last, or use that module alone."
            )


def public_class(module: DataModule) -> str | None:
    """The name of the module's class, if that is one of Feedline's own."""
    name = type(module).__name__
    return name if getattr(datamodules, name, None) is type(module) else None


def rebuilt_modules(checkpoint: dict[str, Any]) -> list[DataModule] | dict[str, DataModule]:
    """The argument `modules`, as it was given. Nothing is imported by a name that the checkpoint holds."""
    mixtures = [state for state in data_states(checkpoint).values() if "modules" in state]
    states: list[State] = mixtures[0]["modules"] if mixtures else []
    if not states:
        raise ConfigError("The checkpoint is from version 0.2 or of no mixture, and has no modules. Pass modules=...")
    for number, state in enumerate(states):
        _check_rebuildable(state, repr(state.get("name", number)))
    modules = [getattr(datamodules, state["class"])(**state["arguments"]) for state in states]
    if "name" not in states[0]:
        return modules
    return {state["name"]: module for state, module in zip(states, modules, strict=True)}


def _check_rebuildable(state: State, title: str) -> None:
    """A module does without its transforms, until a loader needs them."""
    if state.get("class") not in datamodules.__all__:
        raise ConfigError(f"The checkpoint cannot rebuild module {title}, whose class is your own. Pass modules=...")
    transforms = {name for names in CHANGE_VALUES.values() for name in names}
    lost = [name for name in state.get("unsaved", ()) if name not in transforms]
    if lost:
        raise ConfigError(f"The checkpoint cannot hold the {lost[0]} of module {title}. Pass modules=...")


def _states_in_settings(state: State, count: int) -> list[State]:
    """What a checkpoint of version 0.2 tells of each module: its settings, and the fingerprint of its data."""
    fingerprints = state.get("stream", {}).get("data", "").split(",")
    states: list[State] = []
    for number in range(count):
        settings = _of_module(state.get("settings", {}), number)
        stream = {}
        if settings and len(fingerprints) == count and ":" in fingerprints[number]:
            samples, _, data = fingerprints[number].partition(":")
            stream = settings | {"samples": int(samples), "data": data}
        states.append({"settings": settings, "stream": stream})
    return states


def _of_module(values: State, number: int) -> dict[str, Any]:
    ending = f" of module {number}"
    return {name.removesuffix(ending): value for name, value in values.items() if name.endswith(ending)}
