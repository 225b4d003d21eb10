"""One streaming pass over many records, on threads, with a progress bar if it takes a while."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
from tqdm.auto import tqdm

from feedline.workers import map_on_threads

Result = TypeVar("Result")

_CHUNK = 256


def scan(
    visit: Callable[[Any], Result], indices: range | np.ndarray, workers: int, description: str
) -> Iterator[Result]:
    """The results of `visit` on consecutive chunks of `indices`, which do not depend on `workers`."""
    chunks = (indices[start : start + _CHUNK] for start in range(0, len(indices), _CHUNK))
    with (
        tqdm(total=len(indices), desc=description, unit="record", delay=2, leave=False) as bar,
        closing(map_on_threads(visit, chunks, workers)) as results,
    ):
        for result in results:
            bar.update(min(_CHUNK, len(indices) - bar.n))
            yield result
