"""Making a step count for nothing, where a rank takes it only to keep step with the others."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_
from typing import Any
from weakref import WeakSet

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor, nn
from torchmetrics import Metric

from feedline.delivery.collectives import checking_shapes, refusing_collectives
from feedline.lightning_internals import callbacks, shadowed

_repeating: "WeakSet[Trainer]" = WeakSet()


def is_repeat(trainer: Trainer) -> bool:
    """Whether this rank's current evaluation step holds a sample again, only to keep step with the other ranks."""
    return trainer in _repeating


class Tally:
    """What counts in one evaluation on this rank. It stands around each step, and around the epoch's end."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._samples = 0
        self._appended: list[tuple[list[Any], int, list[Any]]] = []
        """Each list that grew in a repeat, with its length before and what it gained."""
        self.closing_weight = 0
        """During the epoch's end, this rank's samples: the weight of a mean that it has taken over them."""

    @property
    def in_repeat(self) -> bool:
        return is_repeat(self._trainer)

    @contextmanager
    def step(self, samples: int, *, is_repeat: bool) -> Iterator[None]:
        self._samples += samples
        with ExitStack() as stack:
            stack.enter_context(checking_shapes(self._trainer))
            if is_repeat:
                stack.enter_context(self._repeat())
            yield

    @contextmanager
    def epoch_end(self) -> Iterator[None]:
        self.closing_weight = self._samples
        try:
            with checking_shapes(self._trainer), self._without_appended():
                yield
        finally:
            self.closing_weight = 0

    @contextmanager
    def _repeat(self) -> Iterator[None]:
        held = _held_by([self._trainer.lightning_module, *callbacks(self._trainer)])
        lengths = [(each, len(each)) for each in held if isinstance(each, list)]
        _repeating.add(self._trainer)
        try:
            with states_put_back(each for each in held if isinstance(each, Metric)):
                yield
        finally:
            _repeating.discard(self._trainer)
        self._appended += [(each, length, each[length:]) for each, length in lengths if len(each) > length]

    @contextmanager
    def _without_appended(self) -> Iterator[None]:
        """Lightning's way to score a whole set is to append to a list in each step, and to use it up at the end."""
        with ExitStack() as undo:
            for outputs, start, gained in reversed(self._appended):
                stop = start + len(gained)
                if _same_items(outputs[start:stop], gained):
                    del outputs[start:stop]
                    undo.callback(_put_back_if_unchanged, outputs, list(outputs), start, gained)
            self._appended = []
            yield


@contextmanager
def states_put_back(metrics: Iterable[Metric]) -> Iterator[None]:
    """The metrics work on copies of their states, and get the originals back afterwards."""
    with ExitStack() as undo:
        for metric in metrics:
            undo.callback(vars(metric).update, dict(vars(metric)))
            for name, state in metric.metric_state.items():
                setattr(metric, name, state.clone() if isinstance(state, Tensor) else list(state))
        yield


@contextmanager
def unwritten_repeats(trainer: Trainer) -> Iterator[None]:
    """Around a prediction step in which some rank repeats. That rank's writers are not called."""
    with ExitStack() as stack:
        for writer in callbacks(trainer):
            if isinstance(writer, BasePredictionWriter):
                hook = partial(_write_unless_repeat, type(writer).__name__, writer.on_predict_batch_end)
                stack.enter_context(shadowed(writer, "on_predict_batch_end", hook))
        yield


def _write_unless_repeat(name: str, write: Callable[..., None], trainer: Trainer, *arguments: Any) -> None:
    refusal = (
        f"{name} waits for the other ranks when it writes a batch, but one of them has no samples left. Let each "
        'rank write its own batches, or use write_interval="epoch".'
    )
    with refusing_collectives(trainer, refusal):
        if not is_repeat(trainer):
            write(trainer, *arguments)


def _held_by(owners: list[Any]) -> list[Any]:
    """The modules, callbacks and containers that these hold, at any depth."""
    found: dict[int, Any] = {}
    waiting = list(owners)
    while waiting:
        value = waiting.pop()
        if id(value) in found:
            continue
        if isinstance(value, nn.Module | Callback):
            waiting.extend(vars(value).values())
        elif isinstance(value, dict):
            waiting.extend(value.values())
        elif isinstance(value, list | tuple):
            waiting.extend(value)
        else:
            continue
        found[id(value)] = value
    return list(found.values())


def _same_items(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _put_back_if_unchanged(outputs: list[Any], left: list[Any], start: int, gained: list[Any]) -> None:
    """A list that the epoch's end has not used up may be a record of the steps, and stays as its owner made it."""
    if left and _same_items(outputs, left):
        outputs[start:start] = gained
