"""What the tests of URLs share."""

import os
import random

import pytest

from feedline.datamodules import ImageDataModule
from feedline.testing import plain
from support import servers

http_only = pytest.mark.parametrize("served", ["http"], indirect=True)
RECIPE = {"random_resized_crop": True, "crop": 8, "resize": 8, "mirror": True, "batch_size": 4}


def needs(program):
    if not servers.program(program):
        (pytest.fail if os.environ.get("FEEDLINE_REQUIRE_SERVERS") else pytest.skip)(f"{program} is not installed")


def module(source, **options):
    return ImageDataModule(train=source, **RECIPE | options)


def epoch(data):
    return plain(list(data.train_dataloader()))


def fail_a_fifth(served):
    draws = random.Random(0)
    served.proxy.fault = lambda _: draws.choice([500, 503, 429, "short", "drop"]) if draws.random() < 0.2 else None
