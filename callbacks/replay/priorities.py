"""Drawing in proportion to priorities, as in Schaul et al., "Prioritized Experience Replay" (2016)."""

import numpy as np

from feedline.errors import ConfigError
from feedline.kernels.jit import jit


class Priorities:
    """One for each place in the buffer, under a tree of sums.

    A sum is always worked out from the two below it and never adjusted, so no rounding error builds up, and a
    resumed run has the very same tree.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self.alpha = alpha
        self.largest = 1.0
        """The largest priority so far, which a new entry gets."""
        self.values = np.zeros(capacity, np.float32)
        self._leaves = 1 << (capacity - 1).bit_length()
        self._sums = np.zeros(2 * self._leaves)
        self._most = 10 ** (290 / max(alpha, 1))  # so that their sum stays finite

    def check(self, priorities: np.ndarray) -> None:
        sample = _first_outside(priorities, self._most)
        if sample >= 0:
            raise ConfigError(
                f"replay['priority'] is {priorities[sample]} for sample {sample} of the batch. A priority is a finite "
                "number from 0 on, such as the absolute error."
            )

    def set(self, places: np.ndarray, priorities: np.ndarray) -> None:
        """Sets the priorities of these places. If one is named twice, the later counts."""
        self.largest = max(self.largest, _set(self._sums, self.values, places, priorities, self.alpha))

    def renew(self, places: np.ndarray) -> None:
        self.set(places, np.full(len(places), self.largest, np.float32))

    def move(self, source: int, target: int) -> None:
        """Leaves `source` empty."""
        self.set(np.array([target]), self.values[[source]])
        _set(self._sums, self.values, np.array([source]), np.zeros(1, np.float32), 1.0)

    def draw(self, uniform: np.ndarray, size: int) -> np.ndarray:
        """A place for each number from 0 to 1. If all priorities are 0, all `size` places are equally likely."""
        return _find(self._sums, uniform) if self._sums[1] else (uniform * size).astype(np.int64)

    def weights(self, places: np.ndarray, beta: float) -> np.ndarray:
        """(N P)^-beta over its largest value, in which N and the sum of the priorities cancel."""
        return _weights(self._sums, places, float(beta))


@jit
def _first_outside(priorities: np.ndarray, most: float) -> int:
    for sample, priority in enumerate(priorities):
        if not 0 <= priority <= most:
            return sample
    return -1


@jit
def _weights(sums: np.ndarray, places: np.ndarray, beta: float) -> np.ndarray:
    shares = sums[len(sums) // 2 + places] if sums[1] else np.ones(len(places))
    return ((shares.min() / shares) ** beta).astype(np.float32)


@jit
def _set(sums: np.ndarray, values: np.ndarray, places: np.ndarray, priorities: np.ndarray, alpha: float) -> float:
    """Returns the largest."""
    largest, leaves = 0.0, len(sums) // 2 + places
    for row, priority in enumerate(priorities):
        values[places[row]], sums[leaves[row]] = priority, np.float64(priority) ** alpha
        largest = max(largest, priority)
    nodes = leaves // 2
    while len(nodes) and nodes[0]:  # level by level, so that the processor overlaps the cache misses
        for row, node in enumerate(nodes):
            sums[node], nodes[row] = sums[2 * node] + sums[2 * node + 1], node >> 1
    return largest


@jit
def _find(sums: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    nodes, targets, leaves = np.ones(len(uniform), np.int64), uniform * sums[1], len(sums) // 2
    while nodes[0] < leaves:
        for row in range(len(nodes)):
            left = 2 * nodes[row]
            goes_right = (targets[row] >= sums[left]) & (sums[left + 1] > 0)  # rounding must not lead to an empty leaf
            targets[row] -= goes_right * sums[left]
            nodes[row] = left + goes_right
    return nodes - leaves
