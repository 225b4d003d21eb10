"""One streaming pass over many records, on threads, with a progress bar if it takes a while."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
from tqdm.auto import tqdm

from feedline.workers import map_on_threads

Result = TypeVar("Result")


def scan(
    visit: Callable[[Any], Result], indices: range | np.ndarray, workers: int, description: str, chunk: int = 256
) -> Iterator[Result]:
    """The results of `visit` on consecutive chunks of `indices`, which do not depend on `workers`."""
    chunks = (indices[start : start + chunk] for start in range(0, len(indices), chunk))
    with (
        tqdm(total=len(indices), desc=description, unit="record", delay=2, leave=False) as bar,
        closing(map_on_threads(visit, chunks, workers)) as results,
    ):
        for result in results:
            bar.update(min(chunk, len(indices) - bar.n))
            yield result
