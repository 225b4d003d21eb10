"""The one gather from an episode's stored images to its place in a batch."""

from functools import partial

import numpy as np

from feedline.jit import jit


@partial(jit, nogil=True)
def gather(
    stored: np.ndarray, rows: np.ndarray, columns: np.ndarray, table: np.ndarray | None, batch: np.ndarray
) -> None:
    """From [T, N, 3, H, W] to the first three channels of [T, N, C, H, W]. Bytes are looked up in `table`."""
    for step in range(stored.shape[0]):
        for camera in range(stored.shape[1]):
            for channel in range(3):
                source, target = stored[step, camera, channel], batch[step, camera, channel]
                for y, row in enumerate(rows):
                    line, written = source[row], target[y]
                    for x in range(len(columns)):
                        value = line[np.uint32(columns[x])]  # unsigned, which spares a check for negatives
                        written[x] = value if table is None else table[value]
