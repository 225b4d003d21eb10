"""URLs, which stand wherever a path does, and the settings that storage is reached with."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from feedline.errors import ConfigError
from feedline.logins import split_login
from feedline.storage.cache.indexes import CacheDir, cache_root
from feedline.storage.cache.kept_bytes import KeptBytes
from feedline.storage.network.remote import Remote
from feedline.util.arguments import as_path, byte_count, is_url


@dataclass(frozen=True, order=True)
class Url:
    """What layouts use of a `Path`. It is no `PathLike`, so nothing opens it by mistake, and it never shows a key."""

    root: str
    """The scheme, and the host or bucket."""
    key: str
    remote: Remote = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.root}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "Url":
        return replace(self, key=posixpath.join(self.key, name).strip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return PurePosixPath(self.key).parts

    @property
    def parent(self) -> "Url":
        return replace(self, key=posixpath.dirname(self.key))

    @property
    def parents(self) -> list["Url"]:
        return [self.parent, *self.parent.parents] if self.key else []

    def relative_to(self, above: Any) -> PurePosixPath:
        return PurePosixPath(self.key).relative_to(above.key)

    def as_posix(self) -> str:
        return str(self)


PathOrUrl = Path | Url


@dataclass(kw_only=True, eq=False)
class Access:
    """A DataModule's settings for storage. They are in force while it opens a source, and what is opened keeps them."""

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cache_dir: CacheDir = None
    cache_limit: int = 0
    lends_keys: bool = False
    """Whether a URL that has been written out without its keys gets those of its server back."""
    _remotes: dict[tuple[str, ...], Remote] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, options: Any, cache_limit: Any) -> "Access":
        if not isinstance(options, Mapping | None):
            raise ConfigError(f"storage_options takes a dict of fsspec's options, but is a {type(options).__name__}.")
        outer = _access.get(None)
        if options is None and outer:  # made while another source is being opened
            return replace(outer)
        return cls(options=dict(options or {}), cache_limit=byte_count("cache_limit", cache_limit))

    @contextmanager
    def in_force(self, cache_dir: CacheDir) -> Iterator[None]:
        self.cache_dir, token = cache_dir, _access.set(self)
        try:
            yield
        finally:
            _access.reset(token)

    def url(self, text: str) -> Url:
        scheme, _, rest = text.partition("://")
        scheme = scheme.lower()
        user, rest, is_certain = split_login(scheme, rest)
        if not is_certain:
            raise ConfigError(
                f"It is not clear where the server's name starts in the URL that ends in {scheme}://{rest} (what may "
                "be a password is not shown). Write / ? # and @ in a password as %2F %3F %23 and %40, or give the keys "
                "in storage_options. In a web address's path, write @ as %40."
            )
        is_web = scheme in ("http", "https")
        rest, _, query = rest.partition("?") if is_web else (rest, "", "")
        host, _, key = (unquote(rest, errors="surrogateescape") if is_web else rest).partition("/")
        root, key = f"{scheme}://{host}", posixpath.normpath(f"/{key}").strip("/")
        if not (user or query) and self.lends_keys:
            user, query = next((known[1:] for known in self._remotes if known[0] == root), ("", ""))
        if (root, user, query) not in self._remotes:
            kept = KeptBytes(cache_root(self.cache_dir), f"{root}/{posixpath.dirname(key)}", self.cache_limit)
            self._remotes[root, user, query] = Remote(
                root, self.options, user, query, kept if kept.limit else None, self.cache_dir
            )
        remote = self._remotes[root, user, query]
        if query or "%" in rest:
            remote.client.note_spelling(f"{scheme}://{rest}")
        return Url(root, key, remote)


_access: ContextVar[Access] = ContextVar("access")


def current_access() -> Access:
    return _access.get(None) or Access()


def locate(source: Any) -> PathOrUrl:
    """A path or a URL as the user gave it, made independent of the working folder and the settings in force."""
    if isinstance(source, Url):
        return source
    if isinstance(source, str) and source.startswith("file://"):
        return as_path(source.removeprefix("file://"))
    return current_access().url(source) if is_url(source) else as_path(source)
