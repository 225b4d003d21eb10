"""Remote bytes that are kept on a local disk."""

import gc

import pytest

from support.pictures import class_files, write_files, write_kind
from support.served import epoch, http_only, module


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
