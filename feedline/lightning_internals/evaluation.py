"""The undocumented parts of Lightning's evaluation and prediction loops."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _EvaluationLoop, _PredictionLoop
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

_LOOP_MODULES = (_EvaluationLoop.__module__, _PredictionLoop.__module__)

# For each of `self.log`'s reductions, the value that changes nothing.
_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}


class BatchIndices(_IndexBatchSamplerWrapper):
    """A loader's `batch_sampler`, which tells a `BasePredictionWriter` the indices of each batch."""

    def __init__(self, batches: Sequence[Sequence[int]]) -> None:
        self._batch_sampler, self._iterator = batches, None
        self.seen_batch_indices = list(map(list, batches))


class Counting(Protocol):
    """Says what the values and predictions of the moment count for."""

    set_number: int
    closing_weight: int

    @property
    def in_repeat(self) -> bool: ...

    def epoch_end(self) -> AbstractContextManager[None]: ...

    def check_own_mean(self, name: str, value: torch.Tensor) -> None: ...


class LoopRun(Protocol):
    """Follows one run of a loop."""

    @property
    def tally(self) -> Counting: ...

    def step(self, loader: Any, number: int) -> AbstractContextManager[None]: ...


def asking_loop() -> "Loop | None":
    """The loop that is calling the loader's method that calls this, if only Lightning's code lies between them.

    A loader that is handed to a Trainer without its DataModule has no other way to learn of that Trainer.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in _LOOP_MODULES:
            return Loop(frame.f_locals["self"])
        if not module.startswith("lightning."):
            break
        frame = frame.f_back
    return None


class Loop:
    """A Trainer's validation, test or prediction loop."""

    _run: LoopRun
    _has_closing_weight = False
    """Whether the value that is being logged has."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.trainer: Trainer = loop.trainer
        self.predicts = isinstance(loop, _PredictionLoop)

    def takes_one_batch_a_step(self) -> bool:
        if self.predicts:
            name = "predict_step"
        elif self._loop._is_sequential:
            name = "test_step" if self._loop is self.trainer.test_loop else "validation_step"
        else:
            return False
        step = getattr(self.trainer.lightning_module, name)
        return not is_param_in_hook_signature(step, "dataloader_iter", explicit=True)

    def watch(self, make_run: Callable[["Loop"], LoopRun]) -> None:
        """Have each run of the loop followed from now on. Its logs and predictions then count as the tally says."""
        loop = self._loop
        if "on_run_start" in vars(loop):
            return
        loop.on_run_start = partial(self._start, loop.on_run_start, make_run)
        if self.predicts:
            loop._predict_step = partial(self._step, loop._predict_step)
            loop._on_predict_epoch_end = partial(self._end, loop._on_predict_epoch_end)
        else:
            loop._evaluation_step = partial(self._step, loop._evaluation_step)
            loop._on_evaluation_epoch_end = partial(self._end, loop._on_evaluation_epoch_end)
            results = loop._results
            results._extract_batch_size = partial(self._weight, results._extract_batch_size)
            results.update_metrics = partial(self._update, results.update_metrics)

    def _start(self, start: Callable[[], None], make_run: Callable[["Loop"], LoopRun]) -> None:
        self._run = make_run(self)
        start()

    def _step(self, step: Callable[..., None], batch: Any, number: int, set_number: int, iterator: Any) -> None:
        loop = self._loop
        loader = loop._combined_loader.flattened[set_number] if self.takes_one_batch_a_step() else None
        self._run.tally.set_number = set_number
        with self._run.step(loader, number):
            stored = []
            if self.predicts and self._run.tally.in_repeat:
                stored = [loop._predictions[set_number], loop.epoch_batch_indices[set_number]]
            lengths = list(map(len, stored))
            step(batch, number, set_number, iterator)
            for each, length in zip(stored, lengths, strict=True):
                del each[length:]

    def _end(self, end: Callable[[], Any]) -> Any:
        with self._run.tally.epoch_end():
            return end()

    def _weight(self, batch_size_of: Callable[..., int], logged: Any, given: float | None, meta: Any) -> float:
        """A float, as Lightning averages the ranks' total weights, and would truncate an integer."""
        tally = self._run.tally
        self._has_closing_weight = given is None and tally.closing_weight > 0 and meta.sync.should
        if tally.in_repeat:
            return 0.0
        if self._has_closing_weight:
            return float(tally.closing_weight)
        return 1.0 * batch_size_of(logged, given, meta)  # which may be a tensor that the user gave

    def _update(self, update: Callable[..., None], key: str, value: Any, weight: float) -> None:
        """A repeat logs too, so that it takes part in whatever the other ranks synchronise."""
        logged = self._loop._results[key]
        meta = logged.meta
        if logged.is_tensor and self._run.tally.in_repeat:
            dtype = value.dtype if value.is_floating_point() else None
            value = torch.tensor(_NEUTRAL[meta.reduce_fx.__name__], dtype=dtype, device=value.device)
        if self._has_closing_weight and logged.is_tensor and meta.is_mean_reduction and not meta.sync.rank_zero_only:
            self._run.tally.check_own_mean(meta.name, value)
        update(key, value, weight)
        if logged.is_tensor and meta.on_step and meta.is_mean_reduction and meta.sync.should:
            # Lightning's value for the step weighs all ranks alike.
            sums = torch.stack([value.float(), torch.ones_like(value, dtype=torch.float32)]) * weight
            total, count = meta.sync(sums)
            logged._forward_cache = total / count
