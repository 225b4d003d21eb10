"""Worker processes on their own: order, errors, memory and their end."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors

from feedline.errors import WorkerError
from feedline.kernels.memory import MemoryPool
from feedline.ragged import Ragged
from feedline.util.threads import map_in_caller
from feedline.workers import map_on_processes
from feedline.workers.pool import Pool
from support import children

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")

MEGABYTE = 2**20


def pool_of(function, size=2, **options):
    return closing(Pool(partial(map_in_caller, function), size, **options))


def filled(value, size=MEGABYTE):
    return MemoryPool().empty((size,), np.dtype(np.uint8)).fill_(value)


def shared_megabytes(process="self"):
    """In the workers' files that a process has open."""
    files = {}
    for link in Path(f"/proc/{process}/fd").iterdir():
        if link.exists() and "memfd:feedline " in os.readlink(link):
            files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values()) / MEGABYTE


@pytest.fixture
def no_earlier_memory():
    gc.collect()
    return shared_megabytes()


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_results_come_in_order_and_an_error_at_its_turn(workers):
    offset, results = 90, []
    with pytest.raises(ZeroDivisionError):
        results.extend(map_on_processes(lambda job: 1 / (job - offset), range(200), workers))
    assert results == [1 / (job - 90) for job in range(90)]


def test_loops_of_any_length_that_are_left_anywhere_give_their_own_results():
    def looking_ahead(jobs):
        waiting = list(islice(jobs, 2))
        for job in jobs:
            waiting.append(job)
            yield filled(waiting.pop(0), 2**16)
        yield from (filled(job, 2**16) for job in waiting)

    @settings(max_examples=40)
    @given(st.lists(st.integers(0, 255), max_size=30), st.integers(0, 35))
    def check(jobs, taken):
        with closing(pool.map(jobs)) as results:
            assert [result.unique().item() for result in islice(results, taken)] == jobs[:taken]

    with closing(Pool(looking_ahead, 3, foresight=2)) as pool:
        check()


def test_every_kind_of_value_arrives_as_it_was():
    large = torch.arange(4 * 3 * 64 * 64, dtype=torch.float32).reshape(4, 3, 64, 64)
    values = [
        large,
        large.contiguous(memory_format=torch.channels_last),
        large[1:, :, ::2],
        large[:1].expand(5, -1, -1, -1),
        large.to(torch.bfloat16),
        large > 7,
        torch.complex(large, large).conj(),
        torch.tensor(3),
        torch.empty(0, 4),
        torch.eye(3).to_sparse(),
        torch.ones(3, requires_grad=True),
        tv_tensors.Image(large),
        tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 9)),
    ]
    others = {"arrays": [large.numpy(), large.numpy().T, large.numpy()[::2]], "names": list(map(str, range(50_000)))}
    ragged = Ragged.from_sets([large[0, 0], large[1, 0, :5]])
    ((tensors, rest, sets),) = map_on_processes(lambda _: (values, others, ragged), [0], 1)
    for ours, theirs in zip(tensors, values, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert (type(ours), vars(ours), ours.requires_grad) == (type(theirs), vars(theirs), theirs.requires_grad)
    assert tensors[1].stride() == values[1].stride()
    assert all(map(np.array_equal, rest["arrays"], others["arrays"])) and rest["names"] == others["names"]
    assert torch.equal(sets.values, ragged.values) and sets.counts.tolist() == [64, 5]


def test_a_tensor_of_the_pool_is_not_copied_and_its_memory_is_used_again(no_earlier_memory):
    def build(job):
        tensor = filled(job)
        return tensor, place_in_file(tensor)

    def place_in_file(tensor):
        for line in Path("/proc/self/maps").read_text().splitlines():
            addresses, _, offset, _, inode, *_ = line.split()
            start, end = (int(each, 16) for each in addresses.split("-"))
            if start <= tensor.data_ptr() < end:
                return int(inode), int(offset, 16) + tensor.data_ptr() - start

    with pool_of(build) as pool:
        for job, (tensor, place) in enumerate(pool.map(range(100))):
            assert place == place_in_file(tensor) and tensor.unique().item() == job
        assert shared_megabytes() - no_earlier_memory <= 2 * 4


def test_kept_results_are_never_overwritten_and_keep_only_their_own_memory(no_earlier_memory):
    descriptors = len(os.listdir("/proc/self/fd"))
    with pool_of(filled) as pool:
        kept = [tensor[5:].numpy() for tensor in pool.map(range(150))]
        assert len(list(pool.map([255] * 20))) == 20
        assert [set(np.unique(view)) for view in kept] == [{job} for job in range(150)]
        assert len(os.listdir("/proc/self/fd")) < descriptors + 40
        del kept[1:]
        assert shared_megabytes() - no_earlier_memory < 100
    assert shared_megabytes() - no_earlier_memory == pytest.approx(1, abs=0.1) and not kept[0].any()


def test_what_a_worker_keeps_is_not_the_callers_to_change():
    kept = []

    def build(job):
        kept.append(kept[0] if kept else filled(7))
        return kept[0]

    with pool_of(build, 1) as pool:
        assert [tensor.add_(1).unique().item() for tensor in pool.map(range(9))] == [8] * 9


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_an_error_keeps_its_type_causes_and_traceback():
    def fail(job):
        raise NeedsTwo(1, 2) from FileNotFoundError(2, "gone", "a.jpg")

    with pytest.raises(NeedsTwo, match=r"^1 and 2$") as caught:
        list(map_on_processes(fail, [0], 1))
    cause = caught.value.__cause__
    assert (cause.errno, cause.filename) == (2, "a.jpg") and ", in fail\n" in str(cause.__cause__)


def test_a_result_that_does_not_pickle_is_an_error():
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        list(map_on_processes(lambda job: (each for each in [job]), [0], 1))


def test_warnings_reach_the_caller():
    with pytest.warns(FutureWarning, match="job 3"):
        list(map_on_processes(lambda job: warnings.warn(f"job {job}", FutureWarning, stacklevel=1), [3], 1))


@pytest.mark.parametrize("end", ["SIGKILL", "SIGBUS", "exit code 3"])
def test_a_worker_that_dies_is_named(end, tmp_path):
    def build(job):
        if job == 5 and end == "SIGBUS":
            signal.signal(signal.SIGBUS, signal.SIG_DFL)  # pytest would print a traceback
            mapped = np.memmap(tmp_path / "file", mode="w+", shape=MEGABYTE)
            os.truncate(tmp_path / "file", 0)
            return mapped.sum()
        if job == 5:
            os.kill(os.getpid(), signal.SIGKILL) if end == "SIGKILL" else os._exit(3)
        return job

    results = []
    with pool_of(build, describe="at job {}".format) as pool:
        with pytest.raises(WorkerError, match=rf"Worker 1 \(process \d+\) .* {end} while at job 5\."):
            results.extend(pool.map(range(9)))
        assert results == [0, 1, 2, 3, 4] and not pool.is_usable


def test_workers_outlast_a_signal_to_the_whole_job_and_end_with_their_pool():
    pool = Pool(partial(map_in_caller, lambda _: os.getpid()), 2)
    workers = set(pool.map(range(4)))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        for worker in workers:
            os.kill(worker, number)
    assert set(pool.map(range(4))) == workers and len(workers) == 2
    del pool
    assert not any(map(psutil.pid_exists, workers))


def stuck_workers():
    with pool_of(lambda job: os.getpid() if job < 2 else time.sleep(60)) as pool:
        results = pool.map(range(9))
        yield [next(results), next(results)]
        next(results)


def test_a_killed_parent_leaves_no_worker():
    parent, connection = children.start(stuck_workers)
    workers = list(map(psutil.Process, connection.recv()))
    parent.kill()
    deadline = time.monotonic() + 20
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def from_a_daemon():
    multiprocessing.current_process().daemon = True
    yield list(map_on_processes(abs, [-1, -2], 2))


def test_a_daemon_has_workers_too():
    assert children.results(from_a_daemon) == [[1, 2]]


def test_unseeded_draws_differ_between_workers():
    draws = map_on_processes(lambda _: (np.random.rand(), torch.rand(1).item()), range(4), 4)
    assert all(len(set(column)) == 4 for column in zip(*draws, strict=True))


def test_a_child_that_the_program_forks_keeps_the_batch_that_it_saw(no_earlier_memory):
    def look_later(tensor):
        theirs.recv()
        theirs.send(tensor.numpy().max())

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with pool_of(filled, 1) as pool:
        for job, tensor in enumerate(pool.map(range(60))):
            if job % 2:
                (child := context.Process(target=look_later if job == 1 else len, args=(tensor,))).start()
                child.join(0 if job == 1 else None)
        assert shared_megabytes() - no_earlier_memory <= 8
    ours.send("now")
    assert ours.recv() == 1


def test_workers_hold_no_pipe_or_lock_of_the_programs_and_read_at_their_own_positions(tmp_path):
    def read(start):
        file.seek(start)
        time.sleep(0.01)
        return file.read(1)[0]

    (tmp_path / "bytes").write_bytes(bytes(range(9)))
    reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with (tmp_path / "bytes").open("rb", buffering=0) as file, pool_of(read) as pool:
        with h5py.File(tmp_path / "written.h5", "w"):
            assert list(pool.map(range(9))) == list(range(9))
        reader.stdin.close()
        assert reader.wait(20) == 0
        h5py.File(tmp_path / "written.h5").close()


def test_what_a_worker_prints_is_not_lost(tmp_path, monkeypatch):
    with (tmp_path / "output").open("w") as output:
        monkeypatch.setattr(sys, "stdout", output)
        list(map_on_processes(print, ["said"], 1))
    assert (tmp_path / "output").read_text() == "said\n"


def test_a_long_silence_is_told(monkeypatch):
    monkeypatch.setattr("feedline.workers.pool._SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr("feedline.workers.pool._SILENT_SECONDS", 0)
    with pytest.warns(UserWarning, match=r"Worker 0 \(process \d+\) has given nothing"):
        list(map_on_processes(time.sleep, [0.2], 1))
