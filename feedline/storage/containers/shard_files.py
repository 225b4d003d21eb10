"""Files whose labels are read long before their samples, so that a replacement must never go unnoticed."""

import zlib
from pathlib import Path

from feedline.errors import StorageError
from feedline.storage.containers.folder import status_of_file
from feedline.storage.files import File, LocalFile, file_at
from feedline.storage.network.urls import PathOrUrl

_SAMPLED_BYTES = 2**14


def shard_at(path: PathOrUrl) -> File:
    return _LocalShard(path) if isinstance(path, Path) else file_at(path)


class _LocalShard(LocalFile):
    """A local shard, which also notices a copy that has kept the size and the modification time."""

    def __init__(self, path: Path) -> None:
        self._status = status_of_file(path)
        super().__init__(path)
        self._samples = self._sampled()

    def check_unchanged(self) -> None:
        """The status time also changes with permissions and links, so it only gives reason to look."""
        status = self.path.stat()
        if (status.st_ctime_ns, status.st_mtime_ns, status.st_size) == self._usual():
            return
        super().check_unchanged()
        if status.st_ino != self._status.st_ino or self._sampled() != self._samples:
            raise StorageError(f"{self.path} changed while it was being read. Let its writer finish, then restart.")
        self._status = status

    def _usual(self) -> tuple[int, int, int]:
        return self._status.st_ctime_ns, self._status.st_mtime_ns, self._status.st_size

    def _sampled(self) -> int:
        """A checksum of its start, its middle and its end."""
        checksum = 0
        with open(self.path, "rb", buffering=0) as file:
            for start in (0, self.size // 2, max(self.size - _SAMPLED_BYTES, 0)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_SAMPLED_BYTES), checksum)
        return checksum
