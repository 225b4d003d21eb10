"""A folder at a URL as a storage."""

import os
from collections.abc import Iterable
from typing import Any, BinaryIO

from feedline.storage.base import Kind, Storage, check_size
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import Span
from feedline.storage.files import RemoteFile
from feedline.storage.network.messages import Read
from feedline.storage.network.remote import Remote
from feedline.storage.network.urls import Url


class RemoteFolder(Storage):
    """The files below a URL."""

    path: Url
    is_remote = True
    holds_members = False

    def keys(self) -> Iterable[bytes]:
        return [os.fsencode(file.key) for file in Entry.find(self, "").files()]

    def get(self, key: bytes) -> bytes:
        return self.path.remote.read_whole(self._url(key))

    @property
    def server(self) -> Remote | None:
        """The server, if it can be asked for many files together.

        With kept bytes, each file's version is asked for first, by a thread of its own.
        """
        remote = self.path.remote
        return remote if remote.client.reads_together and not remote.kept else None

    def request(self, where: bytes, size: int) -> Read:
        return Read(self.describe(where))

    def whole(self, key: bytes, most_bytes: float) -> bytes:
        content = Span(self, key).read()
        check_size(self.describe(key), len(content), most_bytes)
        return content

    def open(self, key: bytes) -> BinaryIO:
        return RemoteFile(self._url(key)).open(scanning=True)

    def open_at_random(self, key: bytes) -> BinaryIO:
        file = RemoteFile(self._url(key))
        return file.stretch(0, file.size)

    def size(self, key: bytes) -> int:
        return (self.stamp(key) or [0])[0]

    def stamp(self, key: bytes) -> list[Any]:
        """Empty for a folder, of which no server tells whether it has changed."""
        return self.path.remote.facts(self._url(key)).stamp or []

    def kind(self, key: bytes) -> Kind | None:
        return self.path.remote.facts(self._url(key)).kind

    def listing(self, folder: bytes) -> dict[bytes, Kind | None]:
        return {os.fsencode(name): kind for name, kind in self.path.remote.listing(self._url(folder)).items()}

    def identity(self, key: bytes) -> Url:
        return self._url(key)

    def describe(self, key: bytes) -> str:
        return str(self._url(key))

    def _url(self, key: bytes) -> Url:
        return self.path / os.fsdecode(key)
