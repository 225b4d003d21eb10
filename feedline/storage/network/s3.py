"""S3. botocore finds the keys, the region and the address, and makes every request that a `Signer` cannot."""

import asyncio
import base64
import difflib
import errno
import hashlib
import inspect
import math
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import unquote

from fsspec.asyn import sync

from feedline.errors import ConfigError, listed
from feedline.storage.entries import MOST_FILE_BYTES
from feedline.storage.fetching.spans import MOST_REQUESTS
from feedline.storage.network import messages
from feedline.storage.network.clients import FileSystemClient
from feedline.storage.network.exchanges import Exchange, together
from feedline.storage.network.messages import (
    HttpReply,
    Read,
    ServerRoute,
    VersionCheck,
    body_of,
    deadline,
    raise_for,
    too_large,
)
from feedline.storage.network.signing import Signer, escaped
from feedline.storage.network.sites import origin_of
from feedline.util.extras import import_extra

SECONDS_OF_A_SIGNER = 60.0
"""How long a signer is used, for keys that expire. botocore renews those at least ten minutes before they do."""
_FOR_BOTOCORE = (301, 302, 307, 308, 400, 401, 403)
"""The statuses that botocore handles. It follows a bucket to its region, renews keys, and has the words for what else
is wrong."""

_OF_FSSPEC = ("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache")

_sent: ContextVar[list[Any]] = ContextVar("sent")


class _Signing(NamedTuple):
    """Who makes a bucket's requests, and until when."""

    signer: Signer | None
    """The bucket's signer, or None if only botocore can make its requests."""
    ends: float


# By options and bucket. Forks inherit them, and so need no botocore until keys expire. They are never pickled.
_signings: dict[tuple[str, str], _Signing] = {}


class _SignatureRefusedError(Exception):
    """A signer's request is to be made again by botocore."""


class S3Client(FileSystemClient):
    """The client of one bucket."""

    reads_together = True

    def __init__(self, root: str, options: Mapping[str, Any], user: str) -> None:
        import_extra("pycurl", extra="s3")
        keys = dict(zip(("key", "secret"), map(unquote, user.split(":", 1)), strict=False)) if user else {}
        config = {
            "max_pool_connections": MOST_REQUESTS,
            "retries": {"total_max_attempts": 1},
            "connect_timeout": messages.SILENT_SECONDS,
            "read_timeout": messages.SILENT_SECONDS,
            **options.get("config_kwargs", {}),
        }
        super().__init__("s3", {"use_listings_cache": False, **options, **keys, "config_kwargs": config})
        self._root, self._versions = root, VersionCheck()

    def read(self, reads: Sequence[Read]) -> list[bytes | Exception]:
        first: list[bytes | Exception] = []
        if self._signing() is None:
            first, reads = self._by_botocore(reads[:1]), reads[1:]
        signing = self._signing()
        if signing is None or signing.signer is None:
            return first + self._by_botocore(reads)
        outcomes = together(self._by_signer(signing.signer, read) for read in reads)
        refused = [number for number, outcome in enumerate(outcomes) if isinstance(outcome, _SignatureRefusedError)]
        if refused:
            _signings.pop((self._token, self._root), None)
        for number, outcome in zip(refused, self._by_botocore([reads[number] for number in refused]), strict=True):
            outcomes[number] = outcome
        return first + outcomes

    def _signing(self) -> _Signing | None:
        signing = _signings.get((self._token, self._root))
        return signing if signing and time.monotonic() < signing.ends else None

    def _by_signer(self, signer: Signer, read: Read) -> Exchange[bytes]:
        if "?versionId=" in read.url or ":" in self._root.removeprefix("s3:"):  # s3fs reads more than a key from these
            raise _SignatureRefusedError
        reply = yield signer.request(read.url[len(self._root) + 1 :], read.span)
        if reply.status in _FOR_BOTOCORE:
            raise _SignatureRefusedError
        raise_for(reply)
        self._versions.check(reply.headers, read)
        content = body_of(reply)
        if read.span is None:
            _check_sum(reply.headers, content)
        return content

    def _by_botocore(self, reads: Sequence[Read]) -> list[bytes | Exception]:
        async def get_all() -> list[Any]:
            return await asyncio.gather(*(self._get(system, read) for read in reads), return_exceptions=True)

        if not reads:
            return []
        try:
            system = self.system
            silence = system.config_kwargs["read_timeout"] or messages.SILENT_SECONDS
            return sync(system.loop, get_all, timeout=deadline(sum(read.usual_size for read in reads), silence))
        except Exception as error:
            return [error] * len(reads)

    async def _get(self, system: Any, read: Read) -> bytes:
        """s3fs's `cat_file` does not tell which version it read, so this uses its coroutine for any request."""
        bucket, key, version = system.split_path(read.url)
        details = {"Range": f"bytes={read.span.start}-{read.span.stop - 1}"} if read.span else {}
        if version:
            details["VersionId"] = version
        await system.set_session()
        client = await system.get_s3(bucket)
        client.meta.events.register("before-send.s3.GetObject", _note_sent, unique_id="feedline")
        _sent.set([])
        reply = await system._call_s3("get_object", Bucket=bucket, Key=key, **details, **system.req_kw)
        try:
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
            raise_for(HttpReply(read.url, reply["ResponseMetadata"]["HTTPStatusCode"], "", headers, None))
            self._versions.check(headers, read)
            if int(headers.get("content-length", 0)) > MOST_FILE_BYTES:
                raise too_large()
            content = await reply["Body"].read()
        finally:
            reply["Body"].close()
        if self._signing() is None:
            _signings[self._token, self._root] = await _signing_like(system, client, _sent.get()[-1], key, read.span)
        return content

    def _connect(self) -> Any:
        _check_names(self._options)
        system = super()._connect()
        system.retries = 1  # `Remote` does the retrying
        return system


def _check_names(options: Mapping[str, Any]) -> None:
    """s3fs hands on those that it does not know, so that they would fail only in a request."""
    system = import_extra("s3fs", extra="s3").S3FileSystem
    session = import_extra("aiobotocore.session", extra="s3").AioSession
    config = import_extra("aiobotocore.config", extra="s3").AioConfig
    create_client = import_extra("botocore.session", extra="s3").Session.create_client
    for place, given, known in (
        ("storage_options", options, {*_arguments_of(system.__init__), *_arguments_of(session), *_OF_FSSPEC}),
        ("storage_options['client_kwargs']", options.get("client_kwargs", {}), _arguments_of(create_client)),
        (
            "storage_options['config_kwargs']",
            options["config_kwargs"],
            {*_arguments_of(config), *config.OPTION_DEFAULTS},
        ),
    ):
        unknown = [name for name in given if name not in known]
        if unknown:
            close = difflib.get_close_matches(str(unknown[0]), known, 1)
            fix = f"Did you mean {close[0]!r}?" if close else "Use the options of s3fs."
            raise ConfigError(f"{place} has {listed(map(repr, unknown))}, which S3 does not take. {fix}")


def _arguments_of(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters) - {"self", "kwargs"}


def _note_sent(request: Any, **_: Any) -> None:
    _sent.get([]).append(request)


async def _signing_like(system: Any, client: Any, request: Any, key: str, span: range | None) -> _Signing:
    """From a request of botocore's that has succeeded."""
    headers = {name.lower(): os.fsdecode(value) for name, value in request.headers.items()}
    credentials, expire = await _credentials_of(system) if "authorization" in headers else (None, False)
    route = _route_of(system, client, request.url)
    if route:
        signer = Signer(request.url.removesuffix(escaped(key)), headers, credentials, route)
        if signer.reproduces(key, span, request.url, headers):
            return _Signing(signer, time.monotonic() + SECONDS_OF_A_SIGNER if expire else math.inf)
    return _Signing(None, time.monotonic() + SECONDS_OF_A_SIGNER)


async def _credentials_of(system: Any) -> tuple[Any, bool]:
    """Those that botocore should have used, and whether they expire."""
    kinds, given = import_extra("botocore.credentials", extra="s3"), system.client_kwargs
    key, secret = system.key or given.get("aws_access_key_id"), system.secret or given.get("aws_secret_access_key")
    if key and secret:
        return kinds.ReadOnlyCredentials(key, secret, None), False  # a session's token is among the headers
    found = await system.session.get_credentials()
    if found is None:
        return None, False
    return await found.get_frozen_credentials(), isinstance(found, kinds.RefreshableCredentials)


def _route_of(system: Any, client: Any, url: str) -> ServerRoute | None:
    """The proxy and the authorities that botocore uses. None if it has been told more than a `ServerRoute` can hold."""
    config, origin = client.meta.config, origin_of(url)
    if config.proxies_config or {"connector_args", "http_session_cls"} & system.config_kwargs.keys():
        return None
    proxies = config.proxies
    if proxies is None:
        proxies = import_extra("botocore.utils", extra="s3").get_environ_proxies(client.meta.endpoint_url)
    verify = system.client_kwargs.get("verify")
    if verify is None:
        verify = system.session.get_config_variable("ca_bundle")
    if verify is None:
        verify = os.environ.get("REQUESTS_CA_BUNDLE", True)
    authorities = import_extra("botocore.httpsession", extra="s3").get_cert_path(verify)
    own = config.client_cert or ()
    return ServerRoute(
        origin,
        proxy=(proxies.get(origin.partition(":")[0]) or "").removeprefix("//"),
        no_proxy="",
        authorities=os.fspath(authorities) if authorities else False,
        certificate=(own,) if isinstance(own, str) else tuple(own),
        patience=config.read_timeout,
    )


def _check_sum(headers: Mapping[str, str], content: bytes) -> None:
    """The sums that botocore checks too. One with a dash is made of those of an upload's parts."""
    for name in ("crc32", "sha1", "sha256"):
        stated = headers.get(f"x-amz-checksum-{name}", "-")
        if "-" not in stated:
            found = zlib.crc32(content).to_bytes(4) if name == "crc32" else hashlib.new(name, content).digest()
            if base64.b64encode(found).decode() != stated:
                raise OSError(errno.EIO, "its reply does not match its checksum")
