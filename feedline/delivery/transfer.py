"""Copies to a GPU that never make the host wait."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from feedline.ragged import Ragged
from feedline.util.trees import ENTER, is_named_tuple, walk


def indexed(device: torch.device) -> torch.device:
    """With the current GPU's number, where "cuda" has none."""
    unnumbered = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if unnumbered else device


def map_tensors(change: Callable[[Tensor], Any], batch: Any) -> Any:
    """Through dicts, lists, tuples and `Ragged`. Other objects stay as they are, for Lightning to move."""

    def visit(values: Sequence[Any], _name: str) -> Any:
        kind = type(value := values[0])
        if isinstance(value, Tensor):  # a sparse one cannot be kept safe across streams
            return change(value) if value.layout == torch.strided and not value.is_nested else value
        if kind is Ragged:
            return Ragged.unchecked(change(value.values), change(value.counts))
        nests = kind in (list, tuple) and not all(isinstance(item, str) for item in value)
        return ENTER if nests or kind in (dict, OrderedDict) or is_named_tuple(value) else value

    return walk([batch], visit, "batch", keep_tuples=True)


def staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory to fill and then upload. torch reuses pinned memory only once its copies are done."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def pinned(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.is_pinned():
        return tensor
    if not tensor.is_contiguous() or tensor.requires_grad or tensor.is_complex():
        return tensor.pin_memory()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)  # torch would start a team of threads for it
    return copy


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """In the order of the current stream."""
    return pinned(tensor).to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def one_ahead(staged: Generator[Any], finish: Callable[[Any], Any], device: torch.device) -> Generator[Any]:
    """Upload and finish each batch on a side stream, while the caller's stream works on the one before."""
    side = _side_stream(device)

    def start() -> tuple[Any, Any]:
        try:
            parts = next(staged)
        except Exception as error:  # it waits for its turn, and so does the end
            return error, None
        with torch.cuda.stream(side), torch.inference_mode(False):  # the caller may leave that mode before its turn
            return finish(map_tensors(partial(Tensor.to, device=device, non_blocking=True), parts)), side.record_event()

    with closing(staged):
        side.wait_stream(torch.cuda.current_stream(device))  # for whatever `finish` reads
        batch, ready = start()
        while ready is not None:
            user = torch.cuda.current_stream(device)
            user.wait_event(ready)
            # Or the side stream would reuse a freed batch's memory while steps that read it are still queued.
            map_tensors(partial(_keep_for, user), batch)
            current, (batch, ready) = batch, start()
            yield current
        if not isinstance(batch, StopIteration):
            raise batch


def _keep_for(stream: Any, tensor: Tensor) -> Tensor:
    tensor.record_stream(stream)
    return tensor


@cache
def _side_stream(device: torch.device) -> Any:
    """Only one, as each stream has a memory pool of its own."""
    return torch.cuda.Stream(device)
