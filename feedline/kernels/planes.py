"""From stacks of RGB frames to a batch's normalised planes."""

from functools import partial

import numpy as np

from feedline.kernels.jit import jit


@partial(jit, nogil=True)
def fill_planes(frames: np.ndarray, mirrors: bool, mean: np.ndarray, factor: np.ndarray, planes: np.ndarray) -> None:
    """Contiguous uint8 [T, H, W, 3] becomes `(pixel - mean) * factor` in [T, 3, H, W]. No shape is checked."""
    count, _, height, width = planes.shape
    rows = frames.reshape(count, height, width * 3)
    for frame in range(count):
        for channel in range(3):
            shift, scale = mean[channel], factor[channel]
            for y in range(height):
                read, write = rows[frame, y], planes[frame, channel, y]
                if mirrors:  # unsigned places spare the check for negative ones, so that the loops are vectorised
                    for x in range(width):
                        write[np.uint64(width - 1 - x)] = (np.float32(read[np.uint64(3 * x + channel)]) - shift) * scale
                else:
                    for x in range(width):
                        write[np.uint64(x)] = (np.float32(read[np.uint64(3 * x + channel)]) - shift) * scale
