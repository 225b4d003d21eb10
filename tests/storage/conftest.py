import os

import pytest

from feedline.storage.network import remote
from support import servers


def _needs(name):
    if not servers.program(name):
        (pytest.fail if os.environ.get("FEEDLINE_REQUIRE_SERVERS") else pytest.skip)(f"{name} is not installed")


@pytest.fixture(scope="session")
def served_root(tmp_path_factory):
    (root := tmp_path_factory.mktemp("served") / "bucket").mkdir()
    return root


@pytest.fixture(scope="session")
def http_server(served_root, tmp_path_factory):
    _needs("nginx")
    with servers.nginx(served_root.parent, tmp_path_factory.mktemp("nginx")) as url:
        yield url


@pytest.fixture(scope="session")
def s3_server(served_root):
    _needs("rclone")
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
def served(request, served_root, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0.001,) * len(remote.PAUSES))
    (folder := served_root / f"set{len(list(served_root.iterdir()))}").mkdir()
    with servers.Proxy(request.getfixturevalue(f"{request.param}_server")) as proxy:
        yield Served(request.param, folder, proxy)
