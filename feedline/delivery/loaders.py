"""What `train_dataloader()` and its siblings return.

None is a `torch.utils.data.DataLoader`, so Lightning injects no sampler: they shard themselves.
`iter()` has no effect before the first `next`, as Lightning calls it before restoring a checkpoint.
They yield through `map`, as a loop variable would keep an epoch's last batch in memory until the next epoch.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, tee
from typing import Any, Protocol

import numpy as np
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from feedline.dataset import Batch
from feedline.datasets.split import Split
from feedline.delivery.workers import Running, Workers
from feedline.errors import ConfigError
from feedline.lightning_internals import (
    asked_by_fabric,
    batches_begun,
    batches_begun_in_epoch,
    batches_spent_before_resume,
    overfits_batches,
    resumed_in_finished_epoch,
)
from feedline.sampling.order import Step, TrainingOrder
from feedline.sampling.ranks import current_ranks
from feedline.sampling.stream import Cursor, Stream

Batches = Generator[Any, None, None]


class Feeder(Protocol):
    """Stands between the training stream and the Trainer, as a replay buffer does."""

    def next_batch(self) -> Batch: ...

    def for_evaluation(self, batch: Batch) -> Batch:
        """The batch with whatever `next_batch` adds, so that one model method serves both."""


class Epochs(SequentialSampler, DistributedSampler[int]):
    """A loader's `sampler`, which only hears the epoch. Its bases tell Lightning and Fabric to leave it alone."""

    epoch = 0


@dataclass(kw_only=True, eq=False)
class Loader:
    """What the training and evaluation loaders share."""

    dataset: Split
    delivery: Workers
    """What turns indices and their draws into batches."""
    format_batch: Callable[..., Any]
    unaugmented: Callable[[np.ndarray], Batch]
    """The batch of some samples, as in evaluation."""
    running: Running

    def __post_init__(self) -> None:
        self.sampler = Epochs(self.dataset)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Fabric takes nothing but a `DataLoader`. Anything else would try to rebuild one from its samples."""
        return DataLoader if asked_by_fabric() else type(self)

    def __iter__(self) -> Iterator[Any]:
        return self.running.add(self._batches())

    def _batches(self) -> Batches:
        raise NotImplementedError


@dataclass(kw_only=True, eq=False)
class TrainingLoader(Loader):
    """The loader for a plain `for` loop. A finished epoch is followed by the next, and an unfinished one restarts."""

    stream: Stream
    steps_per_epoch: int | None
    trainer: Trainer | None
    """The one that was running when the loader was made."""
    _left: int | None = field(default=None, init=False)
    _epoch: int = field(default=0, init=False)
    """The batches left in the latest loop, and what the Trainer called its epoch."""
    _restored: bool = field(default=False, init=False)

    def __len__(self) -> int:
        return self.steps_per_epoch or self._order().steps_left_in_pass(0)

    def _batches(self) -> Batches:
        order, cursor = self._agreed_order(), self.stream.cursor
        start, self._left = self._next_epoch(order)

        def formatted(left: int, batch: Batch) -> Any:
            self._left = left
            if not left:  # before the yield: a caller who counts batches never comes back
                cursor.epoch_start = cursor.position
            return self.format_batch(batch, training=True)

        with closing(self._hand_out(order, islice(order.steps(start), self._left))) as batches:
            yield from map(formatted, reversed(range(self._left)), batches)

    def _next_epoch(self, order: TrainingOrder) -> tuple[int, int]:
        """The next epoch's first position, and its number of batches."""
        cursor, epoch = self.stream.cursor, self.sampler.epoch
        goes_on, self._restored, self._epoch = self._restored and epoch == self._epoch, False, epoch
        if goes_on and self._left is not None:
            if self._left and not self.steps_per_epoch:  # counted again, as the steps may have another size now
                return cursor.position, order.steps_left_in_pass(cursor.position)
            return cursor.position, self._left
        if epoch and not cursor.position:  # Lightning restores no loader from an epoch's end
            cursor.epoch_start = order.epoch_start(epoch, self.steps_per_epoch)
        return cursor.epoch_start, self.steps_per_epoch or order.steps_left_in_pass(cursor.epoch_start)

    # For a Trainer that is given this loader without its DataModule.
    def state_dict(self) -> dict[str, Any]:
        cursor = self.stream.cursor
        return cursor.state_dict() | {"epoch_start": cursor.epoch_start, "epoch": self._epoch, "left": self._left}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.stream.cursor.load_state_dict(state_dict)
        self.stream.cursor.epoch_start, self._left = state_dict["epoch_start"], state_dict["left"]
        self._epoch, self._restored = state_dict["epoch"], True

    def endless(self, cursor: Cursor | None = None) -> Batches:
        """The stream from the DataModule's cursor on, or from another, as dicts."""
        if cursor is not None:
            return replace(self, stream=replace(self.stream, cursor=cursor)).endless()
        order = self._order()
        self.stream.enter(order)  # now, as a full buffer may not ask for a while
        return self.running.add(self._hand_out(order, order.steps(self.stream.cursor.position)))

    def _order(self) -> TrainingOrder:
        return self.stream.order_now(current_ranks(self.trainer))

    def _agreed_order(self) -> TrainingOrder:
        if self.trainer is None:
            self.stream.agree_with_first_rank(current_ranks(None), self.steps_per_epoch)
        return self._order()

    def _hand_out(self, order: TrainingOrder, steps: Iterable[Step]) -> Batches:
        self.stream.enter(order)
        to_build, to_count = tee(steps)

        def counted(batch: Batch) -> Batch:
            self.stream.cursor.position = next(to_count).end
            return batch

        with closing(self.delivery.map(map(order.samples, to_build))) as built:
            yield from map(counted, built)


@dataclass(kw_only=True, eq=False)
class FitLoader(TrainingLoader):
    """The loader for `Trainer.fit`. Each epoch continues the stream, wherever the one before was cut."""

    trainer: Trainer
    feeder: Feeder | None

    def _batches(self) -> Batches:
        if resumed_in_finished_epoch(self.trainer):
            return
        count = max(len(self) - batches_spent_before_resume(self.trainer), 0)
        with closing(self._fed(self.feeder, count) if self.feeder else self._from_stream(count)) as batches:
            yield from map(partial(self.format_batch, training=True), batches)

    def _fed(self, feeder: Feeder, count: int) -> Batches:
        for _ in range(count):
            yield feeder.next_batch()

    def _from_stream(self, count: int) -> Batches:
        order, start, begun = self._order(), self.stream.cursor.position, batches_begun(self.trainer)
        if overfits_batches(self.trainer):
            done = batches_begun_in_epoch(self.trainer)
            steps = islice(order.steps(0), done if done < self.trainer.num_training_batches else 0, len(self))
        else:
            steps = islice(order.steps(start), count)
        try:
            yield from self._hand_out(order, steps)
        finally:
            if batches_begun(self.trainer) == begun:  # a hook only looked at these batches
                self.stream.cursor.position = start
            self.stream.cursor.epoch_start = self.stream.cursor.position - self.stream.cursor.position % order.size

    # The DataModule saves the position, because Lightning does not always restore a loader's state.
    # These two only tell Lightning that the loader can resume.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class BatchFormat:
    """Gives a batch the form that the model takes."""

    as_tuple: tuple[str, ...] | None
    feeder: Feeder | None

    def __call__(self, batch: Batch, *, training: bool = False) -> Any:
        if self.feeder is not None and not training:
            batch = self.feeder.for_evaluation(batch)
        if self.as_tuple is None:
            return batch
        keys = list(batch) if isinstance(batch, Mapping) else []
        missing = [key for key in self.as_tuple if key not in keys]
        if missing:
            raise ConfigError(f"as_tuple names {missing}, but the keys of a batch are {keys}.")
        return tuple(batch[key] for key in self.as_tuple)
