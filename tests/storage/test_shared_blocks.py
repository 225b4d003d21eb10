"""Blocks that forked processes share."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from feedline.storage.fetching.blocks import ArchiveBlocks, BlockCache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares them")

PART = 2**15


def part_of(block, number):
    return bytes([block, number]) * (PART // 2)


def load(block):
    with open("loads", "a") as notes:
        notes.write(f"{block}\n")
    return [part_of(block, number) for number in range(16)]


def loads():
    return sorted(map(int, Path("loads").read_text().split()))


def check(cache, block, number):
    assert cache.part(block, number, partial(load, block), 16 * PART) == part_of(block, number)


def forked(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def succeed(*processes):
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def held_by(cache):
    return os.fstat(cache._shared._file).st_blocks * 512


def test_processes_and_their_threads_load_each_block_once():
    def work(number):
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(
                    lambda block: check(cache, block, number), np.random.default_rng(number).permutation(20).tolist()
                )
            )

    cache = BlockCache(at_once=2)
    succeed(*(forked(work, number) for number in range(4)))
    check(cache, 0, 9)
    assert loads() == list(range(20))


def test_one_who_lags_finds_its_parts_although_the_others_have_moved_on():
    cache = BlockCache(5 * 16 * PART + 2**14)
    for blocks, numbers in [(range(4), range(12)), (range(4, 8), range(4)), (range(4), range(12, 16))]:
        for block in blocks:
            for number in numbers:
                check(cache, block, number)
                assert held_by(cache) <= cache.most_bytes + 2**16
    assert loads() == list(range(8))
    check(cache, 0, 0)
    assert loads() == [0, *range(8)]


def test_a_loader_that_is_killed_neither_hangs_nor_misleads_the_others():
    def half_loaded():
        yield b"wrong"
        Path("loading").touch()
        time.sleep(60)

    cache = BlockCache(at_once=1)
    loader = forked(cache.part, 1, 0, half_loaded)
    while loader.is_alive() and not Path("loading").exists():
        time.sleep(0.01)
    waiting = [forked(check, cache, 1, 0), forked(check, cache, 2, 0)]
    os.kill(loader.pid, signal.SIGKILL)
    succeed(*waiting)
    assert loads() == [1, 2]


@pytest.mark.slow
def test_kills_at_any_moment_leave_every_part_right():
    def work(seed, count):
        for block, number in np.random.default_rng(seed).integers(0, [6, 16], (count, 2)).tolist():
            check(cache, block, number)

    cache = BlockCache(3 * 16 * PART, at_once=2)
    for seed in range(40):
        workers = [forked(work, [seed, number], 10**5) for number in range(3)]
        time.sleep(0.05)
        for worker in workers:
            worker.kill()
            worker.join()
            assert worker.exitcode == -signal.SIGKILL
    work(0, 500)
    assert held_by(cache) <= 2 * cache.most_bytes


@pytest.mark.parametrize("is_shared", [True, False])
def test_any_value_comes_back_and_a_failure_is_not_kept(is_shared, monkeypatch):
    if not is_shared:
        monkeypatch.delattr(os, "memfd_create")
    cache, values = (
        pickle.loads(pickle.dumps(ArchiveBlocks(10))),
        [b"", None, {"path": "a"}, b"above the limit", "text"],
    )
    with pytest.raises(ZeroDivisionError):
        cache.part("key", 0, lambda: (1 / number for number in (1, 0)))
    assert [cache.part("key", number, lambda: values) for number in range(5)] == values
    assert cache.part("other", 0, lambda: [b"abcdef"], within=slice(2, 4)) == b"cd"
