"""Finding a DataModule's state in a checkpoint, which another class, a mixture or a bare loader may have written."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.datasets.held_out import SETTINGS
from feedline.errors import ConfigError
from feedline.lightning_internals.checkpoints import Checkpoint, loader_states

State = Mapping[str, Any]

_OF_ONE_SOURCE = ("stream", "held_out", "train", "splits", "name", "arguments", "in_mixture", "renumbered")


def data_states(checkpoint: Checkpoint) -> dict[str, State]:
    """The DataModules' states in a checkpoint, by the name of the class that has written each."""
    return {key: each for key, each in checkpoint.items() if isinstance(each, Mapping) and "settings" in each}


def state_for(checkpoint: Checkpoint, own_class: type, kind: str, train: Any) -> State:
    """The state that fits a DataModule. Failing that, at most the stream, which tells the data that was trained on."""
    names, states = [each.__qualname__ for each in own_class.__mro__], data_states(checkpoint)
    for key, state in states.items():
        if key in names or state.get("kind") == kind:
            return state
    modules = [as_alone(module, state) for state in states.values() for module in state.get("modules", ())]
    if any(module["kind"] == kind for module in modules):
        return state_among(modules, kind, train) or _shared_by([each for each in modules if each["kind"] == kind])
    streams = [each["stream"] for each in (*states.values(), *loader_states(checkpoint)) if "stream" in each]
    return {"stream": streams[0]} if len(streams) == 1 else {}


def as_alone(module: State, mixture: State) -> State:
    """The state of one of a mixture's modules, with the classes that the weights know."""
    own = module["settings"].get("classes")
    shared = mixture["settings"].get("classes")
    if not own or not shared:
        return module
    return {**module, "settings": module["settings"] | {"classes": shared}, "renumbered": own != shared[: len(own)]}


def state_among(modules: Sequence[State], kind: str, train: Any) -> State | None:
    """The state of a mixture's only module of this kind, or else of the one with this training source."""
    found = [each for each in modules if each.get("kind") == kind]
    if len(found) > 1:
        found = [each for each in found if train and each["train"] == train]
    return found[0] if len(found) == 1 else None


def _shared_by(modules: Sequence[State]) -> State:
    meanings = []
    for module in modules:
        settings = {name: value for name, value in module["settings"].items() if name not in SETTINGS}
        meanings.append({key: module[key] for key in module if key not in _OF_ONE_SOURCE} | {"settings": settings})
    spelled = {json.dumps(each, default=lambda tensor: tensor.tolist()) for each in meanings}
    if len(spelled) > 1:
        raise ConfigError(
            "The checkpoint is of a mixture whose modules prepare their data differently. To say which one to follow, "
            f"give its train too: {[each['train'] for each in modules]}."
        )
    return meanings[0] | {"renumbered": any(module.get("renumbered") for module in modules)}
