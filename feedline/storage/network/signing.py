"""Repeats a request that botocore has made to S3, for other objects and ranges, at a small part of its cost."""

import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from feedline.storage.network.messages import HttpRequest, ServerRoute

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=[^/]+/\d{8}/(?P<scope>[^,]+), SignedHeaders=(?P<names>[^,]+),"
)
_OF_ONE_REQUEST = ("authorization", "x-amz-date", "range", "amz-sdk-invocation-id", "amz-sdk-request")


class Signer:
    """Makes requests like a model, by Signature Version 4. It is to be used only if it `reproduces` that model.

    Args:
        url: The model's, up to the object's key.
        headers: The model's, by their names in lower case.
        credentials: Frozen ones of botocore's, or None for requests that are not signed.
    """

    def __init__(self, url: str, headers: Mapping[str, str], credentials: Any, route: ServerRoute) -> None:
        self._url, self._credentials, self._route = url, credentials, route
        self._path, self._payload = urlsplit(url).path, headers.get("x-amz-content-sha256", "")
        kept = {name: value for name, value in headers.items() if name not in _OF_ONE_REQUEST}
        kept["host"] = route.origin.partition("://")[2]
        self._lines = [f"{name}: {value}" for name, value in kept.items()] + ["Accept-Encoding: identity", "Accept:"]
        model = _AUTHORIZATION.match(headers.get("authorization", ""))
        self._scope = model["scope"] if model else None
        names = model["names"].split(";") if model else []
        self._signed = {name: " ".join(kept[name].split()) for name in names if name in kept}
        self._key_of_day = "", b""

    def reproduces(self, key: str, span: range | None, url: str, headers: Mapping[str, str]) -> bool:
        """Whether it gives botocore's request for this object, down to the signature."""
        if url != self._url + escaped(key):
            return False
        if "authorization" not in headers:
            return True
        if self._scope is None or self._credentials is None:
            return False
        return headers["authorization"] == self._authorization(escaped(key), span, headers.get("x-amz-date", ""))

    def request(self, key: str, span: range | None) -> HttpRequest:
        path, lines = escaped(key), self._lines
        if self._scope:
            moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            lines = [*lines, f"X-Amz-Date: {moment}", f"Authorization: {self._authorization(path, span, moment)}"]
        return HttpRequest(self._route, self._url + path, lines, span)

    def _authorization(self, path: str, span: range | None, moment: str) -> str:
        signed = self._signed | {"x-amz-date": moment}
        if span:
            signed["range"] = f"bytes={span.start}-{span.stop - 1}"
        ordered = sorted(signed)
        names, lines = ";".join(ordered), "".join([f"{name}:{signed[name]}\n" for name in ordered])
        request = f"GET\n{self._path}{path}\n\n{lines}\n{names}\n{self._payload}"
        scope = f"{moment[:8]}/{self._scope}"
        text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signature = hmac.digest(self._key_for(scope), text.encode(), "sha256").hex()
        credential = f"{self._credentials.access_key}/{scope}"
        return f"AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={names}, Signature={signature}"

    def _key_for(self, scope: str) -> bytes:
        known_scope, key = self._key_of_day
        if scope != known_scope:
            key = f"AWS4{self._credentials.secret_key}".encode()
            for part in scope.split("/"):
                key = hmac.digest(key, part.encode(), "sha256")
            self._key_of_day = scope, key
        return key


def escaped(key: str) -> str:
    return quote(key, safe="/~")
