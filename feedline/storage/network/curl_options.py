"""What libcurl is told of a route: its protocols, time limits, proxy and certificates."""

import math
import os
import ssl
from typing import Any

from feedline.storage.network.messages import (
    HttpRequest,
    ServerRoute,
)

_RECEIVED_AT_ONCE = 2**18


def prepare_handle(curl: Any, handle: Any, route: ServerRoute) -> None:
    """Sets all that is the same for each request by this route."""
    silence = math.ceil(route.silent_seconds)
    options = {
        curl.NOSIGNAL: True,
        curl.PROTOCOLS: curl.PROTO_HTTP | curl.PROTO_HTTPS,
        curl.HTTP_VERSION: curl.CURL_HTTP_VERSION_1_1,  # servers limit the rate of each connection
        curl.PATH_AS_IS: True,
        curl.USERAGENT: "feedline",
        curl.BUFFERSIZE: _RECEIVED_AT_ONCE,
        curl.CONNECTTIMEOUT: silence,
        curl.LOW_SPEED_LIMIT: 1,
        curl.LOW_SPEED_TIME: silence,
        curl.PROXY: route.proxy,
        curl.NETRC: curl.NETRC_OPTIONAL if route.uses_netrc else curl.NETRC_IGNORED,
    }
    if route.no_proxy is not None:
        options[curl.NOPROXY] = route.no_proxy
    options |= dict(zip((curl.SSLCERT, curl.SSLKEY), route.certificate, strict=False))
    options |= _trust_options(curl, route.authorities)
    handle.reset()
    for option, value in options.items():
        handle.setopt(option, value)


def request_target(request: HttpRequest) -> str:
    """What the request's first line names."""
    target = "/" + "".join(request.url.partition("#")[0].split("/", 3)[3:])
    tells_a_proxy = request.route.proxy and request.route.origin.startswith("http:")
    return request.route.origin + target if tells_a_proxy else target


def _trust_options(curl: Any, authorities: str | bytes | bool) -> dict[int, Any]:
    """The options that say whose certificates to accept."""
    if authorities is False:
        return {curl.SSL_VERIFYPEER: 0, curl.SSL_VERIFYHOST: 0}
    if isinstance(authorities, bytes):
        return {curl.CAINFO_BLOB: authorities, curl.PROXY_CAINFO_BLOB: authorities}
    file: str | None
    folder: str | None
    if isinstance(authorities, str):
        file, folder = (None, authorities) if os.path.isdir(authorities) else (authorities, None)
    else:
        file, folder, *_ = ssl.get_default_verify_paths()
        if file and "SSL_CERT_DIR" not in os.environ:  # with a folder, libcurl reads the file for each connection
            folder = None
    places = {curl.CAINFO: file, curl.PROXY_CAINFO: file, curl.CAPATH: folder, curl.PROXY_CAPATH: folder}
    return {option: os.fsencode(place) for option, place in places.items() if place}
