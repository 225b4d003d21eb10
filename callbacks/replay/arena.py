"""One tensor that holds a run of rows for each slot."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from feedline.callbacks.replay.rows import copy_runs, empty_rows, end_to_end, gathered
from feedline.kernels.jit import jit

_SPARE = 1.25
_VALUES_AT_ONCE = 2**17  # on a GPU, each row also needs several int64 indices


class Arena:
    """Runs get room in a few sizes, so that one can grow in place and another can take over what it leaves.

    Only when no room is left are all runs moved to a new tensor, which is a quarter larger than they need.
    """

    def __init__(self, rows: Tensor, slots: int) -> None:
        self.rows = rows
        self.starts, self.counts = np.zeros(slots, np.int64), np.zeros(slots, np.int64)
        self._end = 0
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)

    def add_slots(self, count: int) -> None:
        self.starts, self.counts = np.pad(self.starts, (0, count)), np.pad(self.counts, (0, count))

    def joined(self, slots: np.ndarray) -> Tensor:
        return gathered(self.rows, self.starts[slots], self.counts[slots])

    def put(self, slots: np.ndarray, source: Tensor, starts: np.ndarray, counts: np.ndarray) -> None:
        moving, rooms = _outgrown(self.counts, slots, counts)
        if len(moving):
            self.release(moving)
            found = self._allocate(rooms)  # which may replace `self.starts`
            self.starts[moving] = found
        self.counts[slots] = counts
        copy_runs(source, starts, self.rows, self.starts[slots], counts)

    def release(self, slots: np.ndarray) -> None:
        for start, room in zip(self.starts[slots].tolist(), _rooms(self.counts[slots]).tolist(), strict=True):
            if room:
                self._vacant[room].append(start)
        self.starts[slots] = self.counts[slots] = 0

    def reserve(self, counts: np.ndarray) -> None:
        """Make room at once for runs that will arrive in parts."""
        self._repack(int(_rooms(counts).sum()))

    def _allocate(self, rooms: np.ndarray) -> np.ndarray:
        vacancies = map(self._vacant.get, rooms.tolist())
        starts = np.array([vacant.pop() if vacant else -1 for vacant in vacancies])
        if self._end + rooms[starts < 0].sum() > len(self.rows):
            self._repack(int(rooms.sum()))
            starts[:] = -1
        added = rooms[starts < 0]
        starts[starts < 0] = self._end + end_to_end(added)
        self._end += int(added.sum())
        return starts

    def _repack(self, incoming: int) -> None:
        rooms = _rooms(self.counts)
        starts, end = end_to_end(rooms), int(rooms.sum())
        rows = empty_rows((int((end + incoming) * _SPARE), *self.rows.shape[1:]), self.rows.dtype, self.rows.device)
        filled = np.flatnonzero(rooms)
        for part in in_parts(self.counts[filled] * self.rows[:1].numel()):
            slots = filled[part]
            copy_runs(self.rows, self.starts[slots], rows, starts[slots], self.counts[slots])
        self.rows, self.starts, self._end = rows, starts, end
        self._vacant.clear()


def in_parts(sizes: np.ndarray) -> Iterator[slice]:
    """Stretches of a few megabytes, as moving a whole field on a GPU takes as much memory again."""
    cuts = np.flatnonzero(np.diff(end_to_end(sizes) // _VALUES_AT_ONCE, prepend=-1)).tolist()
    return map(slice, cuts, [*cuts[1:], len(sizes)])


@jit
def _outgrown(held: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slots whose new counts need rooms of other sizes, and those sizes."""
    rooms = _rooms(counts)
    changes = rooms != _rooms(held[slots])
    return slots[changes], rooms[changes]


@jit
def _rooms(counts: np.ndarray) -> np.ndarray:
    """Each count, rounded up by less than an eighth."""
    rooms = np.empty_like(counts)
    for place, count in enumerate(counts):
        step = 1
        while 16 * step < count:
            step *= 2
        rooms[place] = (count + step - 1) // step * step
    return rooms
