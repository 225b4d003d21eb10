"""A shared, full or damaged kernel cache never stops a run. These also pin what we use of numba's cache classes."""

import importlib
import multiprocessing
import resource
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

SOURCE = """
from feedline.kernels.jit import jit

@jit
def total(values):
    return values.sum() * {}
"""
TYPES = [np.int16, np.int64, np.float32, np.float64]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Calls the kernel as a new process would. Returns its result, and whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_kernel.py").write_text(SOURCE.format(1))

    def run(dtype=np.int16):
        sys.modules.pop("own_kernel", None)
        kernel = importlib.import_module("own_kernel").total
        return kernel(np.arange(4, dtype=dtype)), bool(kernel.stats.cache_hits)

    return run


def files(folder):
    return sorted(path for path in (folder / "cache").rglob("*") if path.is_file())


def in_children(*jobs):
    children = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    return [child.exitcode for child in children]


def test_code_is_compiled_once_until_its_source_changes(run, tmp_path):
    assert [run(), run(), run(np.float32)] == [(6, False), (6, True), (6, False)]
    (tmp_path / "own_kernel.py").write_text(SOURCE.format(10))
    assert [run(), run()] == [(60, False), (60, True)] and len(files(tmp_path)) == 2


def test_jobs_that_save_at_the_same_moment_keep_their_own_code(run, monkeypatch):
    barrier, replace = multiprocessing.get_context("fork").Barrier(len(TYPES)), Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: (barrier.wait(50), replace(*paths)))
        assert in_children(*(lambda dtype=dtype: run(dtype) for dtype in TYPES)) == [0] * len(TYPES)
    assert list(map(run, TYPES)) == [(6, True)] * len(TYPES)


DAMAGE = {
    "emptied": lambda own, other: b"",
    "cut": lambda own, other: own[: len(own) // 2],
    "zeroed in the middle": lambda own, other: own[:2000] + bytes(500) + own[2500:],
    "swapped": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_code_is_compiled_again(run, tmp_path, damage):
    run(), run(np.float32)
    contents = [file.read_bytes() for file in files(tmp_path)]
    for file, own, other in zip(files(tmp_path), contents, reversed(contents), strict=True):
        file.write_bytes(DAMAGE[damage](own, other))
    assert [run(), run()] == [(6, False), (6, True)]


def test_a_file_that_can_be_neither_read_nor_replaced(run, tmp_path):
    run()
    (file,) = files(tmp_path)
    file.unlink()
    file.mkdir()
    assert run() == (6, False) and not files(tmp_path)


def test_a_full_disk(run, tmp_path):
    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))  # writes then fail, as they do on a full disk
        assert run() == (6, False)

    assert in_children(job) == [0] and not files(tmp_path)


def test_no_folder_to_write_to(run, tmp_path, monkeypatch):
    for name in ("cache", "__pycache__", "home"):
        (tmp_path / name).touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert [run(), run()] == [(6, False)] * 2
