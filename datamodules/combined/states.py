"""Finding each module's state in a mixture's checkpoint."""

from typing import Any

from feedline.datamodule.states import State, state_among
from feedline.datamodules.combined.members import Member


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
