"""Repositories on the Hugging Face Hub. Its own file system asks the Hub again for each read, and reads ahead."""

import json
import os
import re
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

import numpy as np

from feedline.errors import ConfigError
from feedline.storage.base import FILE, FOLDER, Kind
from feedline.storage.cache.indexes import CacheDir, Index, kept_index
from feedline.storage.network.clients import Client
from feedline.storage.network.exchanges import Exchange, alone, together
from feedline.storage.network.messages import (
    HttpReply,
    LastingError,
    Read,
    RemoteStatus,
    check_span,
    raise_for,
    stamp_in,
)
from feedline.storage.network.sites import Site
from feedline.storage.network.web import MOST_PAGE_BYTES, decoded_body
from feedline.storage.network.web_options import WebOptions
from feedline.util.extras import import_extra
from feedline.util.texts import FlatTexts

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|model|space)s(?:/|$))?+(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next')
_turns: dict[int, threading.Lock] = {}


class _Revision(NamedTuple):
    """A repository, and its branch, tag or commit."""

    kind: str
    name: str
    revision: str


class _Tree:
    """The files of one commit, in the order of their paths."""

    def __init__(self, commit: str, index: Index) -> None:
        self.commit = commit
        self._paths = FlatTexts.from_arrays(index, "paths")
        self._sizes, self._versions = index["sizes"], index["versions"]

    def facts(self, path: str) -> RemoteStatus:
        raw = os.fsencode(path)
        row = self._first_from(raw)
        if row < len(self._paths) and self._paths.raw(row) == raw:
            return RemoteStatus(FILE, [int(self._sizes[row]), self._versions[row].decode()])
        return RemoteStatus(FOLDER if not path or self._rows_below(raw) else None)

    def listing(self, folder: str) -> dict[str, Kind]:
        names: dict[str, Kind] = {}
        raw = os.fsencode(folder)
        for row in self._rows_below(raw):
            name, slash, _ = self._paths.raw(row).removeprefix(raw + b"/").partition(b"/")
            names[os.fsdecode(name)] = FOLDER if slash else FILE
        return names

    def _rows_below(self, folder: bytes) -> range:
        if not folder:
            return range(len(self._paths))
        return range(self._first_from(folder + b"/"), self._first_from(folder + b"0"))  # "0" follows "/"

    def _first_from(self, path: bytes) -> int:
        return bisect_left(range(len(self._paths)), path, key=self._paths.raw)


class HubClient(Client):
    """A revision is resolved once, so that a run reads one commit. Its files are listed once, and the list is kept."""

    def __init__(self, options: Mapping[str, Any], cache_dir: CacheDir) -> None:
        self._options, self._cache_dir = options, cache_dir
        self._trees: dict[_Revision, _Tree] = {}
        self._pages: dict[str, tuple[list[tuple[bytes, int, str]], str | None]] = {}
        """The files and the next page of each listing that has failed midway, as at the end of a rate limit."""
        self._connect()

    def facts(self, url: str) -> RemoteStatus:
        revision, path = _parts_of(url)
        return self._tree(revision).facts(path)

    def listing(self, url: str) -> dict[str, Kind]:
        revision, path = _parts_of(url)
        return self._tree(revision).listing(path)

    def read(self, reads: Sequence[Read]) -> list[bytes | Exception]:
        return together(map(self._read, reads))

    def _read(self, read: Read) -> Exchange[bytes]:
        revision, path = _parts_of(read.url)
        prefix = "" if revision.kind == "model" else f"{revision.kind}s/"
        commit = self._tree(revision).commit
        address = f"{self._endpoint}/{prefix}{revision.name}/resolve/{commit}/{quote(os.fsencode(path))}"
        address = self._site.options.with_query(address)
        if read.span and read.stamp:
            reply = yield from self._site.get_span(address, read.span, resolves_first=True)
            _raise_for(reply)
            check_span(reply.headers, read.span, read.stamp[0])
            if "content-range" in reply.headers and stamp_in(reply.headers)[0] != read.stamp[0]:
                raise LastingError("the Hub sends a file of another size than it lists. Check the endpoint")
        else:
            reply = yield from self._site.get(address)
            _raise_for(reply)
        return decoded_body(reply)

    def _tree(self, revision: _Revision) -> _Tree:
        if revision not in self._trees:
            with _turns.setdefault(os.getpid(), threading.Lock()):
                if revision not in self._trees:
                    self._trees[revision] = self._resolved(revision)
        return self._trees[revision]

    def _resolved(self, revision: _Revision) -> _Tree:
        repository = f"{self._endpoint}/api/{revision.kind}s/{revision.name}"
        commit = self._ask(f"{repository}/revision/{quote(revision.revision, safe='')}?expand=sha")[0]["sha"]
        listing = f"{repository}/tree/{commit}?recursive=true&expand=false"
        identity = [f"hf://{revision.kind}s/{revision.name}@{commit}"]
        index = kept_index("hub", identity, lambda: (self._listed(listing), True), lambda _: True, self._cache_dir)
        return _Tree(commit, index)

    def _listed(self, listing: str) -> Index:
        files, page = self._pages.get(listing, ([], listing))
        while page:
            entries, page = self._ask(page)
            files += [(each["path"].encode(), each["size"], each["oid"]) for each in entries if each["type"] == "file"]
            self._pages[listing] = files, page
        del self._pages[listing]
        files.sort()
        paths = FlatTexts.of_keys(path for path, _, _ in files)
        return {
            "paths": paths.joined,
            "paths_sizes": paths.sizes,
            "sizes": np.array([size for _, size, _ in files], np.int64),
            "versions": np.array([version for _, _, version in files], "S"),
        }

    def _ask(self, address: str) -> tuple[Any, str | None]:
        """The answer of the Hub's API, and the address of its next page."""
        reply = alone(self._site.get(self._site.options.with_query(address), most_bytes=MOST_PAGE_BYTES))
        if reply.headers.get("x-error-code") == "RevisionNotFound":
            raise LastingError("its repository has no such revision. Check what follows the @")
        if reply.status in (401, 404) and reply.headers.get("x-error-code") != "GatedRepo":
            raise LastingError(
                "the Hub shows no such repository. Check its name, and that a data set's starts with hf://datasets/. "
                "If it is private, set a valid HF_TOKEN or run `hf auth login`"
            )
        _raise_for(reply)
        following = _NEXT_PAGE.search(reply.headers.get("link", ""))
        return json.loads(decoded_body(reply, MOST_PAGE_BYTES)), following and urljoin(reply.url, following[1])

    def _connect(self) -> None:
        """The endpoint and the token are those that `huggingface_hub` would use."""
        constants = import_extra("huggingface_hub.constants", extra="hf")
        if constants.HF_HUB_OFFLINE:
            raise ConfigError("hf:// needs the Hub, but HF_HUB_OFFLINE is set. Unset it, or give a local copy's path.")
        headers_for = import_extra("huggingface_hub.utils", extra="hf").build_hf_headers
        try:
            headers = headers_for(token=self._options.get("token"), library_name="feedline")
        except OSError:
            raise ConfigError("storage_options asks for a token of the Hub's. Run `hf auth login`.") from None
        self._endpoint = (self._options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        headers |= self._options.get("headers", {})
        others = {name: value for name, value in self._options.items() if name not in ("token", "endpoint")}
        self._site = Site(self._endpoint, WebOptions(others | {"headers": headers}))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_site"}  # which holds the login's token

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()


def _parts_of(url: str) -> tuple[_Revision, str]:
    found = _URL.fullmatch(url)
    if found is None:
        raise LastingError(
            "it names no repository. Write hf://datasets/OWNER/NAME, and then perhaps @REVISION and a path"
        )
    revision = _Revision(found["kind"] or "model", found["name"], unquote(found["revision"] or "main"))
    return revision, found["path"] or ""


def _raise_for(reply: HttpReply) -> None:
    if reply.headers.get("x-error-code") == "GatedRepo":
        raise LastingError(
            "its repository is gated. Accept its terms on its page, and set HF_TOKEN or run `hf auth login`"
        )
    raise_for(reply)
