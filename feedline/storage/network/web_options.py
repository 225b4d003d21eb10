"""What `storage_options` and the environment say about reaching a web server. The names are those of aiohttp."""

import base64
import os
import re
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode
from urllib.request import getproxies, proxy_bypass

from feedline.errors import ConfigError, listed
from feedline.storage.network.messages import ServerRoute

_AIOHTTP_ONLY = ("get_client", "connector", "middlewares", "cookie_jar", "proxy_headers", "fingerprint")
_USUAL = ("headers", "cookies", "auth", "params", "proxy", "ssl", "cert", "timeout", "trust_env", "allow_redirects")
_ACCEPTED = {
    *(*_USUAL, *_AIOHTTP_ONLY, "client_kwargs", "proxy_auth", "ssl_context", "verify_ssl"),
    # These only tune fsspec or aiohttp.
    *("simple_links", "block_size", "same_scheme", "size_policy", "cache_type", "cache_options", "asynchronous"),
    *("loop", "encoded", "batch_size", "use_listings_cache", "listings_expiry_time", "max_paths"),
    *("skip_instance_cache", "raise_for_status", "read_bufsize", "auto_decompress", "max_redirects", "compress"),
    *("chunked", "expect100", "read_until_eof", "skip_auto_headers", "requote_redirect_url", "trace_configs"),
    *("max_line_size", "max_field_size", "connector_owner", "version", "read_timeout", "conn_timeout"),
    # These are for another source of the same DataModule, in a bucket.
    *("endpoint_url", "key", "secret", "profile", "anon", "requester_pays", "region_name", "config_kwargs"),
    "s3_additional_kwargs",
}
_AUTHORITY_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


class WebOptions:
    """`client_kwargs` may hold any of them too. Those that only tune fsspec or aiohttp have no effect."""

    def __init__(self, options: Mapping[str, Any], user: str = "", query: str = "") -> None:
        of_client = options.get("client_kwargs", {})
        given = {**of_client, **options}
        for name in _AIOHTTP_ONLY:
            if given.get(name):
                raise ConfigError(
                    f"storage_options has {name!r}, which only aiohttp understands. For a web server, use 'headers', "
                    "'auth', 'cookies', 'params', 'proxy', 'ssl' and 'cert'."
                )
        unknown = [name for name in given if name not in _ACCEPTED]
        if unknown:
            raise ConfigError(
                f"storage_options has {listed(map(repr, unknown))}, which a web server's URL does not take. It takes "
                f"{', '.join(map(repr, _USUAL))}. 'ssl' says whom to trust, and a token goes in 'headers'."
            )
        headers = {**of_client.get("headers", {}), **options.get("headers", {})}
        if given.get("cookies"):
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in dict(given["cookies"]).items())
        login = unquote(user) or _login_in(given.get("auth"))
        if login:
            headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        self.keys = header_lines(headers)
        """The headers that only the URL's own server gets."""
        fields = given.get("params") or ""
        if not isinstance(fields, str):
            fields = urlencode(fields, doseq=True)
        self._query = escaped_as_written("&".join(filter(None, [query, fields])))
        self.allows_redirects = bool(given.get("allow_redirects", True))
        self._proxy = _proxy_in(given)
        self._authorities = _authorities_in(given)
        own = given.get("cert") or ()
        self._certificate = tuple(map(_existing, [own] if isinstance(own, str | os.PathLike) else own))
        self._uses_netrc = bool(given.get("trust_env"))
        self._patience = _seconds_in(given.get("timeout"))
        self._routes: dict[str, ServerRoute] = {}

    def with_query(self, address: str) -> str:
        """The address with the URL's own query and `params`, unless a server has already put them there."""
        present = address.partition("?")[2]
        if not self._query or f"&{self._query}&" in f"&{present}&":
            return address
        return f"{address}{'&' if present else '?'}{self._query}"

    def route(self, origin: str, *, is_own: bool) -> ServerRoute:
        if origin not in self._routes:
            scheme, _, host = origin.partition("://")
            proxies = {} if proxy_bypass(host) else getproxies()
            self._routes[origin] = ServerRoute(
                origin,
                self._proxy or proxies.get(scheme) or proxies.get("all", ""),
                "" if self._proxy else None,
                self._authorities,
                patience=self._patience,
            )
        if is_own and (self._certificate or self._uses_netrc):
            return self._routes[origin]._replace(certificate=self._certificate, uses_netrc=self._uses_netrc)
        return self._routes[origin]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_routes": {}}  # another machine may have another proxy


def header_lines(headers: Mapping[str, Any]) -> list[str]:
    """The headers as lines.

    Of two names that differ only in case, the last counts. Encodings are never asked for, as ranges count bytes.
    """
    lines = {name.lower(): f"{name}: {value}".strip() for name, value in headers.items()}
    for name, line in lines.items():
        if not line.isascii() or "\r" in line or "\n" in line:
            raise ConfigError(f"The header {name!r} holds a line break, or a character outside ASCII. Remove that.")
    return list((lines | {"accept-encoding": "Accept-Encoding: identity"}).values())


def escaped_as_written(text: str) -> str:
    """The text with its escapes as they are, and new ones only for what no URL may hold."""
    text = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", text)
    return quote(text, "/%!$&'()*+,;=:@?[]", errors="surrogateescape")


def _login_in(auth: Any) -> str:
    """aiohttp's `BasicAuth` is a tuple too."""
    if auth is None:
        return ""
    if not isinstance(auth, list | tuple) or len(auth) < 2:
        raise ConfigError(f"storage_options takes a login as (name, password), but has a {type(auth).__name__}.")
    return f"{auth[0]}:{auth[1]}"


def _seconds_in(timeout: Any) -> float | None:
    """A number, or aiohttp's `ClientTimeout`."""
    if isinstance(timeout, int | float):
        return timeout
    return getattr(timeout, "sock_read", None) or getattr(timeout, "total", None)


def _proxy_in(given: Mapping[str, Any]) -> str:
    proxy, login = str(given.get("proxy") or ""), _login_in(given.get("proxy_auth"))
    if login:
        return proxy.replace("://", f"://{quote(login, safe=':')}@", 1)
    return proxy


def _authorities_in(given: Mapping[str, Any]) -> str | bytes | bool:
    chosen = given.get("ssl", given.get("ssl_context", given.get("verify_ssl")))
    if isinstance(chosen, ssl.SSLContext):
        if chosen.verify_mode == ssl.CERT_NONE:
            return False
        return "".join(map(ssl.DER_cert_to_PEM_cert, chosen.get_ca_certs(binary_form=True))).encode() or True
    if chosen is False:
        return False
    if chosen not in (None, True):
        return _existing(chosen)
    if os.environ.get("SSL_CERT_FILE"):  # which stands in for the system's own
        return True
    return next(filter(None, map(os.environ.get, _AUTHORITY_VARIABLES)), True)


def _existing(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.path.exists(os.path.expanduser(path)):
        raise ConfigError("storage_options' 'ssl' or 'cert' names no file. Give the path of a certificate in PEM.")
    return os.path.abspath(os.path.expanduser(path))
