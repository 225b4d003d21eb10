"""Demonstrations at URLs."""

import gc
import random
import threading
from functools import partial

import h5py
import pytest

from feedline.datamodules import TrajectoryDataModule
from feedline.storage.containers.hdf5 import HDF5File
from feedline.storage.network import transfers
from feedline.testing import plain
from support.served import http_only, in_forks, remote_file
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


def read_hdf5_while_the_networks_thread_makes_garbage(url, local):
    def received(*given):
        if doomed and threading.current_thread().name == "feedline-network":
            cycle = [doomed.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(100_000)]  # which starts a collection
        return original(*given)

    file, original, doomed = remote_file(url), transfers.outcome_of_reply, [h5py.File(local)]
    transfers.outcome_of_reply = received
    assert HDF5File(file).read("action").tolist() == [1, 2]
    assert gc.isenabled() and not doomed


@http_only
def test_hdf5_is_read_although_another_thread_would_collect_an_object_of_h5pys(served):
    with h5py.File(served.folder / "a.h5", "w") as file:
        file["action"] = [1, 2]
    in_forks(
        1, partial(read_hdf5_while_the_networks_thread_makes_garbage, f"{served.root}/a.h5", served.folder / "a.h5")
    )
