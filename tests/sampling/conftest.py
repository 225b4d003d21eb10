"""Fixtures of the tests of sampling."""

import numpy as np
import pytest
import soundfile


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """95 clips of one class and 5 of the other, by 10 speakers."""
    folder, random = tmp_path_factory.mktemp("speech"), np.random.default_rng(0)
    for number in range(100):
        (path := folder / f"speaker{number % 10}/{int(number < 5)}_{number}.wav").parent.mkdir(exist_ok=True)
        soundfile.write(path, random.uniform(-1, 1, random.integers(20, 200)), 8000)
    return {"train": folder, "labels": r"/(\d)_", "cache_dir": tmp_path_factory.mktemp("cache"), "batch_size": 8}
