"""hf:// against a stand-in for the Hub, which `huggingface_hub` reads too."""

import pickle
from pathlib import Path

import pytest
from huggingface_hub import HfFileSystem, constants

from feedline import ConfigError, StorageError
from feedline.datamodules import SequenceDataModule, TrajectoryDataModule
from feedline.storage.containers.folder import entry_at
from feedline.storage.files import file_at
from feedline.storage.network.urls import Access
from support import corpora
from support.hub import NAME, Hub
from support.pictures import KINDS, shard_members, tar_bytes, write_files, write_kind
from support.served import CONTENT, epoch, in_forks, module, read_apart, remote_file
from support.trajectories import FORMATS

ROOT = f"hf://datasets/{NAME}"


@pytest.fixture
def named_hub(monkeypatch, tmp_path, quick_retries):
    """For clients that are given its endpoint."""
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with Hub() as hub:
        yield hub


@pytest.fixture
def hub(named_hub, monkeypatch):
    """The default endpoint, for our client alone: `huggingface_hub` made its files' addresses when it was imported."""
    monkeypatch.setattr(constants, "ENDPOINT", named_hub.site.url)
    return named_hub


def pushed(hub, source, folder):
    hub.push(folder)
    return str(source).replace(str(folder), ROOT)


@pytest.mark.parametrize("revision", ["", "@refs/convert/parquet", "@my%2Fbranch"])
@pytest.mark.sampled(3)
def test_the_hubs_own_client_sees_the_same_files(named_hub, revision, tmp_path):
    hub = named_hub
    files = {"README.md": b"a card", "a b/é#1.tar": CONTENT, "a b/c/d.png": b"1", "a b.txt": b"2", "a b0": b"3"}
    hub.push(write_files(tmp_path / "other", {"other.txt": b"4"}))
    hub.push(write_files(tmp_path / "set", files), revision[1:].replace("%2F", "/") or "main")
    hub.page_size = 3
    theirs, root = HfFileSystem(skip_instance_cache=True, **hub.options), ROOT + revision
    expected = {path.removeprefix(root[5:] + "/"): theirs.cat_file(path) for path in theirs.find(root)}
    folder = entry_at(Access(options=hub.options).url(root))
    assert {file.name_below(folder): file.read() for file in folder.files()} == expected == files
    assert (folder / "README.md").start(4) == b"a ca" and not (folder / "a").exists
    read_apart(remote_file(f"{root}/a b/é#1.tar", **hub.options))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "Arrow"])
@pytest.mark.sampled(5)
def test_pictures_equal_the_local_ones(hub, kind, tmp_path):
    source = write_kind(kind, tmp_path)
    assert epoch(module(pushed(hub, source, tmp_path))) == epoch(module(source))
    assert (hub.calls("revision"), hub.calls("tree")) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*corpora.LAYOUTS, *FORMATS])
def test_speech_and_demonstrations_equal_the_local_ones(hub, layout, tmp_path):
    if layout in FORMATS:
        kind, source = TrajectoryDataModule, FORMATS[layout](tmp_path)[0]
    else:
        kind, source = SequenceDataModule, corpora.write_corpus(layout, tmp_path)
    assert epoch(kind(train=pushed(hub, source, tmp_path), pack=False)) == epoch(kind(train=source, pack=False))
    assert (hub.calls("revision"), hub.calls("tree")) == (1, 1)


def test_an_epoch_fetches_its_samples_alone_and_asks_the_hub_nothing(hub, tmp_path):
    members = shard_members(range(30))
    members |= {name: each + bytes(50_000) for name, each in members.items() if "png" in name}
    write_files(tmp_path, {"a.tar": tar_bytes(members), "b.tar": tar_bytes(members)})
    url = pushed(hub, tmp_path / "*.tar", tmp_path)
    data = module(url, num_workers=2)
    data.setup()
    assert len(hub.site.log) == 4  # the revision, the list and two links
    hub.cdn.sent.clear()
    assert len(epoch(data)) == 15
    assert len(hub.site.log) == 4 and sum(hub.cdn.sent) < 1.1 * 2 * sum(map(len, members.values()))
    data.teardown()
    module(url).setup()
    assert (hub.calls("revision"), hub.calls("tree")) == (2, 1)


@pytest.mark.slow
def test_a_run_keeps_to_its_commit_and_forks_renew_a_link_once(hub, tmp_path):
    hub.push(write_files(tmp_path / "old", {"a": CONTENT}))
    file = remote_file(f"{ROOT}/a")
    read_apart(file)
    assert hub.calls("resolve") == 1
    hub.push(write_files(tmp_path / "new", {"a": CONTENT[::-1]}))
    hub.signature += 1
    in_forks(4, lambda: read_apart(file))
    assert 2 <= hub.calls("resolve") <= 3  # two may claim it in the same instant
    read_apart(pickle.loads(pickle.dumps(file)))
    assert remote_file(f"{ROOT}/a").read(0, 9) == CONTENT[::-1][:9]


@pytest.mark.slow
def test_a_rate_limit_is_waited_out_in_the_middle_of_a_listing_and_by_16_forks(hub, tmp_path):
    hub.push(write_files(tmp_path, {str(number): CONTENT for number in range(5)}))
    hub.page_size, hub.quota = 1, 4
    access = Access()
    files = [file_at(access.url(f"{ROOT}/{number}")) for number in range(5)]
    assert (hub.calls("tree"), hub.refused) == (5, 0)
    in_forks(16, lambda: [read_apart(file) for file in files])
    assert hub.calls("resolve") <= 10


def test_the_token_reaches_the_hub_and_nothing_else(hub, tmp_path, monkeypatch):
    source = write_kind("shards", tmp_path)
    url, hub.token = pushed(hub, source, tmp_path), "hf_hush"
    with pytest.raises(StorageError, match="no such repository.*HF_TOKEN"):
        module(url).setup()
    hub.is_gated = True
    with pytest.raises(StorageError, match="is gated"):
        module(url).setup()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    data = module(url, cache_dir="cache", cache_limit="1MB")
    assert epoch(data) == epoch(module(source))
    assert not any("authorization" in asked.headers for asked in hub.cdn.log)
    assert not any(b"hush" in file.read_bytes() for file in Path("cache").rglob("*") if file.is_file())
    assert b"hush" not in pickle.dumps(data.dataset("train"))


def test_mistakes_are_named(hub, tmp_path, monkeypatch):
    hub.push(write_files(tmp_path, {"a": b"1"}))
    causes = {
        f"{ROOT}@v9/a": "no such revision",
        f"hf://{NAME}/a": "hf://datasets/",
        "hf://datasets/a": "no repository",
    }
    for url, cause in causes.items():
        with pytest.raises(StorageError, match=cause):
            remote_file(url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        remote_file(f"{ROOT}/a")


def test_params_go_with_each_request_to_the_hub(hub, tmp_path):
    def without_params(asked):
        return answer(asked._replace(target=asked.target.removesuffix("gate=1").rstrip("?&")))

    hub.push(write_files(tmp_path / "set", {"a.tar": CONTENT}))
    answer, hub.site.answer = hub.site.answer, without_params
    read_apart(remote_file(f"{ROOT}/a.tar", params={"gate": 1}))
    assert len(hub.site.log) >= 3 and all(asked.target.endswith("gate=1") for asked in hub.site.log)
