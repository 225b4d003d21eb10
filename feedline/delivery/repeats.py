"""Making a step count for nothing, where a rank takes it only to keep step with the others."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_
from typing import Any
from weakref import WeakSet

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor, nn
from torchmetrics import Metric

from feedline.delivery.collectives import checking_shapes, refusing_collectives
from feedline.errors import ConfigError
from feedline.lightning_internals import callbacks, shadowed
from feedline.sampling.ranks import from_all_ranks

# Sets whose shares differ by less give one mean, to within this part of the gap between the ranks' values.
_LIKE_SHARES = 1e-3

_repeating: "WeakSet[Trainer]" = WeakSet()


def is_repeat(trainer: Trainer) -> bool:
    """Whether this rank's current evaluation step holds a sample again, only to keep step with the other ranks."""
    return trainer in _repeating


class Tally:
    """What counts in one evaluation on this rank. It stands around each step, and around the epoch's end."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.set_number = 0
        """The set that the steps now belong to."""
        self._samples: Counter[int] = Counter()
        self._appended: list[tuple[list[Any], int, list[Any]]] = []
        """Each list that grew in a repeat, with its length before and what it gained."""
        self.closing_weight = 0
        """During the epoch's end, this rank's samples: the weight of a mean that it has taken over them."""
        self._sets_are_unlike = False
        """Whether that weight depends on the set that the mean is of."""

    @property
    def in_repeat(self) -> bool:
        return is_repeat(self._trainer)

    @contextmanager
    def step(self, samples: int, *, is_repeat: bool) -> Iterator[None]:
        self._samples[self.set_number] += samples
        with ExitStack() as stack:
            stack.enter_context(checking_shapes(self._trainer))
            if is_repeat:
                stack.enter_context(self._repeat())
            yield

    @contextmanager
    def epoch_end(self) -> Iterator[None]:
        self.closing_weight = self._samples.total()
        if self.set_number > 0:
            own = [self._samples[number] for number in range(self.set_number + 1)]
            self._sets_are_unlike = _have_unlike_shares(from_all_ranks(self._trainer, own))
        try:
            with checking_shapes(self._trainer), self._without_appended():
                yield
        finally:
            self.closing_weight = 0

    def check_own_mean(self, name: str, value: Tensor) -> None:
        """Checks a mean that has got the closing weight. All ranks must call this together."""
        if self._sets_are_unlike:
            self.check_means(name, from_all_ranks(self._trainer, float(value)))

    def check_means(self, name: str, values: list[float]) -> None:
        """Refuses the ranks' means if their weights matter, as nothing tells which of the sets they are of."""
        if self._sets_are_unlike and not np.allclose(values, values[0], rtol=1e-6, atol=0, equal_nan=True):
            raise ConfigError(
                f"self.log({name!r}) at the epoch's end differs between ranks, which hold unlike shares of the "
                "evaluation sets, so its mean depends on the set that it is of. Give that call batch_size=, the number "
                "of samples that this rank's value covers, or log it in the step."
            )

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


def _have_unlike_shares(samples: list[list[int]]) -> bool:
    """`samples` has a row for each rank and a column for each set. Other loaders count none, and deal evenly."""
    counts = np.array(samples)
    counts[:, ~counts.any(axis=0)] = 1
    shares = counts / counts.sum(axis=0)
    moved = np.abs(shares[:, :, None] - shares[:, None, :]).sum(axis=0) / 2
    return bool(moved.max() > _LIKE_SHARES)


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
