"""Replies that are not the file, renewals that fail, and options that must not go astray."""

import gzip
import ssl
import time
import tracemalloc

import pycurl
import pytest

from feedline import StorageError
from feedline.storage import limits
from feedline.storage.network import transfers
from feedline.storage.network.curl_outcomes import error_of_transfer
from feedline.storage.network.exchanges import together
from feedline.storage.network.messages import Read
from feedline.storage.network.sites import Site
from feedline.storage.network.urls import Access
from feedline.storage.network.web_options import WebOptions
from support.scripted import Scripted, private_authority, ranged
from support.served import CONTENT, read_apart, remote_file

pytestmark = pytest.mark.usefixtures("quick_retries")


def serve(asked):
    return ranged(asked, CONTENT)


def read_whole(address, **options):
    url = Access(options=options).url(address)
    return url.remote.read_whole(url)


@pytest.mark.parametrize("fault", [500, 403, "no reply"])
def test_reads_that_wait_for_a_link_share_one_failed_renewal(fault):
    def fail(_):
        if fault == "no reply":
            raise ConnectionError
        return fault, {}, b""

    def read_six():
        return together(site.get_span(f"{server.url}/a", range(n, n + 1), resolves_first=True) for n in range(6))

    with Scripted(fail) as server, Scripted(serve) as cdn:
        site = Site(server.url, WebOptions({}))
        outcomes = read_six()
        assert len(server.log) == 1
        if fault == "no reply":
            assert {type(outcome) for outcome in outcomes} == {OSError}
        else:
            assert [outcome.status for outcome in outcomes] == [fault] * 6
        server.answer = lambda _: (302, {"Location": f"{cdn.url}/b"}, b"")
        assert b"".join(reply.body for reply in read_six()) == CONTENT[:6] and len(server.log) == 2


def test_a_netrc_login_stays_with_the_urls_origin(monkeypatch, tmp_path):
    (tmp_path / ".netrc").write_text("default login me password madeup\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC", raising=False)
    with Scripted(serve) as other, Scripted(lambda _: (302, {"Location": f"{other.url}/b"}, b"")) as own:
        read_apart(remote_file(f"{own.url}/a", trust_env=True))
    assert all("authorization" in asked.headers for asked in own.log)
    assert not any("authorization" in asked.headers for asked in other.log)


def test_an_encoded_bomb_is_refused_by_its_ratio_and_takes_no_memory(monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 2**20)
    packed = gzip.compress(bytes(2**26))
    with Scripted(lambda _: (200, {"Content-Encoding": "gzip"}, packed)) as server:
        tracemalloc.start()
        try:
            with pytest.raises(StorageError, match=f"unpacks to more than {200 * len(packed):,} bytes"):
                read_whole(f"{server.url}/a.jpg")
            assert tracemalloc.get_traced_memory()[1] < 2**26
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    "said", ["Unsupported proxy scheme for 'htp://me:hush", "Bad 'me:a@hush@proxy'", "Bad http://me:a/hush@proxy"]
)
def test_libcurls_words_lose_a_proxys_login(said):
    assert "hush" not in str(error_of_transfer(pycurl, pycurl.Curl(), pycurl.E_COULDNT_CONNECT, said))


def test_a_list_in_params_repeats_its_field():
    with Scripted(serve) as server:
        remote_file(f"{server.url}/a", params={"a": ["1", "2"], "b": "xy"})
    assert server.log[0].target == "/a?a=1&a=2&b=xy"


def test_redirects_can_be_forbidden():
    with Scripted(serve) as other, Scripted(lambda _: (302, {"Location": f"{other.url}/b"}, b"")) as own:
        with pytest.raises(StorageError, match="allow_redirects is False"):
            remote_file(f"{own.url}/a", allow_redirects=False)
        assert not other.log


def test_a_server_that_misses_the_certificate_of_a_context_points_to_cert():
    authority, issued = private_authority(".")
    context = ssl.create_default_context(cafile=authority)
    context.load_cert_chain(issued)
    with Scripted(serve, issued) as server:
        server.context.load_verify_locations(authority)
        server.context.verify_mode = ssl.CERT_REQUIRED
        server.shutdown_request = lambda request: time.sleep(0.1) or request.close()  # a reset could hide the alert
        with pytest.raises(StorageError, match="'cert', as one in an SSLContext is not used"):
            remote_file(f"{server.url}/a", ssl=context)
        remote_file(f"{server.url}/a", ssl=context, cert=issued)


@pytest.mark.parametrize("status", [202, 203, 204])
def test_only_200_and_206_bring_the_file(status):
    with Scripted(lambda _: (status, {}, b"")) as server, pytest.raises(StorageError, match=f"HTTP {status}"):
        read_whole(f"{server.url}/a.jpg")


@pytest.mark.parametrize(("etag", "content"), [('"2"', b"new"), ('"1"', b"longer"), ('W/"1"', b"old")])
def test_a_whole_file_must_fit_the_stamp_that_it_would_be_kept_under(etag, content):
    with Scripted(lambda asked: ranged(asked, content, ETag=etag)) as server:
        url = Access().url(f"{server.url}/a")
        [outcome] = url.remote.read_all([Read(str(url), [3, "1"])])
    assert outcome == b"old" if content == b"old" else "it has been replaced" in str(outcome)


def test_a_sender_that_cannot_clean_up_leaves_nobody_waiting(monkeypatch):
    def fail_once(*_):
        monkeypatch.setattr(transfers._Sender, "_release", release)
        raise SystemExit

    release = transfers._Sender._release
    monkeypatch.setattr(transfers._Sender, "_release", fail_once)
    with Scripted(serve) as server:
        assert read_whole(f"{server.url}/a") == CONTENT and len(server.log) == 2
