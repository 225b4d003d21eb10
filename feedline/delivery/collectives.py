"""Turning collectives that would hang or give garbage into one error on every rank."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed
from lightning.pytorch import Trainer

from feedline.errors import ConfigError
from feedline.sampling.ranks import from_all_ranks, has_peers

# The collectives that need one shape on all ranks, each with the argument that holds this rank's tensor.
_OF_ONE_SHAPE = {"all_gather": "tensor", "all_gather_into_tensor": "input_tensor", "all_reduce": "tensor"}
if hasattr(torch.distributed, "all_gather_single"):  # newer releases' name for all_gather_into_tensor
    _OF_ONE_SHAPE["all_gather_single"] = "input_tensor"
_OTHERS = ("all_gather_object", "barrier", "broadcast", "broadcast_object_list", "gather", "gather_object", "reduce")

# These make their shapes equal themselves, and a sharded model would pay for a check in every layer.
_TRUSTED_CALLERS = ("torch.distributed.fsdp", "deepspeed.", "torchmetrics.", "feedline.sampling.")

_signature = cache(inspect.signature)


class _Attempted(BaseException):
    """A collective was called where it is refused. No `except Exception` of the caller's may swallow this."""


@contextmanager
def checking_shapes(trainer: Trainer) -> Iterator[None]:
    """A block in which ranks compare shapes before they gather or reduce. `self.all_gather` comes this way too."""
    with ExitStack() as stack:
        if has_peers(trainer):
            for name in _OF_ONE_SHAPE:
                stack.enter_context(patch.object(torch.distributed, name, _checked(trainer, name)))
        yield


@contextmanager
def refusing_collectives(trainer: Trainer, refusal: str) -> Iterator[None]:
    """A block that some ranks skip. All must enter it, and all raise if one calls a collective there."""

    def attempt(*_arguments: Any, **_keywords: Any) -> None:
        raise _Attempted

    attempted = False
    try:
        with ExitStack() as stack:
            for name in (*_OF_ONE_SHAPE, *_OTHERS):
                stack.enter_context(patch.object(torch.distributed, name, attempt))
            yield
    except _Attempted:
        attempted = True
    if any(from_all_ranks(trainer, attempted)):
        raise ConfigError(refusal)


def _checked(trainer: Trainer, name: str) -> Callable[..., Any]:
    collective = getattr(torch.distributed, name)

    @wraps(collective)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith(_TRUSTED_CALLERS):
                given = _signature(inspect.unwrap(collective)).bind(*arguments, **keywords).arguments
                _compare_shapes(trainer, name, given)
        return collective(*arguments, **keywords)

    return checked


def _compare_shapes(trainer: Trainer, name: str, given: dict[str, Any]) -> None:
    if given.get("group") not in (None, torch.distributed.group.WORLD):
        return  # the ranks outside that group would not answer
    if len({each.shape for each in given.get("tensor_list", ())}) > 1:
        return  # the caller has made room for each rank's own shape, which NCCL allows
    shapes = from_all_ranks(trainer, tuple(given[_OF_ONE_SHAPE[name]].shape))
    if len(set(shapes)) > 1:
        raise ConfigError(
            f"{name} needs one shape on all ranks, but they have {', '.join(map(str, shapes))}. Evaluation counts each "
            "sample once, so the ranks' batches can differ in size. Sum over the batch first, use a torchmetrics "
            "Metric, or gather with torch.distributed.all_gather_object."
        )
