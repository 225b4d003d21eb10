"""Writing one picture into its batch."""

from functools import partial

import numpy as np

from feedline.kernels.jit import jit


@partial(jit, nogil=True)
def place(target: np.ndarray, pixels: np.ndarray, mirrored: bool, mean: np.ndarray, factor: np.ndarray) -> None:
    """Fill [3, H, W] with `(pixels - mean) * factor` from its top left corner on, and with 0 beyond.

    Args:
        pixels: Contiguous [h, w, 3], no larger than the target.
    """
    height, width, _ = pixels.shape
    flat = pixels.reshape(height, width * 3)
    mirror = np.empty(width * 3, pixels.dtype)
    for y in range(height):
        row = flat[y]
        if mirrored:
            for x in range(width):
                source = np.uint64(3 * (width - 1 - x))
                mirror[3 * x] = row[source]
                mirror[3 * x + 1] = row[source + np.uint64(1)]
                mirror[3 * x + 2] = row[source + np.uint64(2)]
            row = mirror
        red, green, blue = target[0, y], target[1, y], target[2, y]
        red_mean, green_mean, blue_mean = mean[0], mean[1], mean[2]
        red_factor, green_factor, blue_factor = factor[0], factor[1], factor[2]
        for x in range(width):
            red[x] = (np.float32(row[3 * x]) - red_mean) * red_factor
            green[x] = (np.float32(row[3 * x + 1]) - green_mean) * green_factor
            blue[x] = (np.float32(row[3 * x + 2]) - blue_mean) * blue_factor
        red[width:] = 0
        green[width:] = 0
        blue[width:] = 0
    for channel in range(3):
        target[channel, height:].reshape(-1)[:] = 0
