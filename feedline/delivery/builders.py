"""Choosing where a loader's batches are built, and keeping workers' copies of the user's code current.

Worker processes build and transform them, unless the batch is one kernel, for which threads are quicker. A part that
cannot work in another process moves into this one for good.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import tee
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info

from feedline.datasets.split import Split
from feedline.delivery.backlog import Backlog
from feedline.delivery.in_worker import BUILDING, TRANSFORMING, LeftToTheLoop, Work
from feedline.delivery.tensors import bytes_in
from feedline.delivery.transforming import Job, SeededTransform
from feedline.delivery.watching import CodeWatch
from feedline.delivery.worker_count import workers_within
from feedline.delivery.workers import WorkerOptions
from feedline.storage.fetching.read_ahead import batches_ahead
from feedline.util.threads import map_on_threads
from feedline.workers.parcels import UnsendableError
from feedline.workers.pool import CAN_FORK, Pool

_MOST_THREADS = 8
"""The limit on building threads. More only queue for the interpreter."""
_LEAST_BATCHES_A_CHANGE, _QUICK_CHANGES = 200, 2
"""Workers start again after each change to the user's code, until it has changed too soon after that so many times."""


@dataclass
class _Crew:
    """Worker processes, with the user's code as it was when they started."""

    pool: Pool
    work: Work
    watches: dict[str, CodeWatch]
    batches: int = 0

    def is_current(self) -> bool:
        return not any(watch.has_changed() for watch in self.watches.values())

    def has_blind_spot(self) -> bool:
        return any(watch.blind_spot for watch in self.watches.values())

    def outdated_part(self) -> str | None:
        """One that has changed, and cannot wait for the next loop."""
        for part, watch in self.watches.items():
            if self.work.must_be_current(part) and watch.has_changed():
                return part
        return None


class Builders:
    """Gives `transform(build(job))` for the jobs of one split.

    Args:
        name: The split's.
    """

    def __init__(
        self,
        name: str,
        split: Split,
        build: Callable[[Job], Any],
        transform: SeededTransform | None,
        options: WorkerOptions,
    ) -> None:
        self._name, self._split, self._options = name, split, options
        self._work = Work(split=split, build=build, transform=transform, isolates=options.isolates)
        self._threads = min(options.count, _MOST_THREADS) if split.dataset.thread_safe else 0
        self._kept_here: set[str] = set()
        self._quick_changes: Counter[str] = Counter()
        self._idle: _Crew | None = None
        self._batch_bytes = 0 if options.isolates else None

    def map(self, given: Iterable[Job]) -> Generator[Any]:
        jobs = Backlog(given)
        while self._wants_processes() and jobs:
            if self._batch_bytes is None:
                yield self._first_batch(jobs)
                continue
            crew = self._crew()
            if crew:
                yield from self._on_processes(crew, jobs)
        yield from self._in_this_process(jobs.rest())

    def _wants_processes(self) -> bool:
        if self._options.count == 0 or BUILDING in self._kept_here:
            return False
        if not self._split.dataset.thread_safe:
            return True
        if not CAN_FORK:  # a spawned worker needs a guarded script, and code that pickles
            return False
        if self._work.transform and TRANSFORMING not in self._kept_here:
            return True
        return not self._split.dataset.is_one_kernel(self._name == "train")

    def _first_batch(self, jobs: Backlog) -> Any:
        """Built here, so that the workers inherit the kernels that it loads, and need not each compile them."""
        next(jobs)
        with torch.inference_mode(False):
            batch = self._transformed(self._work.build(jobs.oldest), jobs.delivered())
        self._batch_bytes = bytes_in(batch)
        return batch

    def _in_this_process(self, jobs: Iterator[Job]) -> Generator[Any]:
        build = partial(map_on_threads, self._work.build, workers=self._threads)
        if self._work.transform is None:
            yield from self._split.read_ahead.map(build, jobs)
            return
        to_build, to_transform = tee(jobs)
        with closing(self._split.read_ahead.map(build, to_build)) as batches:
            yield from map(self._transformed, batches, to_transform)

    def _transformed(self, batch: Any, job: Job) -> Any:
        transform = self._work.transform
        return transform(batch, self._split, job) if transform else batch

    # Worker processes

    def _crew(self) -> _Crew | None:
        """The idle one if it is still right, or else a new one. None if a part has moved into this process."""
        crew, self._idle = self._idle, None  # it serves one loop at a time, so a second loop gets its own
        if crew and crew.pool.is_usable and crew.is_current():
            return crew
        size, memory = self._options.count, self._options.memory
        if memory is not None:
            size = min(size, workers_within(memory, self._batch_bytes or 0))
        work = replace(self._work, workers=size)
        if TRANSFORMING in self._kept_here:
            work = replace(work, transform=None)
        watches = {part: CodeWatch(code) for part, code in work.user_code().items()}
        for part, watch in watches.items():
            if watch.blind_spot and work.must_be_current(part):
                reason = f"it reaches {watch.blind_spot}, which training may change"
                self._keep_here(part, reason, is_live=bool(watch.live_part))
                return None
        self._split.dataset.prepare_for_workers()
        pool = Pool(
            work,
            size,
            start_method=self._options.start_method,
            keeps_pipes=self._options.isolates,
            foresight=batches_ahead(size),
            describe=partial(_describe, self._name, self._split),
        )
        return _Crew(self._options.running.add(pool), work, watches)

    def _on_processes(self, crew: _Crew, jobs: Backlog) -> Generator[Any]:
        """The batches of worker processes, until the jobs end or they can no longer give what this process would."""
        is_fit = True
        try:
            with closing(crew.pool.map(jobs)) as outcomes:
                while jobs:
                    batch = self._next_batch(crew, outcomes, jobs)
                    is_fit = bool(batch)
                    if not is_fit:
                        break
                    yield batch.pop()
        finally:
            jobs.rewind()
            if is_fit and self._may_last(crew):
                self._idle = crew
            else:
                crew.pool.close()

    def _may_last(self, crew: _Crew) -> bool:
        """Whether workers may serve another epoch. Only those of a wrapped `Dataset` can have a blind spot."""
        persistent = self._options.persistent
        return not crew.has_blind_spot() if persistent is None else persistent

    def _next_batch(self, crew: _Crew, outcomes: Iterator[Any], jobs: Backlog) -> list[Any]:
        """The next batch in a list, which is empty if the crew is of no more use."""
        changed = crew.outdated_part()
        if changed:
            self._note_change(changed, crew.batches)
            return []
        try:
            outcome = next(outcomes)
        except UnsendableError as error:
            part = TRANSFORMING if crew.work.transform else BUILDING
            if not crew.work.must_be_current(part):
                raise
            outcome = LeftToTheLoop(part, f"its batches cannot be sent from a worker ({error.__cause__})")
        if isinstance(outcome, LeftToTheLoop):
            self._keep_here(*outcome)
            return []
        crew.batches += 1
        for stage, seconds in outcome.effort.items():
            self._split.effort[stage] += seconds
        job = jobs.delivered()
        return [outcome.batch if crew.work.transform else self._transformed(outcome.batch, job)]

    def _note_change(self, part: str, batches_before: int) -> None:
        if batches_before < _LEAST_BATCHES_A_CHANGE:
            self._quick_changes[part] += 1
        if self._quick_changes[part] > _QUICK_CHANGES:
            self._keep_here(part, "training keeps changing what it reads")

    def _keep_here(self, part: str, reason: str, *, is_live: bool = True) -> None:
        self._kept_here.add(part)
        if part == BUILDING and is_live:
            self._threads = 0  # which would build ahead of the changes, by as much as their timing has it
        transform = self._work.transform
        if part == TRANSFORMING and transform:
            _say_once(f"{transform.transform.argument} runs in the training loop, which is slower, as {reason}")
        else:
            _say_once(f"your code builds '{self._name}' in the training process, which is slower, as {reason}")


def _describe(name: str, split: Split, job: Job) -> str:
    return f"building the batch of '{name}' with index {split.stored_positions(job[0]).tolist()}"


@cache
def _say_once(message: str) -> None:
    rank_zero_info(f"Feedline: {message}.")
