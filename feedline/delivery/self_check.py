"""Comparing each device route's first batch with the host's, on the user's own device."""

import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from feedline.delivery.backlog import Backlog
from feedline.delivery.device import Device
from feedline.delivery.tensors import first_difference
from feedline.errors import DeviceWarning, FeedlineError

SAME = "equals the host's batch"

Key = tuple[str, str, torch.device]
"""A route's name, a split and a device."""


@dataclass(frozen=True, kw_only=True)
class Route:
    """One way from inputs, such as jobs or host batches, to batches on a device."""

    name: str
    """The route's name. Once a route of this name has failed, none is used again."""
    split: str
    device: Device
    run: Callable[[Iterator[Any]], Generator[Any]]
    on_host: Callable[[Any], Any]
    """What the host makes of an input."""
    complete: Callable[[Any, Any], Any]
    """A function from an input and its checked batch to the batch to deliver."""


@dataclass
class SelfCheck:
    """The result of each route's comparison with the host."""

    results: dict[Key, str] = field(default_factory=dict)
    """Each check's result: `SAME`, or what went wrong."""
    warned: bool = False

    def trusts(self, *routes: str) -> bool:
        return all(result == SAME for (route, *_), result in self.results.items() if route in routes)

    def follow(self, route: Route, inputs: Backlog) -> Generator[Any]:
        """The route's batches, until it fails. The inputs that it has not delivered stay in the backlog."""
        key = route.name, route.split, route.device.place
        try:
            with closing(route.run(inputs)) as batches:
                while inputs:
                    checked = self._next_checked(key, route, batches, inputs.oldest)
                    if not checked:
                        break
                    yield route.complete(inputs.delivered(), checked.pop())
        finally:
            inputs.rewind()

    @contextmanager
    def catching(self, key: Key) -> Iterator[None]:
        """Take an exception for a failure of the route. Bad data and full memory are no fault of a route."""
        try:
            yield
        except (FeedlineError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            self._fail(key, f"raised {error!r} at {Path(where.filename).name}:{where.lineno}")

    def _next_checked(self, key: Key, route: Route, batches: Iterator[Any], given: Any) -> list[Any]:
        """The batch in a list, which is empty if the route has failed."""
        expected, batch = [] if key in self.results else [route.on_host(given)], []
        with self.catching(key):
            batch.append(next(batches))
        if batch and expected:
            difference = first_difference(batch[0], expected[0])
            if difference:
                self._fail(key, f"gave another batch than the host: {difference}")
                return []
            self.results[key] = SAME
        return batch

    def _fail(self, key: Key, problem: str) -> None:
        route, split, place = key
        self.results[key], first, self.warned = problem, not self.warned, True
        if first:
            warnings.warn(
                f"For '{split}' on {place}, Feedline's {route} route {problem}. Batches are now built on the host, "
                "which is slower and gives the right values. Please report this message, with the output of "
                f"`feedline doctor --config YOUR_CONFIG`. (Feedline {version('feedline')}, torch {torch.__version__})",
                DeviceWarning,
                stacklevel=1,
            )
