import multiprocessing
import os
import pickle
import resource
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from feedline import ConfigError, DataError
from feedline.storage.cache.packs import open_pack
from feedline.storage.containers.folder import entry_at


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source.txt").write_text("2 0 -1 3")
    return tmp_path / "source.txt"


def pack(source, options=None, pause=lambda: None, cache="cache"):
    def parse():
        with (source.parent / "builds").open("a") as log:
            log.write("x")
        for count in map(int, source.read_text().split()):
            yield DataError("negative") if count < 0 else {"ones": np.full((count, 2), count, np.int16)}
            pause()

    return open_pack("test", [entry_at(source)], options, parse, size=4, cache_dir=source.parent / cache)


def contents(opened):
    return [opened.columns["ones"].of(sample)[:, 0].tolist() for sample in range(opened.size)], opened.damaged


def builds(source):
    return len((source.parent / "builds").read_text())


EXPECTED = [[2, 2], [], [], [3, 3, 3]], {2: "negative"}


def test_it_is_built_once_for_each_set_of_options(source):
    assert contents(pack(source)) == contents(pickle.loads(pickle.dumps(pack(source)))) == EXPECTED
    assert builds(source) == 1
    pack(source, options=2)
    assert builds(source) == 2


def test_a_changed_source_replaces_the_pack_and_spares_its_readers(source):
    old = pack(source)
    source.write_text("1 1 1 1")
    assert contents(pack(source)) == ([[1]] * 4, {}) and contents(old) == EXPECTED
    assert contents(pickle.loads(pickle.dumps(old))) == EXPECTED  # as a worker process that starts now would
    del old
    assert len([path for path in (source.parent / "cache").iterdir() if path.is_dir()]) == 1


@pytest.mark.parametrize("name", ["manifest.json", "ones.rows", "ones.offsets"])
@pytest.mark.parametrize("damage", ["removed", "cut", "changed"])
def test_a_damaged_pack_is_built_again(source, name, damage):
    pack(source)
    (file,) = (source.parent / "cache").glob(f"*/{name}")
    content, written = file.read_bytes(), file.stat().st_mtime_ns
    file.unlink()
    if damage != "removed":
        file.write_bytes(content[:5] if damage == "cut" else content.replace(b"\2", b"\7").replace(b": 4", b": 3"))
        os.utime(file, ns=(written, written))
    assert contents(pack(source)) == EXPECTED and builds(source) == 2


def in_children(*jobs):
    children = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join(30)
    return [child.exitcode for child in children]


def test_two_processes_build_it_once(source):
    def job():
        assert contents(pack(source, pause=lambda: time.sleep(0.05))) == EXPECTED

    assert in_children(job, job) == [0, 0] and builds(source) == 1


def test_a_killed_build_is_redone(source):
    assert in_children(lambda: pack(source, pause=lambda: os.kill(os.getpid(), signal.SIGKILL))) == [-signal.SIGKILL]
    assert contents(pack(source)) == EXPECTED and not list((source.parent / "cache").glob("*.draft"))


def test_an_unusable_cache_folder_is_named(source):
    with pytest.raises(ConfigError, match="source.txt.*cache_dir"):
        pack(source, cache="source.txt/cache")


def test_a_full_disk_is_named_and_leaves_nothing_behind(source):
    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))  # writes then fail, as they do on a full disk
        with pytest.raises(ConfigError, match="Cannot write a cache.*cache_dir"):
            pack(source)

    assert in_children(job) == [0] and not [path for path in (source.parent / "cache").iterdir() if path.is_dir()]
    assert contents(pack(source)) == EXPECTED


def test_a_read_only_cache_serves_its_packs_and_refuses_new_ones():
    def job():
        if os.getuid() == 0:  # who could write anyway
            os.setuid(65534)
        assert contents(pack(source)) == EXPECTED
        with pytest.raises(ConfigError, match="Permission denied.*cache_dir"):
            pack(source, options="new")

    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "source.txt")).write_text("2 0 -1 3")
        pack(source)
        Path(folder).chmod(0o755)
        Path(folder, "cache").chmod(0o555)
        assert in_children(job) == [0]
