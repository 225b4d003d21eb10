"""What a training step hands back under `"replay"`, checked against the batch that it was given."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feedline.callbacks.replay.fields import kind_of, take_apart
from feedline.errors import ConfigError
from feedline.ragged import Ragged

_FLAGS = ("complete", "done")


class Outcome(NamedTuple):
    pieces: dict[str, list[Any]]
    counts: dict[str, list[int]]
    """Of each `Ragged` field."""
    complete: list[int]
    done: list[int]


def read_outcome(outputs: Any, drawn: Mapping[str, Any], device: torch.device) -> Outcome:
    replay = outputs.get("replay") if isinstance(outputs, Mapping) else None
    if not isinstance(replay, Mapping):
        raise ConfigError(
            "With a ReplayBuffer, training_step must return {'loss': loss, 'replay': {field: new value}}."
        )
    count = len(drawn["phase"])
    fields = {name: _like_drawn(name, value, drawn, count) for name, value in replay.items() if name not in _FLAGS}
    numbers = {name: value.counts for name, value in fields.items() if isinstance(value, Ragged)}
    numbers |= {name: _flag(name, replay[name], count) for name in _FLAGS if name in replay}
    listed = _to_host(numbers)
    pieces = {name: take_apart(value, device, listed.get(name)) for name, value in fields.items()}
    complete, done = (listed.pop(name, [0] * count) for name in _FLAGS)
    return Outcome(pieces, listed, complete, done)


def _like_drawn(name: str, value: Any, drawn: Mapping[str, Any], count: int) -> Any:
    """In the drawn field's dtype, so that replayed and fresh samples can share a batch."""
    if name not in drawn or name == "phase":
        fresh = [field for field in drawn if field != "phase"]
        raise ConfigError(
            f"replay has the field {name!r}, but fresh batches have only {fresh}. "
            "Add it with the DataModule's transform."
        )
    given = drawn[name]
    if kind_of(value) != kind_of(given):
        raise ConfigError(f"replay[{name!r}] is a {kind_of(value)}, but in the batch it is a {kind_of(given)}.")
    if len(value) != count:
        raise ConfigError(
            f"replay[{name!r}] has {len(value)} samples, but the batch has {count}. To drop one, mark it 'done'."
        )
    if not isinstance(value, Tensor | Ragged):
        return value
    new, old = (each.values if isinstance(each, Ragged) else each for each in (value, given))
    if new.shape[1:] != old.shape[1:] or not torch.can_cast(new.dtype, old.dtype):
        raise ConfigError(
            f"replay[{name!r}] has rows of {new.dtype} {tuple(new.shape[1:])}, but in the batch they are {old.dtype} "
            f"{tuple(old.shape[1:])}."
        )
    return value if new.dtype == old.dtype else value.to(old.dtype)


def _flag(name: str, value: Any, count: int) -> Tensor:
    flags = torch.as_tensor(False if value is None else value)
    if flags.dtype != torch.bool:
        raise ConfigError(f"replay[{name!r}] must be bool, but is {flags.dtype}. Compare it with a threshold.")
    if flags.shape not in ((), (count,)):
        raise ConfigError(f"replay[{name!r}] has the shape {tuple(flags.shape)}, but the batch has {count} samples.")
    return flags.expand(count)


def _to_host(numbers: dict[str, Tensor]) -> dict[str, list[int]]:
    """With one wait for the device, however many fields there are."""
    remote = {name: values.long() for name, values in numbers.items() if not values.is_cpu}
    fetched = dict(zip(remote, torch.stack(list(remote.values())).tolist(), strict=True)) if remote else {}
    return {name: fetched[name] if name in remote else values.tolist() for name, values in numbers.items()}
