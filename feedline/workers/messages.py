"""What the training process and a worker say to each other."""

import pickle
import traceback
import warnings
from typing import Any, NamedTuple

from feedline.workers.parcels import Parcel
from feedline.workers.shared_memory import Block

_shown_warnings: dict[Any, Any] = {}


class Order(NamedTuple):
    """Jobs for a worker, and the memory that it may use again."""

    loop: int
    """The number of the loop over one pool. An order of a new loop cancels what is left of the one before."""
    jobs: list[Any]
    """More of this worker's jobs. It hears of them before it may build them, so that it can read ahead."""
    is_last: bool
    """Whether this loop has no more jobs for it."""
    results: int
    """How many more it is to send."""
    given_back: list[Block]


class Warned(NamedTuple):
    """A warning that a worker has given."""

    text: str
    category: type[Warning]
    file: str
    line: int

    def repeat(self) -> None:
        """Warns here, where the program's filters are, and once however many workers have given it."""
        warnings.warn_explicit(*self, registry=_shown_warnings)


class WorkerTraceback(Exception):
    """The traceback that an error had in a worker."""


class Failure(NamedTuple):
    """A worker's error and its causes, pickled."""

    errors: list[bytes]
    """An exception and its causes, each pickled, up to the first that cannot be."""
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        errors = []
        cause: BaseException | None = error
        while cause is not None:
            pickled = _pickled(cause)
            if pickled is None:
                break
            errors.append(pickled)
            cause = cause.__cause__
        return cls(errors, "".join(traceback.format_exception(error)))

    def error(self) -> BaseException:
        chain = [pickle.loads(pickled) for pickled in self.errors]
        if not chain:
            return RuntimeError(f"A worker raised an error that does not pickle:\n{self.traceback}")
        for error, cause in zip(chain, [*chain[1:], WorkerTraceback(f"\n{self.traceback}")], strict=True):
            error.__cause__ = cause
        return chain[0]


class Reply(NamedTuple):
    """A worker's result for one job."""

    loop: int
    outcome: Parcel | Failure
    warnings: list[Warned]


def _pickled(error: BaseException) -> bytes | None:
    """Unpickling calls the class with `error.args`, which many constructors do not take, or take for something else."""
    for value in (error, _Unconstructed(error)):
        try:
            pickled = pickle.dumps(value)
            if str(pickle.loads(pickled)) == str(error):
                return pickled
        except Exception:  # only the error's own code knows what it raises
            continue
    return None


class _Unconstructed:
    """Pickles as the exception that it holds, made again without its constructor."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _made_again, (type(self._error), self._error.args, vars(self._error))


def _made_again(kind: type[BaseException], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error
