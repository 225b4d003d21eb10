"""What a training step hands back under `"replay"`, checked against the batch that it was given."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feedline.callbacks.replay.ageing import FLAGS
from feedline.callbacks.replay.fields import described, kind_of, rows_of
from feedline.dataset import Batch
from feedline.errors import ConfigError
from feedline.ragged import Ragged


class Outcome(NamedTuple):
    """The new states that a training step has returned, with their sizes, flags and priorities."""

    fields: Batch
    counts: dict[str, np.ndarray]
    """For each `Ragged` field, the number of rows that each sample has."""
    flags: np.ndarray
    """Each sample's flags: bool [len(FLAGS), samples]."""
    priorities: np.ndarray | None


def read_outcome(outputs: Any, drawn: Batch, count: int, *, prioritized: bool) -> Outcome:
    """`drawn` holds the entries' own fields, which may be called "restart" or "priority" too."""
    replay = outputs.get("replay") if isinstance(outputs, Mapping) else None
    if not isinstance(replay, Mapping):
        raise ConfigError(
            "With a ReplayBuffer, training_step must return {'loss': loss, 'replay': {field: new value}}."
        )
    numbers = {name: _flag(name, replay[name], count) for name in FLAGS if name in replay and name not in drawn}
    if prioritized:
        numbers["priority"] = _priorities(replay.get("priority"), count)
    fields = {name: _like_drawn(name, value, drawn, count) for name, value in replay.items() if name not in numbers}
    sets = {name: value for name, value in fields.items() if isinstance(value, Ragged)}
    listed = _to_host(numbers | {name: value.counts for name, value in sets.items()})
    counts = {name: listed.pop(name) for name in sets}
    for name, each in counts.items():  # a Ragged on a GPU has not been checked yet
        sizes = each.tolist()
        rows = sets[name].values.shape[0]
        if sum(sizes) != rows or min(sizes) < 0:
            raise ConfigError(f"The counts of replay[{name!r}] do not add up to its {rows:,} rows.")
    flags = np.zeros((len(FLAGS), count), bool)
    for name in listed.keys() & FLAGS:
        flags[FLAGS.index(name)] = listed[name]
    return Outcome(fields, counts, flags, listed.get("priority"))


def _like_drawn(name: str, value: Any, drawn: Batch, count: int) -> Any:
    """A returned field in the drawn field's dtype, so that replayed and fresh samples can share a batch."""
    if name not in drawn:
        fix = "Set prioritized=True" if name == "priority" else "Add it with the DataModule's transform"
        raise ConfigError(f"replay has the field {name!r}, but fresh batches have only {list(drawn)}. {fix}.")
    given = drawn[name]
    if kind_of(value) != kind_of(given):
        raise ConfigError(f"replay[{name!r}] is a {kind_of(value)}, but in the batch it is a {kind_of(given)}.")
    if len(value) != count:
        raise ConfigError(
            f"replay[{name!r}] has {len(value)} samples, but the batch has {count}. To drop one, mark it 'done'."
        )
    if not isinstance(value, Tensor | Ragged):
        return value
    new, old = rows_of(value), rows_of(given)
    if new.shape[1:] != old.shape[1:] or (new.dtype != old.dtype and not torch.can_cast(new.dtype, old.dtype)):
        raise ConfigError(f"replay[{name!r}] has rows of {described(new)}, but in the batch they are {described(old)}.")
    return value if new.dtype == old.dtype else value.to(old.dtype)


def _flag(name: str, value: Any, count: int) -> Tensor:
    flags = torch.as_tensor(False if value is None else value)
    if flags.dtype != torch.bool:
        raise ConfigError(f"replay[{name!r}] must be bool, but is {flags.dtype}. Compare it with a threshold.")
    if flags.shape not in ((), (count,)):
        raise ConfigError(f"replay[{name!r}] has the shape {tuple(flags.shape)}, but the batch has {count} samples.")
    return flags.expand(count)


def _priorities(value: Any, count: int) -> Tensor:
    if value is None:
        raise ConfigError("With prioritized=True, training_step must return replay['priority'], one number a sample.")
    priorities = torch.as_tensor(value)
    if priorities.shape != (count,):
        raise ConfigError(
            f"replay['priority'] has the shape {tuple(priorities.shape)}, but the batch has {count} samples. Give one "
            "number for each, such as its loss with reduction='none'."
        )
    return priorities.detach().float()


def _to_host(numbers: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """The tensors as arrays, with one wait for the device however many there are. Floats travel as their bits."""
    remote = {name: values for name, values in numbers.items() if not values.is_cpu}
    if remote:
        bits = [(each.view(torch.int32) if each.is_floating_point() else each).long() for each in remote.values()]
        for (name, like), row in zip(remote.items(), torch.stack(bits).cpu(), strict=True):
            numbers[name] = row.int().view(like.dtype) if like.is_floating_point() else row.to(like.dtype)
    return {name: values.numpy() for name, values in numbers.items()}
