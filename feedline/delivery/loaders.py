"""What `train_dataloader()` and its siblings return.

None is a `torch.utils.data.DataLoader`, so Lightning injects no sampler: they shard themselves.
`iter()` has no effect before the first `next`, as Lightning calls it before restoring a checkpoint.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from lightning.pytorch import Trainer

from feedline.dataset import Batch
from feedline.datasets.split import Split
from feedline.delivery.workers import Workers
from feedline.errors import ConfigError
from feedline.lightning_internals import (
    batches_begun,
    batches_begun_in_epoch,
    overfits_batches,
    resumed_in_finished_epoch,
)
from feedline.sampling.cursor import Cursor
from feedline.sampling.order import Step, TrainingOrder
from feedline.util.indices import as_array

Batches = Generator[Any, None, None]
Closable = TypeVar("Closable")


class Feeder(Protocol):
    """Stands between the training stream and the Trainer, as a replay buffer does."""

    def next_batch(self) -> Batch: ...

    def for_evaluation(self, batch: Batch) -> Batch:
        """The batch with whatever `next_batch` adds, so that one model method serves both."""


class Running:
    """Iterators and worker processes, so that they can be stopped while something still holds them."""

    def __init__(self) -> None:
        self._running: WeakSet[Any] = WeakSet()

    def add(self, closable: Closable) -> Closable:
        self._running.add(closable)
        return closable

    def close(self) -> None:
        for closable in list(self._running):
            closable.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Running, ()


@dataclass(kw_only=True, eq=False)
class Loader:
    dataset: Split
    delivery: Workers
    """Turns indices and their draws into batches."""
    deliver: Callable[..., Any]
    """`DataModule.deliver`"""
    running: Running

    def __iter__(self) -> Iterator[Any]:
        return self.running.add(self._batches())

    def _batches(self) -> Batches:
        raise NotImplementedError


@dataclass(kw_only=True, eq=False)
class EvaluationLoader(Loader):
    """This rank's share of a split, in stored order. It holds no position."""

    batches: Sequence[range]

    def __len__(self) -> int:
        return len(self.batches)

    def _batches(self) -> Batches:
        jobs = ((as_array(indices), None) for indices in self.batches)
        with closing(self.delivery.map(jobs)) as built:
            for batch in built:
                yield self.deliver(batch)


@dataclass(kw_only=True, eq=False)
class TrainingLoader(Loader):
    """For a plain `for` loop: a finished epoch is followed by the next, an unfinished one restarts."""

    cursor: Cursor
    describe_stream: Callable[[], dict[str, Any]]
    make_order: Callable[[], TrainingOrder]
    """Called when an epoch starts, as a checkpoint may restore the seed after the loader is made."""
    steps_per_epoch: int | None

    def __len__(self) -> int:
        return self.steps_per_epoch or self.make_order().steps_left_in_pass(0)

    def _batches(self) -> Batches:
        order, start = self.make_order(), self.cursor.epoch_start
        count = self.steps_per_epoch or order.steps_left_in_pass(start)
        with closing(self._hand_out(order, islice(order.steps(start), count))) as batches:
            for number, batch in enumerate(batches, start=1):
                if number == count:  # before the yield: a caller who counts batches never comes back
                    self.cursor.epoch_start = self.cursor.position
                yield self.deliver(batch, training=True)

    def endless(self) -> Batches:
        """The stream from the cursor on, as dicts."""
        order = self.make_order()
        yield from self._hand_out(order, order.steps(self.cursor.position))

    def _hand_out(self, order: TrainingOrder, steps: Iterable[Step]) -> Batches:
        self.cursor.enter(self.describe_stream())
        to_build, to_count = tee(steps)
        with closing(self.delivery.map(map(order.samples, to_build))) as built:
            for step, batch in zip(to_count, built, strict=True):
                self.cursor.position = step.end
                yield batch


@dataclass(kw_only=True, eq=False)
class FitLoader(TrainingLoader):
    """For `Trainer.fit`: each epoch continues the stream, wherever the one before was cut."""

    trainer: Trainer
    feeder: Feeder | None

    def _batches(self) -> Batches:
        if resumed_in_finished_epoch(self.trainer):
            return
        with closing(self._fed(self.feeder) if self.feeder else self._from_stream()) as batches:
            for batch in batches:
                yield self.deliver(batch, training=True)

    def _fed(self, feeder: Feeder) -> Batches:
        for _ in range(len(self)):
            yield feeder.next_batch()

    def _from_stream(self) -> Batches:
        order, start, begun = self.make_order(), self.cursor.position, batches_begun(self.trainer)
        if overfits_batches(self.trainer):
            done = batches_begun_in_epoch(self.trainer)
            steps = islice(order.steps(0), done if done < self.trainer.num_training_batches else 0, len(self))
        else:
            steps = islice(order.steps(start), len(self))
        try:
            yield from self._hand_out(order, steps)
        finally:
            if batches_begun(self.trainer) == begun:  # a hook only looked at these batches
                self.cursor.position = start
            self.cursor.epoch_start = self.cursor.position - self.cursor.position % order.size

    # The DataModule saves the position, because Lightning does not always restore a loader's state.
    # These two only tell Lightning that the loader can resume.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def select_tuple(batch: Batch, as_tuple: tuple[str, ...]) -> tuple[Any, ...]:
    keys = list(batch) if isinstance(batch, Mapping) else []
    if missing := [key for key in as_tuple if key not in keys]:
        raise ConfigError(f"as_tuple names {missing}, but the keys of a batch are {keys}.")
    return tuple(batch[key] for key in as_tuple)
