"""Demonstrations at URLs."""

import random

import pytest

from feedline.datamodules import TrajectoryDataModule
from feedline.testing import plain
from support.trajectories import FORMATS


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.sampled(5)
def test_batches_equal_the_local_ones_with_a_tenth_of_the_requests_failing(served, format):
    def epoch(source, **options):
        data = TrajectoryDataModule(
            train=source, window={names.camera: [-1, 0]}, crop=8, batch_size=8, pack=False, **options
        )
        return plain(list(data.train_dataloader()))

    source, names = FORMATS[format](served.folder)
    draws = random.Random(0)
    served.proxy.fault = lambda _: draws.choice([503, "short", "drop"]) if draws.random() < 0.1 else None
    assert epoch(served.url(source), **served.options) == epoch(source)
