"""HTTP as it is deployed: TLS, proxies, redirects, caches, encodings, rate limits and index pages."""

import base64
import gzip
import pickle
import ssl
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from feedline import ConfigError, StorageError
from feedline.storage.containers.folder import entry_at
from feedline.storage.fetching.spans import Requests, Span, new_pool
from feedline.storage.network.curl_outcomes import pauses
from feedline.storage.network.urls import locate
from support import servers
from support.pictures import shard_members, tar_bytes, write_files
from support.scripted import Scripted, private_authority, ranged
from support.served import CONTENT, epoch, in_forks, module, needs, read_apart, remote_file

pytestmark = pytest.mark.usefixtures("quick_retries")


def serve(asked):
    return ranged(asked, CONTENT)


@pytest.mark.parametrize("named_by", ["a path", "a context", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "no check"])
def test_a_private_authority_is_trusted_only_once_it_is_named(named_by, monkeypatch):
    authority, issued = private_authority(".")
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    choices = {"a path": authority, "a context": ssl.create_default_context(cafile=authority), "no check": False}
    with Scripted(serve, issued) as server:
        if named_by in choices:
            with pytest.raises(
                StorageError, match="a certificate is not accepted.*storage_options=..ssl.*SSL_CERT_FILE"
            ):
                remote_file(f"{server.url}/a")
            read_apart(remote_file(f"{server.url}/a", ssl=choices[named_by]))
            with pytest.raises(StorageError, match="a certificate is not accepted"):  # nor by an open connection
                remote_file(f"{server.url}/a")
        else:
            monkeypatch.setenv(named_by, authority)
            read_apart(remote_file(f"{server.url}/a"))


def test_nginx_with_tls_and_a_clients_certificate_serves_forks(tmp_path):
    needs("nginx")
    authority, issued = private_authority(tmp_path)
    settings = f"ssl_certificate {issued}; ssl_certificate_key {issued};"
    settings += f"ssl_client_certificate {authority}; ssl_verify_client on;"
    with servers.nginx(write_files(tmp_path / "root", {"a": CONTENT}), tmp_path, "", settings, tls=True) as url:
        with pytest.raises(StorageError, match="HTTP 400"):
            remote_file(f"{url}/a", ssl=authority)
        with pytest.raises(StorageError, match="a certificate is not accepted"):
            remote_file(f"{url.replace('127.0.0.1', 'localhost')}/a", ssl=authority, cert=issued)
        file = remote_file(f"{url}/a", ssl=authority, cert=issued)
        read_apart(file)
        in_forks(2, lambda: read_apart(file))
        read_apart(pickle.loads(pickle.dumps(file)))


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_the_environments_proxy_is_used_except_for_no_proxy(variable, monkeypatch):
    with Scripted(serve) as proxy, Scripted(serve) as server:
        monkeypatch.setenv(variable, proxy.url)
        read_apart(remote_file(f"{server.url}/a"))
        assert {asked.target for asked in proxy.log} == {f"{server.url}/a"} and not server.log
        for hosts in ("example.org,127.0.0.1", "127.0.0.0/8"):
            proxy.log.clear()
            monkeypatch.setenv("no_proxy", hosts)
            read_apart(remote_file(f"{server.url}/a"))
            assert not proxy.log


def test_a_tunnels_proxy_and_its_server_each_get_only_their_own_key(monkeypatch):
    def gate(asked):
        is_known = asked.headers.get("proxy-authorization") == "Basic " + base64.b64encode(b"me:hush").decode()
        return 200 if is_known else 407, {}, b""

    authority, issued = private_authority(".")
    with Scripted(gate) as proxy, Scripted(serve, issued) as server:
        with pytest.raises(StorageError, match="its proxy answers HTTP 407") as caught:
            remote_file(f"{server.url}/a", proxy=proxy.url.replace("://", "://me:wrong-hush@"))
        assert "hush" not in str(caught.value)
        monkeypatch.setenv("https_proxy", proxy.url.replace("://", "://me:hush@"))
        read_apart(remote_file(f"{server.url}/a", ssl=authority, headers={"X-Key": "1"}))
    assert {(asked.method, "x-key" in asked.headers) for asked in proxy.log} == {("CONNECT", False)}
    assert {(asked.headers["x-key"], "proxy-authorization" in asked.headers) for asked in server.log} == {("1", False)}


def test_keys_follow_a_redirect_only_within_their_origin():
    def redirect(asked):
        target = "/moved" if asked.target.startswith("/a") else f"{other.url}/b"
        return 302, {"Location": target, "Set-Cookie": "visit=hush; Path=/"}, b""

    options = {"headers": {"X-Api-Key": "hush"}, "client_kwargs": {"auth": ("me", "hush")}}
    with Scripted(serve) as other, Scripted(redirect) as own:
        read_apart(remote_file(f"{own.url}/a?sig=hush", params={"id": 1}, **options))
    login = "Basic " + base64.b64encode(b"me:hush").decode()
    assert {(asked.headers["x-api-key"], asked.headers["authorization"]) for asked in own.log} == {("hush", login)}
    assert {(asked.target, asked.headers.get("cookie")) for asked in own.log} == {
        ("/a?sig=hush&id=1", None),
        ("/moved", "visit=hush"),
    }
    assert "hush" not in repr(other.log) and login not in repr(other.log)


@pytest.mark.parametrize(("target", "cause"), [("/a", "more than 10 times"), ("file:///a", "no web address")])
def test_redirects_that_lead_nowhere(target, cause):
    with Scripted(lambda _: (302, {"Location": target}, b"")) as server, pytest.raises(StorageError, match=cause):
        remote_file(f"{server.url}/a")


def test_a_signed_link_is_followed_as_spelled_reused_and_renewed_once_for_all_forks():
    def signed():
        return f"/blob?name=filename%2A%3DUTF-8%27%27a&type=x%2Fy&Signature=hush~%7E{len(expiries)}"

    expiries = []
    with (
        Scripted(lambda asked: serve(asked) if asked.target == signed() else (403, {}, b"")) as cdn,
        Scripted(lambda _: (302, {"Location": cdn.url + signed()}, b"")) as server,
    ):
        file = remote_file(f"{server.url}/a")
        file.read(0, 8)
        server.log.clear()
        in_forks(2, lambda: read_apart(file))
        assert not server.log
        expiries.append(1)
        in_forks(4, lambda: read_apart(file))
        read_apart(file)
        assert 1 <= len(server.log) <= 2  # of 40 reads. Two may claim a link in the same instant.


def test_a_link_that_is_signed_for_one_range_still_gives_the_others():
    with (
        Scripted(lambda asked: serve(asked) if asked.target[1:] == asked.headers["range"] else (403, {}, b"")) as cdn,
        Scripted(lambda asked: (302, {"Location": f"{cdn.url}/{asked.headers['range']}"}, b"")) as server,
    ):
        file = remote_file(f"{server.url}/a")
        read_apart(file)
        read_apart(file)


@pytest.mark.parametrize("path", ["/refs%2Fconvert%2Fparquet/a%20b", "/a=1+%7e/b?sig=x%2Fy"])
def test_a_path_is_sent_as_it_was_written(path):
    with Scripted(serve) as server:
        read_apart(remote_file(server.url + path))
        entry_at(locate(server.url + path).parent / "c%2Fd")
    folder, (_, mark, query) = path.rpartition("/")[0], path.partition("?")
    assert {asked.target for asked in server.log} == {path, f"{folder}/c%252Fd{mark}{query}"}


@pytest.mark.parametrize("tells_age", [True, False])
def test_a_caches_old_date_makes_no_file_count_as_replaced(tells_age):
    def answer(asked):
        age, written = (3000, 9000) if asked.target == "/old" else (0, 1000)
        date, modified = (formatdate(time.time() - ago, usegmt=True) for ago in (age, written))
        return ranged(asked, b"1", Date=date, Last_Modified=modified, Age=age if tells_age else None)

    with Scripted(answer) as server:
        folder = locate(server.url)
        assert [entry_at(folder / name).read() for name in ("old", "new")] == [b"1", b"1"]


def test_content_encodings():
    packed = gzip.compress(b"a line\n" * 50)
    with Scripted(lambda asked: ranged(asked, packed, Content_Encoding="gzip")) as server:
        named, unnamed = (entry_at(locate(f"{server.url}/{name}")) for name in ("a.txt.gz", "a.txt"))
        assert named.read() == named.start(1000) == packed
        assert unnamed.read() == b"a line\n" * 50
        with pytest.raises(StorageError, match="sends it compressed"):
            unnamed.start(10)


@pytest.mark.parametrize("form", ["seconds", "a date"])
@pytest.mark.slow
def test_retry_after_holds_for_all_forks_and_uses_up_no_tries(form):
    def answer(asked):
        if asked.target == "/limited" and not asked_at:
            asked_at.append(time.monotonic())
            later = formatdate(1e9 + 1, usegmt=True)
            return 429, {"Retry-After": 1 if form == "seconds" else later, "Date": formatdate(1e9, usegmt=True)}, b""
        if asked_at:
            asked_at.append(time.monotonic())
        return serve(asked)

    def read_once_refused():
        while not pauses().get(server.url):
            time.sleep(0.01)
        read_apart(file)

    asked_at = []
    with Scripted(answer) as server:
        file = remote_file(f"{server.url}/a")
        refused = threading.Timer(0.2, remote_file, [f"{server.url}/limited"])
        refused.start()
        in_forks(2, read_once_refused)
        refused.join()
    assert len(asked_at) == 18 and min(asked_at[1:]) >= asked_at[0] + 1


def test_a_pause_of_hours_is_an_error_and_one_of_minutes_ends_with_its_loader():
    with Scripted(lambda _: (503, {"Retry-After": 7200}, b"")) as server:
        with pytest.raises(StorageError, match="asks to wait 7,200 s"):
            remote_file(f"{server.url}/a")
        pauses().put(server.url, b"", 0)
        server.answer = serve
        file, pool = remote_file(f"{server.url}/a"), new_pool()
        server.answer = lambda _: (429, {"Retry-After": 300}, b"")
        requests = Requests([Span(file, 0, 8)], pool)
        while not pauses().get(server.url):
            time.sleep(0.01)
        pool.shutdown(cancel_futures=True)
        pauses().put(server.url, b"", 0)  # for the next server on this port
    with requests.arrived(), pytest.raises(StorageError, match="limits requests"):
        file.read(0, 8)


@pytest.mark.parametrize("server", ["nginx", "apache2", "python"])
def test_index_pages_give_every_name(server, tmp_path):
    names = ["potter's_wheel/a&amp;b.png", 'a "b"/<é> 100%.png', "c:d/x#1?.png", "http/a%2Fb+c.png", "e/" + "n" * 90]
    root = write_files(tmp_path / "root", {f"my set/{name}": name.encode() for name in names})
    if server == "apache2" and not servers.program(server):
        pytest.skip("apache2 is not installed")
    needs("nginx")
    with getattr(servers, server)(root, tmp_path) as url:
        folder = entry_at(locate(f"{url}/my set"))
        assert {file.name_below(folder): file.read().decode() for file in folder.files()} == dict(
            zip(names, names, strict=True)
        )


@pytest.mark.slow
def test_nothing_kept_is_trusted_for_a_file_without_a_version():
    def run(numbers):
        shard = tar_bytes(shard_members(numbers))
        server.answer = lambda asked: ranged(asked, shard, ETag=None)
        local = write_files(Path(f"from{numbers[0]}"), {"a.tar": shard}) / "a.tar"
        assert epoch(module(f"{server.url}/a.tar", cache_dir="cache", cache_limit="1MB")) == epoch(module(local))
        return len(shard)

    with Scripted(None) as server:
        assert run(range(4)) == run(range(4, 8))
    assert not list(Path("cache").glob("remote-*/??"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"headers": {"X-Key": "hush\nX: 1"}}, "'x-key' holds a line break"),
        ({"client_kwargs": {"connector": object()}}, "only aiohttp understands"),
        ({"ssl": "absent.pem"}, "names no file"),
        ({"auth": "hush"}, r"\(name, password\)"),
    ],
)
def test_options_that_cannot_be_honoured(options, message):
    with Scripted(serve) as server, pytest.raises(ConfigError, match=message) as caught:
        remote_file(f"{server.url}/a", **options)
    assert "hush" not in str(caught.value)
