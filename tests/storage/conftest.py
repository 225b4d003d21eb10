import os
import socket

import pytest

from feedline.storage.network import remote
from support import servers
from support.served import needs


@pytest.fixture(autouse=True)
def only_loopback(isolated, monkeypatch):
    """Without the proxies, keys and endpoints of whoever runs the tests. Python's clients can find no other host."""

    def look_up(host, *others, **options):
        assert host == "127.0.0.1", f"a test would reach {host}"
        return getaddrinfo(host, *others, **options)

    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("HF_", "AWS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0.001,) * len(remote.PAUSES))


@pytest.fixture(scope="session")
def served_root(tmp_path_factory):
    (root := tmp_path_factory.mktemp("served") / "bucket").mkdir()
    return root


@pytest.fixture(scope="session")
def http_server(served_root, tmp_path_factory):
    needs("nginx")
    with servers.nginx(served_root.parent, tmp_path_factory.mktemp("nginx")) as url:
        yield url


@pytest.fixture(scope="session")
def s3_server(served_root):
    needs("rclone")
    with servers.s3(served_root.parent) as url:
        yield url


class Served:
    """A new folder, and the URL and options by which a server offers it through a proxy."""

    def __init__(self, scheme, folder, proxy):
        self.scheme, self.folder, self.proxy = scheme, folder, proxy
        self.root = f"{proxy.url if scheme == 'http' else 's3:/'}/bucket/{folder.name}"
        self.options = {"storage_options": servers.s3_options(proxy.url)} if scheme == "s3" else {}

    def url(self, path):
        return str(path).replace(str(self.folder), self.root)

    def bytes_sent(self):
        return sum(size for *_, size in self.proxy.log)


@pytest.fixture(params=["http", "s3"])
def served(request, served_root, quick_retries):
    (folder := served_root / f"set{len(list(served_root.iterdir()))}").mkdir()
    with servers.Proxy(request.getfixturevalue(f"{request.param}_server")) as proxy:
        yield Served(request.param, folder, proxy)
