"""Keeping the samples that evaluation names out of training."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from feedline.errors import ConfigError


class StoredSamples(Protocol):
    """What a source holds for one split, known without decoding. A row is a file, an utterance or an episode."""

    unread: dict[str, str]
    """A whole message for each file of the source's kind that is not read, by its name."""
    rules: set[str]
    """The rules that made these other samples than version 0.2.0 had. A refusal to resume names them."""

    def __len__(self) -> int: ...

    def shared_with(self, other: Any) -> np.ndarray:
        """Whether each row is stored in `other` too, which is of the same type."""

    def marks(self) -> np.ndarray:
        """int64 hashes, of which it has some in common with any table that shares a row with it."""


class IdentifiedSamples(ABC):
    """`StoredSamples` that are few enough to compare one by one, such as episodes."""

    @abstractmethod
    def identities(self) -> Iterable[Hashable]:
        """For each row, a value that is equal for one stored sample, by whatever path it is reached."""

    def shared_with(self, other: "IdentifiedSamples") -> np.ndarray:
        others = set(other.identities())
        return np.array([identity in others for identity in self.identities()], bool)

    def marks(self) -> np.ndarray:
        return np.array([hash(identity) for identity in self.identities()], np.int64)


def evaluated_rows(train: StoredSamples, evaluated: Mapping[str, StoredSamples], *, quiet: bool = False) -> np.ndarray:
    """The rows of the training source that the validation and test sets name."""

    def warn(message: str) -> None:
        if not quiet:
            warnings.warn(message, stacklevel=1)

    left_out = np.zeros(len(train), bool)
    for split, other in evaluated.items():
        shared = train.shared_with(other)
        if not shared.any():
            continue
        if shared.all() and other.shared_with(train).all():
            warn(f"'train' and '{split}' are the same samples, so scores are on trained data.")
            continue
        left_out |= shared
        if left_out.all():
            raise ConfigError(
                f"Every sample of 'train' is evaluated on too, in '{split}' or another set, which leaves none to train "
                f"on. Give '{split}' only its own samples."
            )
        warn(
            f"{shared.sum():,} of the {len(train):,} stored samples of 'train' are also in '{split}', and are left out "
            "of training."
        )
    return np.flatnonzero(left_out)
