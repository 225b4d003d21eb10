"""Where a buffer's fresh samples come from: the training stream, which `fresh=True` reads at two places."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from feedline.datamodule import DataModule
from feedline.dataset import Batch


class Streams:
    """The DataModule's cursor follows the batches that are shown, if any are, and else those that refill.

    Args:
        refill_position: From a checkpoint. By default, refilling starts where the cursor is.
    """

    def __init__(self, data: DataModule, *, shows: bool, refill_position: int | None = None) -> None:
        self._data, self._main = data, data.fresh_batches()
        self._refill_cursor = replace(data.cursor) if shows else data.cursor
        if shows and refill_position is not None:
            self._refill_cursor.position = refill_position
        self._shown: tuple[int, Batch] | None = None

    @cached_property
    def refills(self) -> Iterator[Batch]:
        cursor = self._refill_cursor
        return self._main if cursor is self._data.cursor else self._data.train_dataloader().endless(cursor)

    def shown(self) -> Batch:
        """The same batch until `end_step`, so that a hook which looks at it takes nothing away."""
        if self._shown is None:
            self._shown = self._data.cursor.position, next(self._main)
        return self._shown[1]

    def end_step(self) -> Batch | None:
        """The batch that was shown, unless refilling has had it already."""
        shown, self._shown = self._shown, None
        return shown[1] if shown and shown[0] >= self._refill_cursor.position else None

    def positions(self) -> dict[str, int]:
        """A batch that is shown counts once its step has ended."""
        cursor = self._data.cursor
        refills = {} if self._refill_cursor is cursor else {"refill_position": self._refill_cursor.position}
        return {"position": self._shown[0] if self._shown else cursor.position} | refills
