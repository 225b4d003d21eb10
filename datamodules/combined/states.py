"""Finding each module's state in a mixture's checkpoint, and making the modules again from those."""

from typing import Any

import feedline.datamodules as datamodules
from feedline.datamodule import DataModule
from feedline.datamodule.states import State, data_states, state_among
from feedline.datamodules.combined.members import Member
from feedline.errors import ConfigError


def states_of(members: list[Member], mixture: State) -> list[State]:
    """By name, else by kind and training source, else by place. Empty for a module that the checkpoint lacks."""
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
    states = next((state["modules"] for state in data_states(checkpoint).values() if "modules" in state), [])
    if not states or not all(_can_be_rebuilt(state) for state in states):
        raise ConfigError(
            "The checkpoint cannot rebuild the mixture's modules: it is from version 0.2 or of no mixture, or a module "
            "is of a class of your own or was given an object, such as a Dataset or a transform. Pass modules=... too."
        )
    modules = [getattr(datamodules, state["class"])(**state["arguments"]) for state in states]
    if "name" not in states[0]:
        return modules
    return {state["name"]: module for state, module in zip(states, modules, strict=True)}


def _can_be_rebuilt(state: State) -> bool:
    return state.get("class") in datamodules.__all__ and not state.get("unsaved")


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
