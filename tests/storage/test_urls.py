"""Sources at URLs, served by nginx and by an S3 server."""

import contextvars
import gc
import os
import pickle
import random
import sys
import threading
import time
import traceback
from pathlib import Path
from unittest.mock import patch

import aiohttp
import fsspec
import numpy as np
import pytest
import wandb
import yaml

from feedline import ConfigError, DataError, StorageError
from feedline.cli import main
from feedline.datamodules import ImageDataModule, LMDBDataModule, SequenceDataModule
from feedline.logins import without_keys
from feedline.storage.cache.items import cache_items
from feedline.storage.fetching.pace import PACE
from feedline.storage.files import RemoteFile
from feedline.storage.network import clients
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support import corpora, servers, sources
from support.lmdbs import random_images, write_datums
from support.pictures import KINDS, class_files, encoded, picture, shard_members, tar_bytes, write_files, write_kind

http_only = pytest.mark.parametrize("served", ["http"], indirect=True)
RECIPE = {"random_resized_crop": True, "crop": 8, "resize": 8, "mirror": True, "batch_size": 4}


def module(source, **options):
    return ImageDataModule(train=source, **RECIPE | options)


def epoch(data):
    return plain(list(data.train_dataloader()))


def fail_a_fifth(served):
    draws = random.Random(0)
    served.proxy.fault = lambda _: draws.choice([500, 503, 429, "short", "drop"]) if draws.random() < 0.2 else None


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "Arrow"])
@pytest.mark.sampled(3)
def test_batches_equal_the_local_ones_with_a_fifth_of_the_requests_failing(served, kind):
    source = write_kind(kind, served.folder)
    fail_a_fifth(served)
    assert epoch(module(served.url(source), **served.options)) == epoch(module(source))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_local_run_resumes_from_the_url(served, shuffle):
    source = write_kind("shards", served.folder)
    trainer = quiet_trainer(max_steps=9, callbacks=[every_step("run")])
    trainer.fit(unbroken := Probe(), module(source, shuffle=shuffle))
    fail_a_fifth(served)
    data = module(served.url(source), shuffle=shuffle, **served.options)
    quiet_trainer(max_steps=9).fit(resumed := Probe(), data, ckpt_path="run/2.ckpt")
    assert resumed.trained == unbroken.trained[2:]


@pytest.mark.parametrize("kind", sources.KINDS)
def test_other_sources_of_files(served, kind):
    kind, _ = sources.write_source(kind, served.folder)
    assert epoch(kind(train=served.root, **served.options)) == epoch(kind(train=served.folder))


def test_globs_odd_names_and_paths_into_archives(served):
    names = ["a b/é 100%.png", "a b/x#1?.png", "c&d/[0]+.png"]
    write_files(served.folder, {f"set/{name}": encoded(picture(n)) for n, name in enumerate(names)})
    write_kind("zip", served.folder)
    for source in ("set", "set/*/*.png", "**/*1*.png", "set.zip/set"):
        assert epoch(module(f"{served.root}/{source}", **served.options)) == epoch(module(f"{served.folder}/{source}"))
    with pytest.raises(DataError, match=f"no file or folder at {served.root}/nothing"):
        module(f"{served.root}/nothing", **served.options).setup()


def test_any_of_fsspecs_file_systems(tmp_path):
    source, memory = write_kind("zip", tmp_path), fsspec.filesystem("memory")
    memory.put(str(tmp_path), root := f"memory://{tmp_path.name}", recursive=True)
    data = module(f"{root}/set.zip")
    assert epoch(data) == epoch(module(source)) == epoch(module(f"file://{source}"))
    memory.pipe(f"{root}/set.zip", source.read_bytes())
    with pytest.raises(StorageError, match="set.zip: it has been replaced"):
        epoch(data)


def uses_pythons_generator(image):
    return image.rotate(random.randrange(90))


@pytest.mark.sampled(2)
def test_worker_processes_and_pickles(served):
    source = write_kind("shards", served.folder)
    options = {"augment": uses_pythons_generator, "num_workers": 2}
    data = module(served.url(source), **options, **served.options)
    assert epoch(data) == epoch(module(source, **options))
    assert plain(pickle.loads(pickle.dumps(data.dataset("train")))[3]) == plain(data.dataset("train")[3])
    data.teardown()


def large_shard(served, count=60):
    members = {
        name: each + bytes(100_000) if "png" in name else each for name, each in shard_members(range(count)).items()
    }
    return write_files(served.folder, {"a.tar": tar_bytes(members), "b.tar": tar_bytes(members)}) / "{a,b}.tar"


def test_shards_are_scanned_once_and_never_copied(served, tmp_path):
    options = {"cache_dir": tmp_path / "cache", **served.options}
    module(url := served.url(large_shard(served, 200)), **options).setup()
    size, first = sum(file.stat().st_size for file in served.folder.iterdir()), served.bytes_sent()
    module(url, **options).setup()
    assert first < 1.4 * size and served.bytes_sent() - first < 0.3 * size  # 64 of the 400 samples are probed
    assert sum(file.stat().st_size for file in tmp_path.glob("cache/*")) < size / 100
    assert [(item.kind, item.source) for item in cache_items(tmp_path / "cache")] == [
        ("index", f"{served.root}/a.tar and 1 more shard(s)")
    ]


@pytest.mark.sampled(2)
def test_blocks_and_neighbours_take_few_requests(served):
    url, requests = served.url(large_shard(served)), {}
    for shuffle in (True, False, "blocks"):
        (data := module(url, shuffle=shuffle, batch_size=12, **served.options)).setup()
        served.proxy.log.clear()
        assert sorted(index for batch in data.train_dataloader() for index in batch["index"].tolist()) == [*range(120)]
        requests[shuffle] = len(served.proxy.log)
        assert served.bytes_sent() < 1.1 * 120 * 103_000
    assert requests[True] > 80 and (requests[False], requests["blocks"]) == (10, 4)


@pytest.mark.parametrize("kind", ["class folders", "zip", "shards", "Parquet"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (403, "access is denied"),
        (404, "it has vanished"),
        ("short", "cut short, in \\d+ tries"),
        (503, "in \\d+ tries"),
    ],
)
@pytest.mark.sampled(7)
def test_a_failure_after_setup_names_the_url_and_is_never_skipped(served, kind, fault, cause):
    url = served.url(write_kind(kind, served.folder))
    (data := module(url, **served.options)).setup()
    if kind == "Parquet":
        data = pickle.loads(pickle.dumps(data))  # without the row groups that setup has read
    served.proxy.fault = lambda _: fault
    with pytest.raises(StorageError, match=f"Cannot read {served.root}/.*{cause}"):
        epoch(data)
    served.proxy.fault = lambda path: fault if path.endswith(("07.png", ".zip", "09.tar", "1.parquet")) else None
    data = module(url, on_error="skip", **served.options)
    if kind == "shards" and cause == "it has vanished":  # only a pattern names it, so it is absent from the start
        with pytest.warns(UserWarning, match="Skipping 1 file"):
            data.setup()
    else:
        with pytest.raises(DataError, match=served.root):
            data.setup()


def test_a_stalled_reply_ends(served, monkeypatch):
    monkeypatch.setattr(clients, "SILENT_SECONDS", 0.1)
    monkeypatch.setattr("feedline.storage.network.remote.MOST_SECONDS", 0.5)
    (data := module(served.url(write_kind("shards", served.folder)), **served.options)).setup()
    served.proxy.fault = lambda _: "stall"
    with pytest.raises(StorageError, match=r"s-0\d.tar: its reply stalled"):
        epoch(data)


@http_only
def test_a_server_that_ignores_ranges_serves_only_whole_files(served):
    shards, folder = write_kind("shards", served.folder), write_kind("class folders", served.folder / "folders")
    served.proxy.fault = lambda _: "no ranges"
    with pytest.raises(StorageError, match="s-08.tar: its server ignores ranges"):
        module(served.url(shards)).setup()
    assert epoch(module(served.url(folder))) == epoch(module(folder))


@pytest.mark.parametrize("kind", ["class folders", "shards"])
def test_an_object_that_is_replaced_by_one_of_its_size(served, kind):
    source = write_kind(kind, served.folder)
    for file in (files := list(filter(Path.is_file, served.folder.rglob("*")))):
        os.utime(file, (1e9, 1e9))
    (data := module(served.url(source), **served.options)).setup()
    time.sleep(1.1)  # servers tell times in seconds
    files[0].write_bytes(files[0].read_bytes()[::-1])
    with pytest.raises(StorageError, match=f"{files[0].name}: it has been replaced"):
        epoch(data)


def test_what_must_be_mapped_says_how_to_fetch_it(served):
    database, arrow = write_datums(served.folder / "db", random_images(3)), write_kind("Arrow", served.folder)
    for kind, source in ((LMDBDataModule, database), (ImageDataModule, database), (ImageDataModule, arrow)):
        with pytest.raises(DataError, match=f"{served.root}.* cannot be read from its URL. Copy it"):
            kind(train=served.url(source), **served.options).setup()


@pytest.mark.parametrize("kind", ["class folders", "shards", "Parquet"])
@pytest.mark.sampled(5)
def test_kept_bytes_are_not_fetched_again_unless_they_are_damaged(served, kind, tmp_path):
    expected = epoch(module(source := write_kind(kind, served.folder)))

    def fetched():
        served.proxy.log.clear()
        data = module(served.url(source), cache_limit="1MB", cache_dir=tmp_path / "cache", **served.options)
        assert epoch(data) == expected
        files = [size for path, _, size in served.proxy.log if path.endswith((".png", ".tar", ".parquet")) and size > 1]
        # Each setup looks at the start of the first tar, to tell shards from a packed folder.
        return sum(files) - (served.folder / "s-08.tar").stat().st_size if kind == "shards" else sum(files)

    assert fetched() > 10_000 and fetched() == 0
    for file in tmp_path.glob("cache/remote-*/??/*"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert fetched() > 10_000 and fetched() == 0


@http_only
def test_kept_bytes_stay_within_the_limit_and_idle_sources_make_room(served, tmp_path):
    def run(name):
        write_files(served.folder / name, {name: each + bytes(9000) for name, each in class_files().items()})
        epoch(module(f"{served.root}/{name}/", cache_limit=100_000, cache_dir=tmp_path))
        kept = list(tmp_path.glob("remote-*/??/*"))
        assert 70_000 < sum(file.stat().st_size for file in kept) <= 100_000
        return {file.parents[1] for file in kept}

    first = run("a/set")
    gc.collect()
    assert not first & run("b/set")


@http_only
def test_requests_leave_nothing_of_their_source_in_the_event_loop(served):
    async def note(*_):
        seen.append([variable.name for variable in contextvars.copy_context()])

    seen, tracing = [], aiohttp.TraceConfig()
    tracing.on_request_start.append(note)
    options = {"client_kwargs": {"trace_configs": [tracing]}}
    epoch(module(served.url(write_kind("shards", served.folder)), storage_options=options))
    assert seen and not any(seen)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://me:p%40ss@host:80/a.tar?sig=x&y=z now", "see https://host:80/a.tar now"),
        ("s3://KEY:se/cret@bucket/a?.tar", "s3://bucket/a?.tar"),
        ("https://h/a.tar?s=1::https://h/b.tar?s=2", "https://h/a.tar::https://h/b.tar"),
        *((each, each) for each in ("http://host:8080/a@2x.png", "hf://datasets/a/b@main/c", "/data/a?b:c@d")),
    ],
)
def test_what_counts_as_a_key(text, expected):
    assert without_keys(text) == expected


@pytest.mark.parametrize("given_in", ["the URL", "storage_options"])
@pytest.mark.sampled(4)
def test_keys_reach_the_server_and_nothing_else(served, given_in, capfd, monkeypatch, tmp_path):
    url, options = served.url(write_kind("shards", served.folder)), served.options.get("storage_options", {})
    if served.scheme == "http" and given_in == "the URL":
        url = url.replace("://", f"://{servers.KEY}:{servers.SECRET}@") + f"?signature={servers.KEY}"
    elif served.scheme == "http":
        options = {"headers": {"Authorization": f"Bearer {servers.KEY}"}}
    elif given_in == "the URL":
        url = url.replace("://", f"://{options.pop('key')}:{options.pop('secret')}@")
    command = ["fit", "--config=digits", "--data=ImageDataModule", f"--data.train={url}", f"--data.val={url}"]
    command += [
        f"--data.test={url}",
        "--data.val_fraction=null",
        f"--data.storage_options={yaml.safe_dump(options, default_flow_style=True)}",
    ]
    command += [
        "--data.resize=8",
        "--data.cache_dir=cache",
        "--data.cache_limit=1MB",
        "--model.channels=3",
        "--data.mean=99",
        "--data.std=50",
        "--data.batch_size=4",
    ]
    command += ["--trainer.max_steps=2", "--trainer.accelerator=cpu"]
    monkeypatch.setattr(sys, "argv", ["feedline", *command])
    wandb.teardown()  # so that it reads the command line again
    assert (
        main(command) == 0
        and main(["inspect", url.replace("s-{08..09}", "s-08"), "--storage_options", yaml.safe_dump(options)]) == 0
    )
    assert all("Authorization" in headers for _, headers, _ in served.proxy.log)
    wandb.teardown()

    served.proxy.fault = lambda _: 403
    assert main(command) == 1
    wandb.finish()
    with pytest.raises(SystemExit):
        main([*command, f"--data.storage_options=[{servers.KEY}]"])
    with pytest.raises(StorageError) as caught:
        module(url, storage_options=options).setup()
    written = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert {".ckpt", ".yaml", ".wandb", ".npz"} <= {file.suffix for file in written}
    written["output"] = "".join([*capfd.readouterr(), *traceback.format_exception(caught.value)]).encode()
    assert [name for name, each in written.items() if servers.KEY.encode() in each or b"up/secret" in each] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_limit": "lots"}, "a text such as '50GB'"),
        ({"storage_options": "key=x"}, "takes a dict"),
        ({"train": "nowhere://a/b.tar"}, "fsspec cannot open nowhere://"),
        ({"train": "a.tar", "cache_dir": "s3://bucket/cache"}, "is a URL, where a local path is needed"),
    ],
)
def test_bad_arguments(options, message):
    write_files(Path(), {"a.tar": tar_bytes(shard_members(range(2)))})
    with pytest.raises(ConfigError, match=message):
        ImageDataModule(**options).setup()


@http_only
def test_the_first_batch_is_asked_for_at_once_however_quick_the_latest_reads_were(served):
    source, threads = write_kind("shards", served.folder), set()
    loader = module(served.url(source), num_workers=0, **served.options).train_dataloader()
    while PACE.is_slow():
        pass
    fetch = RemoteFile.fetch
    with patch.object(RemoteFile, "fetch", lambda *given: threads.add(threading.current_thread()) or fetch(*given)):
        next(iter(loader))
    assert threads
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("layout", corpora.LAYOUTS)
@pytest.mark.sampled(5)
def test_speech_equals_the_local_corpus_with_a_fifth_of_the_requests_failing(served, layout):
    source = corpora.write_corpus(layout, served.folder)
    fail_a_fifth(served)
    remote = SequenceDataModule(train=served.url(source), pack=False, **served.options)
    assert epoch(remote) == epoch(SequenceDataModule(train=source))


def test_a_segment_of_a_remote_recording_is_fetched_alone(served):
    samples = np.random.default_rng(0).integers(-9999, 9999, (8000 * 600, 1), np.int16)
    rows = [{"audio_filepath": served.url(served.folder / "long.wav"), "offset": 500, "duration": 1}]
    write_files(served.folder, {"long.wav": corpora.encoded(samples), "m.json": corpora.lines(rows)})
    data = SequenceDataModule(train=served.folder / "m.json", audio_root=served.root, pack=False, **served.options)
    assert np.array_equal(corpora.clips_of(corpora.whole(data))[0], samples[4_000_000:4_008_000])
    assert served.bytes_sent() < samples.nbytes / 8


@pytest.mark.parametrize("layout", ["LibriSpeech", "NeMo", "Kaldi", "shards", "Parquet"])
@pytest.mark.sampled(3)
def test_inspect_knows_remote_speech(served, layout, capsys):
    url = served.url(corpora.write_corpus(layout, served.folder))
    assert main(["inspect", url, "--storage_options", yaml.safe_dump(served.options.get("storage_options", {}))]) == 0
    assert "utterances: 16, " in capsys.readouterr().out


@http_only
def test_mistakes_about_a_server_are_named(served):
    source = served.url(corpora.write_corpus("LibriSpeech", served.folder))
    with pytest.raises(ConfigError, match="'headers'. takes a dict, but is a str"):
        SequenceDataModule(train=source, storage_options={"headers": "Bearer made-up"}).setup()
    served.proxy.fault = lambda path: 403 if path.endswith("/") else 404  # as without autoindex
    with pytest.raises(StorageError, match="index pages"):
        SequenceDataModule(train=source).setup()
