"""Running a user's transform so that it repeats, whatever it draws from.

`Transform` keys torch's draws on any thread. Python's and NumPy's generators can only be seeded, which is safe in
the caller or a worker process, and not beside a model that may be using them. So a transform starts in the caller,
and moves to the worker threads once it has shown that it leaves them alone.
"""

import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

from feedline.datasets.split import Split
from feedline.datasets.transforms import Transform
from feedline.delivery.tensors import first_difference, is_container, map_tensors
from feedline.delivery.workers import Workers
from feedline.draws import Draws
from feedline.ragged import Ragged
from feedline.util import generators
from feedline.util.effort import Spending
from feedline.util.trees import ENTER, walk

Job = tuple[np.ndarray, Draws | None]
"""Indices into a split, and their draws if this is a training batch."""

TRIAL_BATCHES = 8

_job_numbers = count()


@dataclass(eq=False)
class Watched:
    """A transform, and what it has been seen to do."""

    transform: Transform
    evaluation_seed: int
    batches: int = 0
    needs_seeding: bool = False
    warned: bool = False
    alarms: dict[int, list[str]] = field(default_factory=dict)
    """The global generators that somebody used while a thread transformed a job, by the job's number."""
    _alarm_counts: Counter[str] = field(default_factory=Counter)

    def draws_of(self, split: Split, job: Job) -> Draws:
        indices, draws = job
        return draws or Draws.for_evaluation(self.evaluation_seed, split.stored_positions(indices))

    def seeded(self, batch: Any, draws: Draws) -> Any:
        with generators.borrowed(seed=int(draws.child("global generators").seeds()[0])):
            before = None if self.needs_seeding else generators.snapshot()
            changed = self.transform(batch, draws)
            self.needs_seeding = before is None or bool(generators.used_since(before))
        return changed

    def on_thread(self, batch: Any, draws: Draws, number: int) -> Any:
        before = generators.snapshot()
        changed = self.transform(batch, draws)
        if used := generators.used_since(before):
            self.alarms[number] = used
        return changed

    def in_caller(self, batch: Any, draws: Draws) -> Any:
        """The first batches are transformed twice, which shows a generator of the transform's own."""
        self.batches += 1
        if own := self.transform.own_generators:
            changed = self.seeded(batch, draws)
            if own.doubt:
                self.warn(own.doubt)
            return changed
        if self.batches > TRIAL_BATCHES or self.warned or not (twin := _copy_of(batch)):
            return self.seeded(batch, draws)
        changed = map_tensors(torch.clone, self.seeded(batch, draws))  # the second call may reuse its memory
        if difference := first_difference(_values(self.seeded(twin[0], draws)), _values(changed)):
            self.warn(f"gave two results for one batch ({difference}), so it has a state or a generator of its own")
        return changed

    def suspects(self, number: int) -> bool:
        """Whether to look into a job's alarm. Ever fewer are, where the model keeps raising false ones."""
        used = self.alarms.pop(number, [])
        self._alarm_counts.update(used)
        return any(self.needs_seeding or self._alarm_counts[name].bit_count() == 1 for name in used)

    def warn(self, problem: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(
                f"{self.transform.argument} {problem}. This run may not repeat or resume exactly. Draw from torch's "
                "global generator, or from the one that a function of (batch, generator) is given.",
                stacklevel=1,
            )


def build_now(split: Split, watched: Watched | None, indices: np.ndarray, draws: Draws | None = None) -> Any:
    """One batch, in the caller."""
    batch = split.build(indices, draws)
    return watched.seeded(batch, watched.draws_of(split, (indices, draws))) if watched else batch


class TransformingWorkers:
    def __init__(self, split: Split, watched: Watched, make_workers: Callable[..., Workers], *, workers: int) -> None:
        self._split, self._watched = split, watched
        self._in_caller, self._on_threads = workers == 0, split.dataset.thread_safe
        self.builders = make_workers(partial(_build, split, watched, self._on_threads))

    def map(self, jobs: Iterable[Job]) -> Generator[Any]:
        # `send` must not hold this object: idle worker processes keep their jobs, and would then keep themselves.
        watched, in_caller, on_threads = self._watched, self._in_caller, self._on_threads
        sent: deque[tuple[Job, int | None]] = deque()

        def send(job: Job) -> tuple[Job, int | None]:
            """The number is None where the worker is to leave the transform to the caller."""
            on_trial = watched.batches < TRIAL_BATCHES or (watched.needs_seeding and on_threads)
            sent.append((job, None if on_trial or in_caller else next(_job_numbers)))
            return sent[-1]

        def finish(batch: Any) -> Any:
            job, number = sent.popleft()
            if number is None:
                with Spending("transforms", self._split.effort):
                    return watched.in_caller(batch, watched.draws_of(self._split, job))
            if watched.suspects(number):
                batch = watched.seeded(self._split.build(*job), watched.draws_of(self._split, job))
                if watched.needs_seeding:
                    watched.warn("drew from a global generator on a worker thread, which its first batches had not")
            return batch

        with closing(self.builders.map(map(send, jobs))) as batches:
            yield from map(finish, batches)


def _build(split: Split, watched: Watched, on_thread: bool, sent: tuple[Job, int | None]) -> Any:
    job, number = sent
    batch = split.build(*job)
    if number is None:
        return batch
    draws = watched.draws_of(split, job)
    with Spending("transforms", split.effort):
        return watched.on_thread(batch, draws, number) if on_thread else watched.seeded(batch, draws)


def _copy_of(batch: Any) -> list[Any]:
    """In a list, which is empty if the batch holds something that cannot be copied."""
    try:
        return [deepcopy(batch)]
    except (TypeError, RuntimeError):
        return []


def _values(batch: Any) -> list[Any]:
    """Its tensors, arrays, texts and numbers. Other objects may differ in nothing but their identity."""
    found: list[Any] = []

    def visit(one: Sequence[Any], _: str) -> Any:
        if isinstance(value := one[0], torch.Tensor | str | int | float):
            found.append(repr(value) if isinstance(value, float) else value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            found.append(value.tobytes())
        elif type(value) in (Ragged, list, tuple) or is_container(value):
            return ENTER
        return value

    walk([batch], visit, "batch")
    return found
