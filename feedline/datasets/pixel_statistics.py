"""The statistics of stored pixels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from feedline.datasets.moments import Moments
from feedline.datasets.records import RecordsDataset
from feedline.errors import DataError
from feedline.storage.fetching.spans import fetched
from feedline.util.threads import scan


def channel_statistics(
    dataset: RecordsDataset, read: Callable[[int], np.ndarray], channels: int, indices: np.ndarray, workers: int
) -> dict[str, np.ndarray]:
    """The "mean" and "std" of each channel of the [C, H, W] pixels that `read` gives, without those that are NaN."""

    def measure(chunk: np.ndarray) -> Moments:
        moments = Moments(channels)
        with fetched(partial(dataset.spans, chunk)):
            for index in chunk.tolist():
                moments.add_measured(read(index))
        return moments

    total = Moments(channels)
    for part in scan(measure, indices, workers, "Computing statistics"):
        total.merge(part)
    if not np.isfinite(total.std()).all():
        raise DataError(f"{dataset.records} holds infinite values, so give mean and std yourself.")
    return {"mean": total.mean, "std": total.std()}
