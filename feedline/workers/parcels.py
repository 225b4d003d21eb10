"""A value on its way from a worker: a pickle, whose large tensors and arrays lie in shared memory."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feedline.kernels.memory import CACHE_LINE, LEAST_SHARED_BYTES
from feedline.workers.shared_memory import Block, TrainingSide, WorkerSide


class UnsendableError(TypeError):
    """A worker's result does not pickle."""


class SharedBytes(NamedTuple):
    """Some bytes of a block of shared memory."""

    block: Block
    start: int
    size: int


class Parcel(NamedTuple):
    """A pickle, and the shared memory that it refers to."""

    pickled: bytes | SharedBytes
    """A long pickle is shared too, or the worker would wait for the pipe to be read."""
    parts: list[SharedBytes]

    def blocks(self) -> set[Block]:
        return {part.block for part in [self.pickled, *self.parts] if isinstance(part, SharedBytes)}


def pack(holder: list[Any], memory: WorkerSide | None) -> Parcel:
    """The parcel of the one value in `holder`. That is emptied, as memory is given away only once nothing uses it."""
    if memory is None:
        return Parcel(_pickled(holder.pop(), None), [])
    parcel = _shared(holder.pop(), memory)
    sent = {block: memory.hand_over(block) for block in parcel.blocks()}

    def moved(part: Any) -> Any:
        return part._replace(block=sent[part.block]) if isinstance(part, SharedBytes) else part

    return Parcel(moved(parcel.pickled), list(map(moved, parcel.parts)))


def unpack(parcel: Parcel, memory: TrainingSide | None) -> Any:
    received = {block: memory.receive(block) for block in parcel.blocks()} if memory else {}

    def bytes_of(part: Any) -> Any:
        return received[part.block][part.start : part.start + part.size] if isinstance(part, SharedBytes) else part

    with torch.inference_mode(False):  # the program may keep a batch for after it has left that mode
        return pickle.loads(bytes_of(parcel.pickled), buffers=map(bytes_of, parcel.parts))


def _shared(value: Any, memory: WorkerSide) -> Parcel:
    large: list[np.ndarray] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        content = np.frombuffer(buffer.raw(), np.uint8)
        if len(content) >= LEAST_SHARED_BYTES:
            large.append(content)
        return len(content) < LEAST_SHARED_BYTES

    pickled = _pickled(value, stays_in_pickle)
    if len(pickled) < LEAST_SHARED_BYTES:
        return Parcel(pickled, _placed(large, memory))
    *parts, own_part = _placed([*large, np.frombuffer(pickled, np.uint8)], memory)
    return Parcel(own_part, parts)


def _placed(contents: list[np.ndarray], memory: WorkerSide) -> list[SharedBytes]:
    """Where each content lies in shared memory. Those that were built elsewhere are copied into one more block."""
    private_bytes = sum(_padded(len(content)) for content in contents if memory.find(content) is None)
    room = memory.lend(private_bytes) if private_bytes else np.empty(0, np.uint8)
    parts = []
    for content in contents:
        found = memory.find(content)
        if found is None:
            room[: len(content)] = content
            found = memory.find(room)
            room = room[_padded(len(content)) :]
        block, start = found  # type: ignore[misc]
        memory.reserve(block)
        parts.append(SharedBytes(block, start, len(content)))
    return parts


def _padded(size: int) -> int:
    return size + -size % CACHE_LINE


def _pickled(value: Any, buffer_callback: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, protocol=5, buffer_callback=buffer_callback).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise UnsendableError(f"What a worker has built must pickle, but does not: {error}") from error
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Gives tensors' bytes as buffers, as NumPy does. torch itself would serialise their whole storage."""

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and _is_only_values(value)):
            return NotImplemented
        if type(value) is not Tensor:
            return Tensor.as_subclass, (value.as_subclass(Tensor), type(value)), vars(value), None, None, _set_state
        dense = value.resolve_conj().resolve_neg()
        if not dense.is_contiguous() and torch.empty_like(dense, device="meta").stride() != dense.stride():
            dense = dense.clone()  # it has gaps, or repeats values
        content = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor_in, (pickle.PickleBuffer(content.data), dense.dtype, tuple(dense.shape), dense.stride())


def _is_only_values(tensor: Tensor) -> bool:
    """Whether its type, its attributes and one stretch of memory are all there is to it."""
    kind = type(tensor)
    if kind.__reduce_ex__ is not Tensor.__reduce_ex__ or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if kind is Tensor and vars(tensor):
        return False
    if tensor.is_nested or tensor.is_quantized or tensor.requires_grad:
        return False
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 0


def _tensor_in(content: Any, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    flat = torch.frombuffer(content, dtype=dtype)
    return flat.set_(flat.untyped_storage(), 0, shape, stride)  # unlike `as_strided`, this makes no view


def _set_state(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
