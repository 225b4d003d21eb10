"""What a source implements: a dataset that builds whole batches."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from feedline.datasets.device_builder import DeviceBuilder
from feedline.draws import Draws
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span
from feedline.util.lengths import LengthVariation

Batch = dict[str, Any]
Partition = Callable[[int, str], dict[str, np.ndarray]]
"""A function from a number of things and what to call them to the numbers of those that go to each split."""
Field = Callable[[np.ndarray], Any]
"""A function from stored positions to an array or a list of one number or text for each."""

_FINGERPRINTED_ROWS = 256


class BatchDataset(ABC):
    """All the samples of one source, addressed by stored position.

    It must pickle.
    """

    thread_safe = True
    """Whether several threads may call `build` at once."""

    device_builder: type[DeviceBuilder] | None = None
    """The class that finishes batches on a GPU from compact values. Without one, whole batches are sent."""

    drawn_keys: tuple[str, ...] = ()
    """The keys whose values are drawn even in evaluation, so that two copies of a sample differ in them."""

    optional_keys: tuple[str, ...] = ()
    """The keys that it has only where the data does, and that the entries of an older replay buffer may lack."""

    reconciled_by: Mapping[str, str] = MappingProxyType({})
    """For each of its `conventions`, and for "shapes": the argument that makes it agree with other data."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        """The batch of these samples, with `index` as its first key.

        Args:
            indices: int64 stored positions, all in range. The batch may keep the array.
            draws: The only randomness to use for augmentation, or None for no augmentation.

        Raises:
            DataError: A record is damaged.
            StorageError: A record could not be read, so it must not be skipped.
        """

    def is_one_kernel(self, training: bool) -> bool:
        """Whether `build` runs next to no Python. Threads then build its batches, and otherwise worker processes."""
        return False

    def prepare_for_workers(self) -> None:  # noqa: B027
        """Load what only later batches need, so that worker processes inherit it."""

    def user_code(self) -> list[Any]:
        """The user's callables that `build` calls. The engine keeps its workers' copies of them current."""
        return []

    def image_keys(self, training: bool) -> Any:
        """The `ImageKeys` that tell `transform` what a batch does not show, if there is any such thing."""
        return None

    def spans(self, indices: np.ndarray) -> Iterable[Span]:
        """What `build` will read for these samples. While storage is slow, the engine asks for it well before."""
        return ()

    def read_in_blocks(self) -> Blocks | None:
        """Which samples are cheap to read together, for a shuffle by blocks. From now on they may be read so."""
        return None

    def times_read_at_random(self) -> float:
        """How many times over one epoch in random order reads the storage. It decides the order, so no pack counts."""
        return 1

    def sample(self, index: int) -> Any:
        """One unaugmented sample, such that `collate` of several equals `build`."""
        return {key: values[0] for key, values in self.build(np.array([index]), None).items()}

    def check(self, index: int) -> None:
        """Raise `DataError` if this record is damaged. `on_error="skip"` calls it for each."""
        self.sample(index)

    def known_damage(self) -> dict[int, str] | None:
        """Each damaged record's reason, where opening has already read them all. `setup` then acts on it."""
        return None

    def left_out(self) -> list[int]:
        """Sound records that no split should hold."""
        return []

    def record_rows(self) -> np.ndarray | None:
        """Each sample's row in what `DataModule.find_samples` gave. None where the samples are those rows."""
        return None

    def conventions(self) -> dict[str, Any]:
        """What a batch does not show, and other data must share to be mixed with this."""
        return {}

    def sample_fields(self) -> dict[str, Field]:
        """What is known of each sample without decoding it, such as its "label", for `balance` and the like."""
        return {}

    def length_variation(self) -> LengthVariation | None:
        """How training changes the field "length", by which batches are bucketed."""
        return None

    def steps_per_second(self) -> float | None:
        """How many units of the field "length" make a second, for `max_batch_seconds`."""
        return None

    def padding(self) -> dict[str, float]:
        """The keys whose axis 1 is as long as the batch's longest sample, each with the value that pads it."""
        return {}

    def pad_to_longest(self) -> None:  # noqa: B027
        """Batches are bucketed, so from now on a dataset that pads them to a fixed width must not."""

    def groups(self) -> np.ndarray | None:
        """A number for each sample, where samples that share one must be held out together."""
        return None

    def divided(self, partition: Partition) -> "dict[str, BatchDataset] | None":
        """A dataset for each split, where samples are too many to list or must be made anew after holding out."""
        return None

    def fingerprint(self) -> str:
        """Tells this data from other data of the same length, wherever it is stored."""
        return ""


def user_code_of(dataset: BatchDataset) -> list[Any]:
    """The user's code that a dataset runs, with the dataset itself if its class is the user's."""
    if type(dataset).__module__.startswith("feedline."):
        return dataset.user_code()
    return [*dataset.user_code(), dataset]


def device_builder_of(dataset: BatchDataset) -> type[DeviceBuilder] | None:
    """A dataset's device builder.

    A subclass that changes `build` has none, as the inherited one would give other batches.
    """
    owner = next(each for each in type(dataset).__mro__ if {"build", "device_builder"} & vars(each).keys())
    return dataset.device_builder if "device_builder" in vars(owner) else None


class FingerprintedRows(NamedTuple):
    """Stands for an array that is not in memory."""

    shape: tuple[int, ...]
    rows: np.ndarray
    """The rows at `fingerprinted(shape[0])`."""


def fingerprinted(size: int) -> np.ndarray:
    return np.arange(0, size, 1 + size // _FINGERPRINTED_ROWS)


def fingerprint_of(*arrays: np.ndarray | FingerprintedRows) -> str:
    """A digest of the arrays' shapes, and of rows spread over each."""
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        if not isinstance(array, FingerprintedRows):
            whole = np.atleast_1d(array)
            array = FingerprintedRows(whole.shape, whole[fingerprinted(len(whole))])
        digest.update(repr(array.shape).encode() + array.rows.tobytes())
    return digest.hexdigest()


def collate(samples: Sequence[Any]) -> Batch:
    """Join samples into a batch: tensors are stacked and strings are listed."""
    return default_collate(list(samples))
