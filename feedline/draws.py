"""Counter-based randomness: every value is a hash of the seed, the epoch and a slot in that epoch.

Checkpoints store only a position, so changing any value here breaks the exact resume of stored
runs. Tests pin them.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from feedline.kernels.jit import jit

# What a value is for, so that one (seed, pass, slot) gives unrelated values for different uses.
_SHUFFLE, _REPLACEMENT, _UNIFORM, _SEEDS, _HOLD_OUT, _RANK, _CHILD, _WITHIN = range(8)
_SEED_MASK = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Draws:
    """The random numbers of one batch, which depend only on the random seed, the epoch and each sample's place in it.

    Attributes:
        seed: The run's random seed.
        pass_number: The epoch, counted in whole rounds through the data.
        slots: Each sample's place in that epoch.
    """

    seed: int
    pass_number: int
    slots: np.ndarray
    step: int | None = None
    """The training batches before this one, where the source has asked for that."""

    @classmethod
    def for_evaluation(cls, seed: int, indices: np.ndarray) -> "Draws":
        """Values that depend on the sample alone, and that no training epoch shares."""
        return cls(seed, -1, indices)

    def child(self, name: str) -> "Draws":
        """Random numbers for the same samples that are independent of these, and of those under any other name.

        Calling a method twice gives the same values, so give each augmentation a child of its own.
        """
        digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=7).digest()
        label = np.array([int.from_bytes(digest, "little")])
        return replace(self, seed=int(_integers(self.seed & _SEED_MASK, 0, _CHILD, label, _SEED_MASK)[0]))

    def uniform(self, count: int) -> np.ndarray:
        """float64 [samples, count] in [0, 1). A column does not depend on `count`."""
        return _uniform(self.seed & _SEED_MASK, self.pass_number, self.slots, count)

    def seeds(self) -> np.ndarray:
        """int64 [samples]: a seed for each sample, for code that needs an ordinary generator."""
        return _integers(self.seed & _SEED_MASK, self.pass_number, _SEEDS, self.slots, _SEED_MASK)

    def generator(self) -> torch.Generator:
        """A generator for the whole batch. Its values change with the batch size and the number of ranks."""
        return torch.Generator().manual_seed(int(self.seeds()[0]))

    def shuffled(self, size: int) -> np.ndarray:
        """What this epoch's permutation of `range(size)` holds at the slots."""
        return _permute(self.seed & _SEED_MASK, self.pass_number, _SHUFFLE, self.slots, size)

    def with_replacement(self, size: int) -> np.ndarray:
        """An independent pick from `range(size)` for each slot."""
        return _integers(self.seed & _SEED_MASK, self.pass_number, _REPLACEMENT, self.slots, size)

    def offsets(self) -> np.ndarray:
        """float64 [samples] in [0, 1), for a sampler. Augmentation never gets the same."""
        return _offsets(self.seed & _SEED_MASK, self.pass_number, self.slots)


def random_order(size: int, seed: int) -> np.ndarray:
    """The order in which `pick_subset` picks, in the smallest type that holds it."""
    order = np.empty(size, np.min_scalar_type(size))
    for start in range(0, size, 2**18):
        places = np.arange(start, min(start + 2**18, size))
        order[places] = _permute(seed & _SEED_MASK, 0, _HOLD_OUT, places, size)
    return order


def pick_subset(size: int, count: int, seed: int, *, after: int = 0) -> np.ndarray:
    """`count` distinct members of `range(size)`, sorted, and none of them among the first `after` picks."""
    return np.sort(_permute(seed & _SEED_MASK, 0, _HOLD_OUT, np.arange(after, after + count), size))


def seed_for_rank(seed: int, rank: int) -> int:
    """The seed of the draws that each rank makes on its own."""
    return int(_integers(seed & _SEED_MASK, 0, _RANK, np.array([rank]), _SEED_MASK)[0])


@jit
def _absorb(state: np.uint64, value: int) -> np.uint64:
    """Hash `value` into `state` with the SplitMix64 output function."""
    bits = state + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jit
def _key(seed: int, pass_number: int, purpose: int) -> np.uint64:
    return _absorb(_absorb(_absorb(np.uint64(0), seed), pass_number), purpose)


@jit
def _uniform(seed: int, pass_number: int, slots: np.ndarray, count: int) -> np.ndarray:
    key = _key(seed, pass_number, _UNIFORM)
    values = np.empty((len(slots), count))
    for row in range(len(slots)):
        sample_key = _absorb(key, slots[row])
        for column in range(count):
            values[row, column] = np.int64(_absorb(sample_key, column) >> np.uint64(11)) * 2.0**-53
    return values


@jit
def _offsets(seed: int, pass_number: int, slots: np.ndarray) -> np.ndarray:
    """A random fraction for each slot.

    It has 22 bits, so that a float holds its sum with any position below two billion.
    """
    key, values = _key(seed, pass_number, _WITHIN), np.empty(len(slots))
    for row in range(len(slots)):
        values[row] = np.int64(_absorb(key, slots[row]) & np.uint64(2**22 - 1)) * 2.0**-22
    return values


@jit
def _integers(seed: int, pass_number: int, purpose: int, slots: np.ndarray, size: int) -> np.ndarray:
    key = _key(seed, pass_number, purpose)
    values = np.empty(len(slots), np.int64)
    for row in range(len(slots)):
        values[row] = _absorb(key, slots[row]) % np.uint64(size)
    return values


@jit
def _permute(seed: int, pass_number: int, purpose: int, slots: np.ndarray, size: int) -> np.ndarray:
    """A Feistel network over the next power of two, applied again until it lands below `size`."""
    bits = 8  # narrower networks favour some orders
    while 1 << bits < size:
        bits += 1
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    key = _key(seed, pass_number, purpose)
    round_keys = np.array([_absorb(key, number) for number in range(6)])

    values = slots.copy()
    waiting = np.arange(len(slots))
    count = len(slots)
    while count:  # in sweeps rather than value by value, so that the processor overlaps the hashes
        rows, count = waiting[:count], 0
        for row in rows:
            high, low = values[row] >> low_bits, values[row] & low_mask
            for number in range(0, 6, 2):
                high ^= np.int64(_absorb(round_keys[number], low)) & high_mask
                low ^= np.int64(_absorb(round_keys[number + 1], high)) & low_mask
            values[row] = high << low_bits | low
            waiting[count] = row
            count += values[row] >= size
    return values
