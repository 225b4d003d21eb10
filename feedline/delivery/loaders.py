"""What `train_dataloader()` and its siblings return.

None is a `torch.utils.data.DataLoader`, so Lightning injects no sampler: they shard themselves.
`iter()` has no effect before the first `next`, as Lightning calls it before restoring a checkpoint.
They yield through `map`, as a loop variable would keep an epoch's last batch in memory until the next epoch.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, tee
from typing import Any, Protocol

from lightning.pytorch import Trainer

from feedline.dataset import Batch
from feedline.datasets.split import Split
from feedline.delivery.workers import Running, Workers
from feedline.errors import ConfigError
from feedline.lightning_internals import (
    batches_begun,
    batches_begun_in_epoch,
    overfits_batches,
    resumed_in_finished_epoch,
)
from feedline.sampling.order import Step, TrainingOrder
from feedline.sampling.ranks import current_ranks
from feedline.sampling.stream import Stream
from feedline.util.indices import as_array

Batches = Generator[Any, None, None]


class Feeder(Protocol):
    """Stands between the training stream and the Trainer, as a replay buffer does."""

    def next_batch(self) -> Batch: ...

    def for_evaluation(self, batch: Batch) -> Batch:
        """The batch with whatever `next_batch` adds, so that one model method serves both."""


@dataclass(kw_only=True, eq=False)
class Loader:
    dataset: Split
    delivery: Workers
    """Turns indices and their draws into batches."""
    format_batch: Callable[..., Any]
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
            yield from map(self.format_batch, built)


@dataclass(kw_only=True, eq=False)
class TrainingLoader(Loader):
    """For a plain `for` loop: a finished epoch is followed by the next, an unfinished one restarts."""

    stream: Stream
    steps_per_epoch: int | None
    trainer: Trainer | None
    """The one that was running when the loader was made."""

    def __len__(self) -> int:
        return self.steps_per_epoch or self._order().steps_left_in_pass(0)

    def _batches(self) -> Batches:
        order, start = self._order(), self.stream.cursor.epoch_start
        count = self.steps_per_epoch or order.steps_left_in_pass(start)

        def formatted(number: int, batch: Batch) -> Any:
            if number == count:  # before the yield: a caller who counts batches never comes back
                self.stream.cursor.epoch_start = self.stream.cursor.position
            return self.format_batch(batch, training=True)

        with closing(self._hand_out(order, islice(order.steps(start), count))) as batches:
            yield from map(formatted, range(1, count + 1), batches)

    def endless(self) -> Batches:
        """The stream from the cursor on, as dicts."""
        self.stream.enter(order := self._order())  # now, as a full buffer may not ask for a while
        return self.running.add(self._hand_out(order, order.steps(self.stream.cursor.position)))

    def _order(self) -> TrainingOrder:
        return self.stream.order_now(current_ranks(self.trainer))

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
    """For `Trainer.fit`: each epoch continues the stream, wherever the one before was cut."""

    trainer: Trainer
    feeder: Feeder | None

    def _batches(self) -> Batches:
        if resumed_in_finished_epoch(self.trainer):
            return
        with closing(self._fed(self.feeder) if self.feeder else self._from_stream()) as batches:
            yield from map(partial(self.format_batch, training=True), batches)

    def _fed(self, feeder: Feeder) -> Batches:
        for _ in range(len(self)):
            yield feeder.next_batch()

    def _from_stream(self) -> Batches:
        order, start, begun = self._order(), self.stream.cursor.position, batches_begun(self.trainer)
        if overfits_batches(self.trainer):
            done = batches_begun_in_epoch(self.trainer)
            steps = islice(order.steps(0), done if done < self.trainer.num_training_batches else 0, len(self))
        else:
            steps = islice(order.steps(start), len(self))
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
        if missing := [key for key in self.as_tuple if key not in keys]:
            raise ConfigError(f"as_tuple names {missing}, but the keys of a batch are {keys}.")
        return tuple(batch[key] for key in self.as_tuple)
