import gc
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from feedline.codecs.npy import decode_npy


class Garbage:
    """Collecting it lets another thread run, perhaps in the middle of parsing a header."""

    def __init__(self):
        self.circle = self

    def __del__(self):
        time.sleep(0)


def test_a_sound_array_is_never_taken_for_damaged_while_threads_parse_others():
    np.save(file := io.BytesIO(), np.ones((3, 2)))

    def shape(depth):
        Garbage()
        return shape(depth - 1) if depth else decode_npy(file.getvalue()).shape

    thresholds = gc.get_threshold()
    gc.set_threshold(30, 10, 10**9)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(shape, [0, 1, 2] * 1000)) == {(3, 2)}
    finally:
        gc.set_threshold(*thresholds)
