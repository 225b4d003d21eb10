"""The statistics of a database's stored pixels."""

from functools import partial

import numpy as np

from feedline.datamodules.images.decoding import DecodedImages
from feedline.datasets.moments import Moments
from feedline.errors import DataError
from feedline.storage.fetching.spans import fetched
from feedline.util.threads import scan


def channel_statistics(images: DecodedImages, indices: np.ndarray, workers: int) -> dict[str, np.ndarray]:
    """The "mean" and "std" of each stored channel."""

    def measure(chunk: np.ndarray) -> Moments:
        moments = Moments(images.channels)
        with fetched(partial(images.spans, chunk)):
            for index in chunk.tolist():
                moments.add(images.read(index).pixels)
        return moments

    total = Moments(images.channels)
    for part in scan(measure, indices, workers, "Computing statistics"):
        total.merge(part)
    if not np.isfinite(total.std()).all():
        raise DataError(f"{images.origin} holds NaN or infinite values, so give mean and std yourself.")
    return {"mean": total.mean, "std": total.std()}
