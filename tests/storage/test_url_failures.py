"""Servers that fail, and mistakes about them."""

import os
import pickle
import time
from pathlib import Path

import pytest

from feedline import ConfigError, DataError, StorageError
from feedline.datamodules import ImageDataModule, LMDBDataModule, SequenceDataModule
from support import corpora
from support.lmdbs import random_images, write_datums
from support.pictures import shard_members, tar_bytes, write_files, write_kind
from support.served import epoch, http_only, module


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
    patience = {"timeout": 0.1} if served.scheme == "http" else {"config_kwargs": {"read_timeout": 0.3}}
    options = served.options.get("storage_options", {}) | patience
    monkeypatch.setattr("feedline.storage.network.remote.MOST_SECONDS", 0.5)
    (data := module(served.url(write_kind("shards", served.folder)), storage_options=options)).setup()
    served.proxy.fault = lambda _: "stall"
    with pytest.raises(StorageError, match=r"s-0\d.tar: its reply stalled"):
        epoch(data)


@http_only
def test_a_server_that_ignores_ranges_serves_only_whole_files(served, monkeypatch):
    monkeypatch.setattr("feedline.storage.files._MOST_SMALL_BYTES", 100)
    shards, folder = write_kind("shards", served.folder), write_kind("class folders", served.folder / "folders")
    served.proxy.fault = lambda _: "no ranges"
    with pytest.raises(StorageError, match="s-08.tar: its server ignores ranges"):
        module(served.url(shards)).setup()
    assert epoch(module(served.url(folder))) == epoch(module(folder))


@pytest.mark.sampled(2)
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
def test_mistakes_about_a_server_are_named(served):
    source = served.url(corpora.write_corpus("LibriSpeech", served.folder))
    with pytest.raises(ConfigError, match="'headers'. takes a dict, but is a str"):
        SequenceDataModule(train=source, storage_options={"headers": "Bearer made-up"}).setup()
    served.proxy.fault = lambda path: 403 if path.endswith("/") else 404  # as without autoindex
    with pytest.raises(StorageError, match="index pages"):
        SequenceDataModule(train=source).setup()
