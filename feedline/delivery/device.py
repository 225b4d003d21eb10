"""Every call that Feedline makes to a device. All are made by the thread that takes the batches.

So workers can be threads or forked processes, and none disturbs the capture of a CUDA graph.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from feedline.delivery.tensors import map_tensors
from feedline.errors import amount


class Memory(NamedTuple):
    """A device's memory, in bytes."""

    total: int
    free: int
    """What this process could allocate now."""
    spare: int
    """What would be free if the process were at its peak so far."""


class Queued:
    """The result of work that the device may not have done yet."""

    def __init__(self, result: Any) -> None:
        self.result = result

    def hand_over(self, batch: Any) -> Any:
        """Make the result, or a batch of views of it, safe for the caller to use. The host does not wait."""
        return batch


class Device:
    """The CPU, which needs none of the care that `Gpu` takes."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def pinned_like(self, tensor: Tensor) -> Tensor | None:
        """Host memory to fill and then upload, or None if the tensor is as good."""
        return None

    def upload(self, tensor: Tensor) -> Tensor:
        """A copy on the device, made in the order of the current stream."""
        return tensor.to(self.place)

    def catch_up(self) -> None:
        """Let later work that is put `aside` read what the caller has queued so far."""

    def aside(self, work: Callable[[], Any]) -> Queued:
        """Queue work beside the caller's own."""
        with torch.inference_mode(False):  # the caller may leave that mode before the result's turn
            return Queued(work())

    def memory(self) -> Memory:
        host = psutil.virtual_memory()
        return Memory(host.total, host.available, host.available)

    def on_running_out(self, notify: Callable[[], None]) -> None:
        """Call `notify` whenever an allocation on the device fails, for the life of the process."""


class Gpu(Device):
    """Works on one side stream, whose memory is a pool of its own and so never splits the model's cached blocks."""

    def pinned_like(self, tensor: Tensor) -> Tensor | None:
        with torch.cuda.device(self.place), torch.inference_mode(False):
            if not tensor.is_cpu or tensor.is_pinned():
                return None
            # torch reuses pinned memory only once the copies from it are done.
            return torch.empty_like(tensor, pin_memory=True)

    def upload(self, tensor: Tensor) -> Tensor:
        pinned = self.pinned_like(tensor)
        if pinned is not None:
            tensor = copy_on_host(tensor, pinned)
        return tensor.to(self.place, non_blocking=True)

    def catch_up(self) -> None:
        with torch.cuda.device(self.place):
            self._side.wait_stream(torch.cuda.current_stream())

    def aside(self, work: Callable[[], Any]) -> Queued:
        # Without the first, leaving the stream would make a context on the GPU that was current.
        with torch.cuda.device(self.place), torch.cuda.stream(self._side), torch.inference_mode(False):
            return _OnSideStream(work(), self._side.record_event(), self.place)

    def memory(self) -> Memory:
        with torch.cuda.device(self.place):
            unused, total = torch.cuda.mem_get_info()
            total = int(total * torch.cuda.get_per_process_memory_fraction())
            ours = min(unused + torch.cuda.memory_reserved(), total)
            return Memory(total, ours - torch.cuda.memory_allocated(), ours - torch.cuda.max_memory_reserved())

    def on_running_out(self, notify: Callable[[], None]) -> None:
        """Calls `notify` when memory runs out, through an undocumented call of torch's, which a test pins."""

        def observe(index: int, *_: int) -> None:
            if index == self.place.index:
                notify()

        with suppress(RuntimeError):  # the cudaMallocAsync allocator has no observers
            torch._C._cuda_attach_out_of_memory_observer(observe)  # type: ignore[attr-defined]

    @cached_property
    def _side(self) -> Any:
        return torch.cuda.Stream(self.place)


class _OnSideStream(Queued):
    """A batch that is queued on another stream than the model's."""

    def __init__(self, result: Any, done: Any, place: torch.device) -> None:
        super().__init__(result)
        self._done, self._place = done, place
        self._user: Any = None

    def hand_over(self, batch: Any) -> Any:
        user = torch.cuda.current_stream(self._place)
        if user != self._user:
            self._user = user
            user.wait_event(self._done)
            map_tensors(self._keep_for_user, batch)
        return batch

    def _keep_for_user(self, tensor: Tensor) -> Tensor:
        """Or the side stream would reuse a freed batch's memory while steps that read it are still queued."""
        if tensor.is_cuda:
            tensor.record_stream(self._user)
        return tensor


def device_at(place: torch.device) -> Device:
    """Plain "cuda" is the GPU that is current now."""
    if place.type == "cuda" and place.index is None:
        place = torch.device("cuda", torch.cuda.current_device())
    return _device_at(place)


def describe_gpus() -> list[str]:
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{gpu.name}, {amount(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}" for gpu in found]


def is_lost_in_fork(tensor: Tensor) -> bool:
    return not tensor.is_cpu or (torch.cuda.is_initialized() and tensor.is_pinned())


def pin_all(batch: Any) -> Any:
    """The batch in pinned memory. Like `DataLoader`, it also asks any object that has a `pin_memory` method."""

    def pin(value: Any) -> Any:
        return value.pin_memory() if hasattr(value, "pin_memory") else value

    if not torch.cuda.is_available():
        return batch
    return pin(batch) if hasattr(batch, "pin_memory") else map_tensors(pin, batch, pin)


def copy_on_host(source: Tensor, target: Tensor) -> Tensor:
    """Copies into a `target` that comes from `pinned_like`, on any thread."""
    if source.stride() == target.stride() and not (source.is_conj() or source.is_neg()):
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)  # torch would start a team of threads
        return target
    return target.copy_(source)


@cache
def _device_at(place: torch.device) -> Device:
    return Gpu(place) if place.type == "cuda" else Device(place)
