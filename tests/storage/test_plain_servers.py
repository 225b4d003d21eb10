"""Web servers as people start them: with pages of their own, without ranges, or with a limit on requests."""

import random
import shutil
import tarfile
from collections import Counter

import pytest

from feedline import ConfigError, DataError, StorageError
from feedline.storage import entry_at
from feedline.storage.network.index_pages import names_in
from feedline.storage.network.urls import Access, locate
from feedline.storage.patterns import expand
from support import servers
from support.pictures import write_files, write_kind
from support.scripted import Scripted, ranged
from support.served import CONTENT, epoch, http_only, in_forks, module, needs, read_apart, remote_file

NAMES = ["a&b/<c> 'd'.png", 'a&b/e "é".png', "f/g.png"]


def names_at(url):
    folder = entry_at(locate(url))
    return sorted(file.name_below(folder) for file in folder.files())


@pytest.mark.parametrize("server", ["nginx", "python"])
@pytest.mark.parametrize(
    "page",
    [b"", b'<a href="a.png"><img src="a.png"></a>', b'<title>Index of /set/cat/</title><a href="a.png">a.png</a>'],
    ids=["empty", "gallery", "saved listing"],
)
def test_a_folders_own_page_is_no_listing(server, page, tmp_path):
    needs("nginx")
    root = write_files(tmp_path / "root", {"set/cat/a.png": b"a", "set/cat/b.png": b"b", "set/cat/index.html": page})
    with getattr(servers, server)(root, tmp_path) as url:
        for folder in ("set", "set/cat"):
            with pytest.raises(StorageError, match="set/cat: .*index.html.*Remove or rename"):
                names_at(f"{url}/{folder}")


def test_a_gallery_that_a_script_makes_is_no_listing():
    with pytest.raises(OSError, match="in place of a listing"):
        names_in(b'<a href="a.png"><img src="a.png"></a>', "http://127.0.0.1/cat/", may_be_stored=False)


@pytest.mark.parametrize("form", ["html", "json", "xml", "rclone"])
def test_generated_listings_give_every_name(form, tmp_path):
    needs("rclone" if form == "rclone" else "nginx")
    root = write_files(tmp_path / "root", {f"set/{name}": b"x" for name in NAMES})
    (root / "set" / "empty").mkdir()
    if form == "rclone":
        server = servers.rclone_http(root)
    else:
        server = servers.nginx(root, tmp_path, locations=f"autoindex_format {form};")
    with server as url:
        assert names_at(f"{url}/set") == NAMES


@pytest.mark.parametrize("sorting", ["?C=N&amp;O=A", "?sort=namedirfirst&order=desc"], ids=["fancyindex", "Caddy"])
def test_a_listing_under_any_heading_is_known_by_its_sorting_links(sorting):
    page = f'<title>Our data</title><a href="{sorting}">Name</a><a href="./abc.png">a..</a>'
    assert list(names_in(page.encode(), "http://127.0.0.1/cat/", may_be_stored=True)) == ["abc.png"]


@pytest.mark.parametrize("kind", ["zip", "Parquet", "compressed tar"])
def test_what_is_read_whole_needs_no_ranges(kind, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    if kind == "compressed tar":
        folder, source = write_kind("class folders", tmp_path / "loose"), root / "set.tar.gz"
        (folder / "noise.bin").write_bytes(random.Random(0).randbytes(5 * 2**20))
        with tarfile.open(source, "w:gz", compresslevel=1) as archive:
            archive.add(folder, ".")
    else:
        source = write_kind(kind, root)
    with servers.python(root, None) as url:
        assert epoch(module(str(source).replace(str(root), url))) == epoch(module(source))


def test_a_large_zip_without_ranges_is_not_called_damaged(tmp_path):
    folder = write_files(tmp_path / "loose", {"cat/a.png": random.Random(0).randbytes(2**21)})
    shutil.make_archive(tmp_path / "root" / "set", "zip", folder)
    with servers.python(tmp_path / "root", None) as url, pytest.raises(StorageError, match="ignores ranges"):
        module(f"{url}/set.zip").setup()


def test_brackets_in_a_folders_name_are_no_glob(served):
    write_files(served.folder, dict.fromkeys(["[x]/a.png", "x/b.png", "y/c.png"], b"x"))
    with Access(options=served.options.get("storage_options", {})).in_force(None):
        for root in (served.folder, served.root):
            for pattern, name in {"[x]": "[x]", "[x]/*.png": "a.png", "[y]/*.png": "c.png"}.items():
                assert [path.name for path in expand(f"{root}/{pattern}")] == [name]


@http_only
def test_a_question_mark_that_began_a_query_is_named(served):
    write_files(served.folder, {"s-1.tar": b"x"})
    with pytest.raises(DataError, match="begins the query: write %3F"):
        expand(f"{served.root}/s-?.tar")
    assert [path.name for path in expand(f"{served.root}/s-%3F.tar")] == ["s-1.tar"]
    assert [path.name for path in expand(f"{served.root}/s-1.tar?download")] == ["s-1.tar"]


@pytest.mark.parametrize("status", [503, pytest.param(429, marks=pytest.mark.slow)])
def test_workers_slow_to_a_servers_rate(status, tmp_path):
    needs("nginx")
    root, log = write_files(tmp_path / "root", {"a.bin": CONTENT}), tmp_path / "log"
    zone = "limit_req_zone $server_port zone=all:1m rate=100r/s; log_format bare $status;"
    limit = f"limit_req zone=all burst=10 nodelay; limit_req_status {status}; access_log {log} bare;"
    with servers.nginx(root, tmp_path, upstreams=zone, locations=limit) as url:
        file = remote_file(f"{url}/a.bin")
        in_forks(4, lambda: read_apart(file, 48))
    replies = Counter(log.read_text().split())
    assert 0 < replies[str(status)] < 2 * replies["206"]


def test_a_refusal_is_no_try_while_others_are_served(quick_retries):
    def answer(asked):
        if asked.headers["range"].startswith("bytes=0-99") and next(refusals, None):
            file.read(500, 1)
            return 503, {}, b""
        return ranged(asked, CONTENT)

    refusals = iter(range(1, 15))
    with Scripted(answer) as server:
        file = remote_file(f"{server.url}/a.bin")
        assert file.read(0, 100) == CONTENT[:100]
        server.answer = lambda _: (503, {}, b"")
        with pytest.raises(StorageError, match="in 1[23] tries. Its server is down or overloaded"):
            file.read(0, 100)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("http", {"verify": False}, "has 'verify'.*'ssl' says"),
        ("http", {"client_kwargs": {"header": {}}}, "has 'header'"),
        ("s3", {"endpoint_ulr": "x"}, "Did you mean 'endpoint_url'"),
        ("s3", {"client_kwargs": {"region": "x"}}, "Did you mean 'region_name'"),
        ("s3", {"config_kwargs": {"read_timout": 1}}, "Did you mean 'read_timeout'"),
    ],
)
def test_an_unknown_option_is_named(scheme, options, message):
    with Scripted(lambda _: (404, {}, b"")) as server, pytest.raises(ConfigError, match=message):
        if scheme == "s3":
            remote_file("s3://bucket/a.tar", **servers.s3_options(server.url) | options)
        else:
            remote_file(f"{server.url}/a.tar", **options)
