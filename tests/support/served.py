"""What the tests of URLs share."""

import multiprocessing
import os
import random

import pytest

from feedline.datamodules import ImageDataModule
from feedline.storage.fetching.spans import Requests, Span, new_pool
from feedline.storage.files import file_at
from feedline.storage.network.urls import Access
from feedline.testing import plain
from support import servers

http_only = pytest.mark.parametrize("served", ["http"], indirect=True)
CONTENT = random.Random(0).randbytes(1_000_000)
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


def remote_file(url, **options):
    return file_at(Access(options=options).url(url))


def read_apart(file, count=8):
    """Reads that many spans of a file as a batch would, too far apart to be merged, and checks them against CONTENT."""
    spans = [Span(file, number * 20_000, 100) for number in range(count)]
    with new_pool() as pool, Requests(spans, pool).arrived():
        assert [span.read() for span in spans] == [CONTENT[span.where :][:100] for span in spans]


def in_forks(count, work):
    """Runs `work` in that many forks at once."""
    forks = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(count)]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join(60)
        fork.kill()
    assert [fork.exitcode for fork in forks] == [0] * count
