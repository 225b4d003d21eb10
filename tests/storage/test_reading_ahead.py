"""Asking slow storage early and all at once, and leaving quick storage alone."""

import os
import resource
import sys
import threading
import time
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import DataError
from feedline.callbacks import SummarizeEvery
from feedline.datamodules import ImageDataModule, LMDBDataModule, PointCloudDataModule
from feedline.storage.containers import lmdb_file
from feedline.storage.containers.folder import Folder
from feedline.storage.fetching import pace, read_ahead, spans
from feedline.storage.files import LocalFile
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support import children, sources
from support.lmdbs import random_images, read_entries, write_datums, write_entries
from support.models import MemoryLogger
from support.pictures import KINDS, encoded, picture, write_files, write_kind
from support.shapes import write_modelnet

PNG = encoded(picture(0))


def act_slow(monkeypatch, slow):
    """The system's count of fetched blocks then always rises, or never."""
    monkeypatch.setattr(pace, "_blocks_read", count(step=10_000).__next__ if slow else lambda: 0)
    for _ in range(20):
        pace.PACE.is_slow()


@pytest.fixture
def opened(monkeypatch):
    """The threads that have opened a folder's files, each after `opened.delay` seconds."""

    class Opened(list):
        delay = 0

    def late(folder, key):
        threads.append(threading.current_thread().name)
        if threads.delay:
            time.sleep(threads.delay)
        return usual(folder, key)

    usual, threads = Folder.open, Opened()
    monkeypatch.setattr(Folder, "open", late)
    act_slow(monkeypatch, False)
    return threads


def many_files(root, **options):
    write_files(root, {f"{n % 2}/{n}.png": PNG for n in range(400)})
    return ImageDataModule(train=root, **{"batch_size": 4, "num_workers": 0} | options)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", [*KINDS, *sources.KINDS, "LMDB", "a pack"])
def test_it_changes_no_batch_and_leaves_no_thread(kind, tmp_path, monkeypatch):
    if kind in sources.KINDS:
        module, options = sources.write_source(kind, tmp_path)[0], {"train": tmp_path}
    elif kind == "LMDB":
        module, options = LMDBDataModule, {"train": write_datums(tmp_path / "db", random_images(20, (3, 90, 90)))}
    else:
        source = write_kind(kind.replace("a pack", "zip"), tmp_path)
        module, options = ImageDataModule, {"train": source, "resize": 9, "pack": kind == "a pack"}
    epochs = []
    for slow in (False, True):
        act_slow(monkeypatch, slow)
        data = module(**options, batch_size=2, val_fraction=0.3, num_workers=2)
        epochs.append(plain([*data.train_dataloader(), *data.val_dataloader(), next(iter(data.train_dataloader()))]))
    assert epochs[0] == epochs[1] and list(data.dataset("train").dataset.spans(np.arange(2)))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("feedline")]


def test_it_starts_when_reads_wait_reads_each_file_once_and_stops_again(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(pace, "_QUICK_SECONDS", 0.02)  # so that a busy machine does not pass for slow storage
    loader = many_files(tmp_path).train_dataloader()

    def threads_of_an_epoch():
        opened.clear()
        assert len(list(loader)) == 100 and len(opened) == 400
        return sum(name.startswith("feedline-read") for name in opened)

    assert threads_of_an_epoch() == 0
    opened.delay = 0.025
    assert threads_of_an_epoch() >= 380
    opened.delay = 0
    assert threads_of_an_epoch() <= 40


@pytest.mark.parametrize(("most_bytes", "batches_ahead"), [(2**28, 32), (21 * len(PNG), 5)])
def test_it_runs_ahead_as_far_as_its_bounds(tmp_path, opened, monkeypatch, most_bytes, batches_ahead):
    monkeypatch.setattr(read_ahead, "MOST_BYTES", most_bytes)
    (data := many_files(tmp_path)).setup()
    act_slow(monkeypatch, True)
    opened.clear()
    batches = iter(data.train_dataloader())
    assert len(list(islice(batches, 50))) == 50
    asked = data.dataset("train").read_ahead._asked
    assert len(asked) == batches_ahead
    batches.close()
    assert not asked and len(opened) <= 4 * (50 + batches_ahead)


@pytest.mark.parametrize(
    ("blocks", "idle_seconds", "is_slow"), [(8, 0, False), (0, 1, False), (8, 1, True), (2000, 0, True)]
)
def test_a_few_missing_pages_are_not_read_ahead_unless_they_take_long(blocks, idle_seconds, is_slow, monkeypatch):
    monkeypatch.setattr(pace, "_blocks_read", count(step=blocks).__next__)
    monkeypatch.setattr(pace, "_SECONDS_BETWEEN_LOOKS", -1)
    pace.PACE.start_afresh()
    for _ in range(20):
        pace.PACE.is_slow(256)
        pace.PACE.note_idle(idle_seconds)
    assert pace.PACE.was_slow == is_slow


def test_each_worker_reads_ahead_for_its_own_batches(tmp_path, monkeypatch):
    def noted(folder, key):
        with (tmp_path / "opened").open("a") as file:
            print(os.getpid(), threading.current_thread().name, file=file)
        return usual(folder, key)

    (data := many_files(tmp_path / "images", num_workers=2)).setup()
    usual = Folder.open
    monkeypatch.setattr(Folder, "open", noted)
    act_slow(monkeypatch, True)
    batches = iter(data.train_dataloader())
    assert len(list(islice(batches, 50))) == 50
    deadline = time.monotonic() + 20
    while len((tmp_path / "opened").read_text().splitlines()) < 4 * (50 + 32):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(list(batches)) == 50
    readers = [line.split() for line in (tmp_path / "opened").read_text().splitlines()]
    assert len(readers) == 400 and len({process for process, _ in readers}) == 3
    assert sum(thread.startswith(pace.READING_AHEAD) for _, thread in readers) >= 380


def test_an_error_waits_for_its_batch(tmp_path, monkeypatch):
    (data := many_files(tmp_path, shuffle=False)).setup()
    (tmp_path / data.field("train", "name")[201]).unlink()
    act_slow(monkeypatch, True)
    batches = iter(data.train_dataloader())
    assert len(list(islice(batches, 50))) == 50
    with pytest.raises(DataError, match="it has vanished"):
        next(batches)


@given(st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 30_000)), min_size=1, max_size=100))
def test_merged_requests_give_each_span_its_own_bytes(stretches):
    class File:
        at_once = 64
        merges, content, requests = True, np.random.default_rng(0).bytes(230_000), count()

        def fetch(self, where, size):
            next(self.requests)
            return self.content[where : where + size]

    wanted = [spans.Span(file, *each) for file in [File()] for each in stretches]
    with spans.new_pool() as pool, spans.Requests(wanted, pool).arrived():
        assert [span.read() for span in wanted] == [File.content[start:][:size] for start, size in stretches]
    assert next(File.requests) <= min(len(stretches), 13)


@pytest.mark.parametrize("stage", ["storage", "transforms"])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_summary_says_where_the_waiting_comes_from(tmp_path, opened, stage, workers, capsys):
    options = {"transform": lambda batch: time.sleep(0.1) or batch} if stage == "transforms" else {}
    (data := many_files(tmp_path, **options, num_workers=workers)).batch("train", [0, 1], augment=True)
    opened.delay, logger = 0.1 * (stage == "storage"), MemoryLogger()
    quiet_trainer(max_steps=2, logger=logger, callbacks=[SummarizeEvery(1)]).fit(Probe(), data)
    _, row = (row for _, row in logger.rows if "summary/passes" in row)
    parts = {each: row[f"summary/{each}_wait_share"] for each in ("storage", "decoding", "transforms")}
    assert sum(parts.values()) == pytest.approx(row["summary/data_wait_share"])
    assert max(parts, key=parts.get) == stage and f"% {stage}" in capsys.readouterr().out


def cold_costs(path):
    def cost(work):
        before = resource.getrusage(resource.RUSAGE_SELF)
        work()
        after = resource.getrusage(resource.RUSAGE_SELF)
        return 512 * (after.ru_inblock - before.ru_inblock), after.ru_majflt - before.ru_majflt

    list(LMDBDataModule(train=write_datums(path / "warm", random_images(4, (3, 100, 100)))).train_dataloader())
    with (path / "db/data.mdb").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    data = LMDBDataModule(train=path / "db")
    yield cost(data.setup)
    yield cost(lambda: list(data.train_dataloader()))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops a file's pages on request")
@pytest.mark.slow
def test_a_cold_lmdb_opens_unread_and_is_fetched_by_whole_records(tmp_path):
    write_datums(tmp_path / "db", random_images(1500, (3, 100, 100)))
    (opening, _), (reading, faults) = children.results(cold_costs, tmp_path)
    if reading < 20e6:
        pytest.skip("the temporary folder is in memory")
    assert opening < 0.1 * 1500 * 30_000 and faults < 2 * 1500  # a record has 8 pages, and 64 are probed


@pytest.mark.parametrize("value_bytes", [5, 5000])
def test_an_lmdbs_keys_are_kept_until_it_is_written_to(tmp_path, monkeypatch, value_bytes):
    draws = np.random.default_rng(0)
    keys = {draws.bytes(draws.integers(1, 60)) for _ in range(2500)}
    path = write_entries(tmp_path / "db", {key: draws.bytes(value_bytes) for key in keys})
    monkeypatch.setattr(lmdb_file, "is_settled", lambda _: True)
    expected, glances = read_entries(path), lmdb_file.open_lmdb(path).for_glances()
    assert {key: bytes(glances.get(key)) for key in glances.keys()} == expected  # noqa: SIM118
    del glances
    with monkeypatch.context() as patch:
        patch.setattr(lmdb_file, "checked_index", None)
        assert list(lmdb_file.open_lmdb(path).keys()) == sorted(keys)
    status, content = (file := path / "data.mdb").stat(), file.read_bytes()
    time.sleep(0.02)
    file.write_bytes(content[:8192] + bytes(len(content) - 8192))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(DataError, match="has a damaged index"):
        lmdb_file.open_lmdb(path)


def test_slow_reads_ahead_of_a_pack_do_not_keep_reading_ahead_on(tmp_path, monkeypatch):
    """They are slow whenever their threads wait for one another."""
    data = PointCloudDataModule(train=write_modelnet(tmp_path), points=8, batch_size=15, num_workers=0)
    data.setup()
    monkeypatch.setattr("feedline.storage.fetching.pace._QUICK_SECONDS", -1)
    monkeypatch.setattr("feedline.storage.fetching.pace._SLOW_READS_IN_A_ROW", 1)
    monkeypatch.setattr("feedline.storage.fetching.pace._blocks_read", lambda: 0)
    pace.PACE.note_waiting()
    for _ in range(30):
        list(data.train_dataloader())
    assert not pace.PACE.was_slow


@pytest.mark.parametrize("kind", ["class folders", "shards"])
def test_threads_that_wait_for_one_another_do_not_keep_reading_ahead_on(kind, tmp_path, monkeypatch):
    def clock():
        return next(ticks) * threading.current_thread().name.startswith("feedline-read")

    ticks, source = count(), write_kind(kind, tmp_path)
    (data := ImageDataModule(train=source, resize=9, batch_size=5, num_workers=0, pack=False)).setup()
    for module in ("files", "containers.folder"):
        monkeypatch.setattr(f"feedline.storage.{module}.time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(pace, "_SLOW_READS_IN_A_ROW", 1)
    act_slow(monkeypatch, False)
    data.batch("train", [0])
    pace.PACE.note_waiting()
    for _ in range(10):
        list(data.train_dataloader())
    assert not pace.PACE.was_slow


def test_slow_reads_of_different_shards_add_up(tmp_path, monkeypatch):
    write_files(tmp_path, {f"{n}.tar": b"shard" for n in range(8)})
    monkeypatch.setattr(pace, "_QUICK_SECONDS", -1)
    act_slow(monkeypatch, False)
    for path in tmp_path.iterdir():
        assert not pace.PACE.was_slow
        LocalFile(path).read(0, 5)
    assert pace.PACE.was_slow
