"""What a loader's worker process does with its jobs."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from feedline.dataset import user_code_of
from feedline.datasets.split import Split
from feedline.delivery.transforming import Job, SeededTransform
from feedline.delivery.watching import CodeWatch
from feedline.errors import DataError
from feedline.util.effort import Stage
from feedline.util.threads import map_in_caller

BUILDING, TRANSFORMING = "building", "transforming"
"""The two parts of the work in which a user's code can run."""


class Built(NamedTuple):
    """A worker's batch, and the time that each stage took."""

    batch: Any
    effort: dict[Stage, float]


class LeftToTheLoop(NamedTuple):
    """Stands for a batch that only the training process can get right."""

    part: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Work:
    """All that a worker needs in order to build a split's batches."""

    split: Split
    build: Callable[[Job], Any]
    transform: SeededTransform | None
    isolates: bool
    workers: int = 1

    def user_code(self) -> dict[str, list[Any]]:
        """The user's code, by the part that runs it."""
        parts = {
            BUILDING: user_code_of(self.split.dataset),
            TRANSFORMING: [self.transform.transform.given] if self.transform else [],
        }
        return {part: code for part, code in parts.items() if code}

    def must_be_current(self, part: str) -> bool:
        """A wrapped `Dataset` is written for workers: it may keep a state in each, and changes between loops."""
        return not (self.isolates and part == BUILDING)

    def __call__(self, jobs: Iterator[Job]) -> Generator[Built | LeftToTheLoop]:
        self.split.effort.clear()
        if self.transform:
            self.transform.trials_left = -(-self.transform.trials_left // self.workers)  # the others do the rest
        watches = {part: CodeWatch(code) for part, code in self.user_code().items() if self.must_be_current(part)}
        build = partial(map_in_caller, partial(self._outcome, watches))
        yield from self.split.read_ahead.map(build, jobs, self.workers)

    def _outcome(self, watches: dict[str, CodeWatch], job: Job) -> Built | LeftToTheLoop:
        """Code that raises is left to the training process, where it works, as with a GPU, or can be debugged."""
        part = BUILDING
        try:
            batch = self.build(job)
            if self.transform:
                part = TRANSFORMING
                batch = self.transform(batch, self.split, job)
        except Exception as error:
            if part not in watches or isinstance(error, DataError):
                raise
            return LeftToTheLoop(part, f"it raised {type(error).__name__} in a worker")
        for part, watch in watches.items():
            if watch.has_changed():
                return LeftToTheLoop(part, "it changes a state of its own")
        effort = dict(self.split.effort)
        self.split.effort.clear()
        return Built(batch, effort)
