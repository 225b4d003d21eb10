"""Finding the tensors in a batch of any shape."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from feedline.errors import DataError
from feedline.ragged import Ragged
from feedline.util.trees import ENTER, is_named_tuple, walk


def map_tensors(change: Callable[[Tensor], Any], batch: Any, others: Callable[[Any], Any] = lambda value: value) -> Any:
    """Change the plain dense tensors in `Ragged`, dicts, lists, tuples and dataclasses.

    Args:
        others: Gets every other value, such as a sparse tensor or an object that has its own `to`.
    """

    def visit(values: Sequence[Any], _name: str) -> Any:
        value = values[0]
        if is_plain(value):
            return change(value)
        if type(value) is Ragged:
            rows = value.values
            return Ragged.unchecked(change(rows) if is_plain(rows) else others(rows), change(value.counts))
        return ENTER if is_container(value) else others(value)

    return walk([batch], visit, "batch", keep_tuples=True)


def bytes_in(batch: Any) -> int:
    sizes: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    map_tensors(note, batch)
    return sum(sizes)


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that is one block of memory, with no graph and no behaviour of its own."""
    if type(value) is not Tensor:
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.requires_grad)


def is_container(value: Any) -> bool:
    if type(value) in (list, tuple):
        return not all(isinstance(item, str | int | float) for item in value)
    if type(value) in (dict, OrderedDict):
        return True
    is_record = is_named_tuple(value) or (is_dataclass(value) and not isinstance(value, type))
    return is_record and not hasattr(value, "to")  # a PackedSequence, for one, must keep a field on the host


def move_as_lightning_would(place: torch.device, value: Any) -> Any:
    """Moves a value that `map_tensors` leaves to `others`."""
    may_hold_tensors = isinstance(value, Mapping | MutableSequence | tuple) and type(value) not in (list, tuple)
    return move_data_to_device(value, place) if may_hold_tensors or hasattr(value, "to") else value


def first_difference(batch: Any, expected: Any) -> str | None:
    """A clause that says where two batches differ. NaNs count as equal, as devices spell them differently."""
    found: list[str] = []

    def visit(pair: Sequence[Any], name: str) -> Any:
        ours, theirs = pair
        if ours is theirs:
            return ours
        if type(ours) is not type(theirs):
            found.append(f"{name} is a {type(ours).__name__} in place of a {type(theirs).__name__}")
        elif isinstance(ours, Tensor):
            found.extend(f"{name} {clause}" for clause in _tensor_difference(ours.cpu(), theirs.cpu()))
        elif type(ours) is Ragged or is_container(ours):
            return ENTER
        elif not np.array_equal(ours, theirs):
            found.append(f"{name} has other values")
        return ours

    try:
        walk([batch, expected], visit, "batch")
    except DataError as error:  # the keys or lengths differ
        return str(error).rstrip(".")
    return next(iter(found), None)


def _tensor_difference(ours: Tensor, theirs: Tensor) -> Iterator[str]:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        yield f"is {ours.dtype} {list(ours.shape)} in place of {theirs.dtype} {list(theirs.shape)}"
        return
    if torch.equal(ours, theirs):
        return
    wrong = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    if wrong.any():
        yield (
            f"differs in {int(wrong.sum()):,} of {wrong.numel():,} values, first {ours[wrong][0].item()!r} in place "
            f"of {theirs[wrong][0].item()!r}"
        )


def plain(batch: Any) -> Any:
    """The batch with every tensor as its type, shape and bytes, so that `==` compares bit for bit."""
    if isinstance(batch, Mapping):
        return [(key, plain(value)) for key, value in batch.items()]
    if isinstance(batch, Ragged):
        return plain(batch.values), plain(batch.counts)
    if isinstance(batch, Tensor):
        flat = torch.empty(batch.numel(), dtype=batch.dtype).copy_(batch.detach().flatten())
        return str(batch.dtype), tuple(batch.shape), flat.view(torch.uint8).numpy().tobytes()
    return [plain(item) for item in batch] if isinstance(batch, list | tuple) else batch
