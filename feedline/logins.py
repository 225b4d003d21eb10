"""Finding the user names, passwords and signed queries in URLs, also inside a sentence."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"(?<![a-z0-9+])[a-z][a-z0-9+]+://|(?:https?|s3):/", re.IGNORECASE)  # a `Path` keeps one slash
_WITHOUT_PORTS = ("s3", "gs", "gcs", "hf")
_SERVER = re.compile(
    r"""(?P<host>\[[0-9a-f:.]+\]|[\w{][\w.{},-]*)(?P<port>:\d{1,5})?(?=[/?#\s'"]|[:,;.)\]]*(?:\s|$))""",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"localhost|\d+(\.\d+){3}|\[.*")
_DOMAIN = re.compile(r".*\.[a-z]{2,}", re.IGNORECASE)
_FILE_NAME = re.compile(r".*\.(gz|xz|pt|h5|(?!(com|org|net|edu|gov)$)[a-z]\w{2,})", re.IGNORECASE)

# In a sentence, a query ends at a space or a closing quote, unless more of its fields follow.
_REST_OF_QUERY = r"""(?:.*&[\w.-]+=)?(?:(?!::)[^\s'"]|['"](?=[\w%&=]))*"""
_NAMED_QUERY = re.compile(r"\?[\w.-]+=" + _REST_OF_QUERY)
_ANY_QUERY = re.compile(r"""\?(?=[^\s'"])""" + _REST_OF_QUERY)
_SECRET_FIELD = re.compile(
    r"x-(amz|goog)-.*|.*(sig|signature|token|secret|pass|password|passwd|pwd|credentials?|auth|authorization|jwt|hmac"
    r"|key|key[_-]?id|key-pair-id)[_-]*",
    re.IGNORECASE,
)


class Login(NamedTuple):
    """What follows a URL's scheme, cut in two."""

    user: str
    """The name and the password, or nothing."""
    rest: str
    """The URL from the server on."""
    is_certain: bool = True
    """Whether the login's end is certain. If not, `user` is the most that could be meant."""


def split_login(scheme: str, text: str) -> Login:
    """`text` is what follows `scheme://`."""
    first_part = re.split(r"[/?#]", text, maxsplit=1)[0]
    if scheme == "file":
        return Login("", text)
    if ":" not in first_part:  # so there is no password
        user = re.split(r"\s", first_part, maxsplit=1)[0].rpartition("@")[0]
        return Login(user, text.removeprefix(f"{user}@"))
    servers = _possible_servers(scheme, text)
    if not servers:
        user, _, rest = text.rpartition("@")
        return Login(user, rest)
    likely = [server for server in servers if _is_surely_a_server(server)]
    if len(likely) == 1:
        servers = likely
    start = servers[-1].start()
    return Login(text[:start].removesuffix("@"), text[start:], is_certain=len(servers) == 1)


def without_keys(text: str) -> str:
    """A message or an argument without the user names, passwords and queries of the URLs in it."""
    before, urls = _urls_in(text)
    return before + "".join(scheme + _without_query(scheme, login.rest) for scheme, login in urls)


def without_secrets(text: str) -> str:
    """Like `without_keys`, but a query loses only the fields that sign or authorise. The others may choose the file."""
    before, urls = _urls_in(text)
    return before + "".join(scheme + _NAMED_QUERY.sub(_without_secret_fields, login.rest) for scheme, login in urls)


def _without_secret_fields(query: re.Match[str]) -> str:
    kept = [field for field in query[0].removeprefix("?").split("&") if not _is_secret(field)]
    return f"?{'&'.join(kept)}" if kept else ""


def _is_secret(field: str) -> bool:
    name, _, value = unquote(field).partition("=")
    return bool(_SECRET_FIELD.fullmatch(name)) or without_secrets(value) != value  # it may be a URL itself


def with_escaped_logins(text: str) -> str:
    """The same URLs, in which no character of a password can be taken for a pattern's."""
    escaped, urls = _urls_in(text)
    if not all(login.is_certain for _, login in urls):
        return text
    for scheme, login in urls:
        name, colon, password = login.user.partition(":")
        user = _escaped(name) + colon + _escaped(password)
        escaped += f"{scheme}{user}@{login.rest}" if user else scheme + login.rest
    return escaped


def _escaped(text: str) -> str:
    return quote(text, safe="%", errors="surrogateescape")


def _urls_in(text: str) -> tuple[str, list[tuple[str, Login]]]:
    """What comes before the first URL, and each one's scheme with all that follows up to the next."""
    schemes = list(_SCHEME.finditer(text))
    if not schemes:
        return text, []
    urls, scheme = [], schemes[0]
    for following in schemes[1:]:
        name, between = _name_of(scheme[0]), text[scheme.end() : following.start()]
        if _ends_a_url(name, between):
            urls.append((scheme[0], split_login(name, between)))
            scheme = following
    urls.append((scheme[0], split_login(_name_of(scheme[0]), text[scheme.end() :])))
    return text[: schemes[0].start()], urls


def _ends_a_url(scheme: str, text: str) -> bool:
    """Whether a scheme after this text starts another URL, and is no part of a password or a query."""
    if text.endswith("::") or re.search(r"""[\w/]['"]?, ['"]?$""", text):  # as in a list
        return True
    if re.fullmatch(r"[^/\s]*", text) or re.search(r"\?[\w.-]+=\S*$", text):
        return False
    if re.match(r"[^/\s]*:", text):
        return any(_has_path(each) or _is_surely_a_server(each) for each in _possible_servers(scheme, text))
    return True


def _name_of(scheme: str) -> str:
    return scheme.partition(":")[0].lower()


def _possible_servers(scheme: str, text: str) -> list[re.Match[str]]:
    """The server's name stands at the start, or after an `@`."""
    servers: list[re.Match[str]] = []
    for start in (0, *(at.end() for at in re.finditer("@", text))):
        server = _SERVER.match(text, start)
        if server is None:
            continue
        if start == 0 and (scheme in _WITHOUT_PORTS or not server["port"]):  # so the colon is a password's
            continue
        path = text[servers[-1].end() : start] if servers else ""
        if path.startswith("/") and _belongs_to_path(server, path):
            continue
        if servers and not re.match(r"[/?#]", path):
            servers.pop()  # only a path or a query can follow a server, so that was a part of the password
        servers.append(server)
    return servers


def _belongs_to_path(server: re.Match[str], path: str) -> bool:
    """Whether an `@` is part of the path, as in `/a@2x.png` or `/a.tar?mail=me@example.org`."""
    if server["port"] or _has_path(server):
        return False
    return bool(_FILE_NAME.fullmatch(server["host"].rstrip(".,")) or re.search(r"/.*\?[\w.-]+=", path))


def _has_path(server: re.Match[str]) -> bool:
    return server.string.startswith("/", server.end())


def _is_surely_a_server(server: re.Match[str]) -> bool:
    """Whether this can only be a server. At the start, `name:123` may as well be a user and part of a password."""
    has_own_port = server["port"] and server.start() > 0
    return bool(has_own_port or _ADDRESS.fullmatch(server["host"]) or _DOMAIN.fullmatch(server["host"]))


def _without_query(scheme: str, rest: str) -> str:
    """Outside the web, a bare `?` belongs to a glob."""
    query = _ANY_QUERY if _name_of(scheme) in ("http", "https") else _NAMED_QUERY
    return query.sub("", rest)
