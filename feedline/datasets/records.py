"""The base of datasets whose samples are the rows of a record table."""

import hashlib
import os
from abc import ABC

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.dataset import BatchDataset, Field
from feedline.layouts.records import Records
from feedline.storage.failures import result_or_damage
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span
from feedline.util.indices import evenly_spaced

_FINGERPRINTED_FILES = 16


class RecordsDataset(BatchDataset, ABC):
    """A `BatchDataset` that needs only `build`. Its length, fields, groups and reading ahead come from its records."""

    def __init__(self, records: Records) -> None:
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    def spans(self, indices: np.ndarray) -> list[Span]:
        return self.records.spans(self.records.files, indices)

    def read_in_blocks(self) -> Blocks | None:
        return self.records.main.blocks()

    def times_read_at_random(self) -> float:
        return self.records.main.times_read_at_random()

    def check(self, index: int) -> None:
        self.records.check(index)
        super().check(index)

    def sample_fields(self) -> dict[str, Field]:
        return self.records.sample_fields()

    def groups(self) -> np.ndarray | None:
        return self.records.copies

    def fingerprint(self) -> str:
        """A digest of the names, the labels and the first bytes of a few files."""
        rows = evenly_spaced(len(self), _FINGERPRINTED_FILES).tolist()
        starts = (result_or_damage(self.records.decode, next(iter(self.records.files)), row, _start_of) for row in rows)
        return self._fingerprint_with([start for start in starts if isinstance(start, bytes)])

    def _fingerprint_with(self, contents: list[bytes]) -> str:
        digest = hashlib.blake2b(os.fsencode(self.records.names.concatenated()), digest_size=8)
        for content in contents:
            digest.update(content)
        if self.records.labels:
            digest.update(self.records.labels.values.tobytes())
        return digest.hexdigest()


def _start_of(content: Encoded) -> bytes:
    return bytes(content[:4096])
