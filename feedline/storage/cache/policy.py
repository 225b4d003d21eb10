"""The `pack` argument: whether decoded data is kept in the cache folder."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from lightning.pytorch.utilities import rank_zero_info

from feedline.errors import amount
from feedline.storage.cache.indexes import CacheDir, cache_root
from feedline.storage.cache.packs import MOST_AUTO_PACKED_BYTES, Pack, Parsed, check_room, open_pack, pack_in_memory
from feedline.storage.columns import ColumnStorage
from feedline.storage.entries import Entry

PackMode = bool | Literal["auto"]


class Packing(NamedTuple):
    """A DataModule's policy. A pack changes the speed, and never a batch."""

    mode: PackMode
    cache_dir: CacheDir

    def wants(self, decoded_bytes: float) -> bool:
        return decoded_bytes <= MOST_AUTO_PACKED_BYTES if self.mode == "auto" else bool(self.mode)

    def columns(
        self, kind: str, options: Any, parse: Callable[[], Iterable[Parsed]], *, size: int, source: list[Any]
    ) -> ColumnStorage:
        """The columns of data that is always parsed whole. Without a pack they stay in memory."""
        return self.open(kind, [], options, parse, size=size, source=source) if self.mode else pack_in_memory(parse())

    def of_files(
        self, kind: str, files: Sequence[Entry], options: Any, parse: Callable[[], Iterable[Parsed]], source: list[Any]
    ) -> ColumnStorage:
        """The columns, where only parsing tells the size. `parse` shows its own progress, and calls `announce`."""
        if not self.mode:
            return pack_in_memory(parse())
        return open_pack(kind, files, options, parse, size=None, cache_dir=self.cache_dir, source=source, doing=None)

    def announce(self, size: float, origin: object) -> None:
        """Check for room, and say what is about to be written."""
        if self.mode:
            check_room(size, origin, self.cache_dir)
            kept = f"{amount(size)} decoded from {origin} in {cache_root(self.cache_dir)}"
            rank_zero_info(f"Feedline: keeping {kept}. pack=False keeps none.")

    def open(
        self,
        kind: str,
        files: Sequence[Entry],
        options: Any,
        parse: Callable[[], Iterable[Parsed]],
        *,
        size: int,
        source: list[Any],
        decoded_bytes: float = 0,
    ) -> Pack:
        """`open_pack`, which first checks for room and says what it writes, if `decoded_bytes` is known."""

        def announced() -> Iterable[Parsed]:
            if decoded_bytes:
                self.announce(decoded_bytes, source[0])
            return parse()

        return open_pack(kind, files, options, announced, size=size, cache_dir=self.cache_dir, source=source)
