"""Embedded instructions: several phrasings for each task variation."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.datamodules.episodes.containers import MOST_FILE_BYTES, arrays_of, items_of, load_msgpack, load_pickled
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import entry_at
from feedline.storage.base import FILE
from feedline.storage.databases import key_names, open_database
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

_USUAL_TOKENS = 53


class Instructions(NamedTuple):
    """The embeddings of all phrasings, and which of them belong to each episode."""

    embeddings: np.ndarray
    """The phrasings' embeddings: float32 [phrasings, tokens, width]."""
    masks: np.ndarray | None
    """Which tokens are real, where the store is unpadded: bool [phrasings, tokens]."""
    bounds: np.ndarray
    """The first of each episode's phrasings, and their number: [episodes, 2]."""

    @classmethod
    def of(cls, phrasings: Sequence[np.ndarray], tokens: int, bounds: np.ndarray) -> "Instructions":
        """Instructions with each phrasing padded to this many tokens."""
        masks = np.arange(tokens) < np.array([len(phrasing) for phrasing in phrasings])[:, None]
        embeddings = np.zeros((*masks.shape, phrasings[0].shape[1]), np.float32)
        for embedding, phrasing in zip(embeddings, phrasings, strict=True):
            embedding[: len(phrasing)] = phrasing
        return cls(embeddings, masks, bounds)

    def choose(self, episodes: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        first, count = self.bounds[episodes].T
        return first + (uniform * count).astype(np.int64)

    def phrasing_of(self, episode: int, embedding: np.ndarray) -> int | None:
        """The number of this embedding among the episode's own, if it is one."""
        first, count = self.bounds[episode]
        own = enumerate(self.embeddings[first : first + count])
        return next((number for number, each in own if np.array_equal(each, embedding)), None)


def read_instructions(source: Path | Mapping[str, Any], taskvars: Sequence[str]) -> Instructions:
    """The instructions in a pickle, an LMDB, or the dict that such a pickle holds. `taskvars` holds each episode's."""
    origin = source if isinstance(source, Path) else "the dict of instructions"
    with reading(origin):
        is_lmdb = isinstance(source, Path) and (
            entry_at(source).is_folder or source.suffix.lower() in (".mdb", ".lmdb")
        )
        if not isinstance(source, Path):
            given = by_taskvar(source)
            stored, fetch = list(given), lambda taskvar: _as_arrays(given[taskvar])
        elif is_lmdb:
            stored, fetch = _open_lmdb(source)
        else:
            given = by_taskvar(load_pickled(entry_at(source).read(MOST_FILE_BYTES)))
            stored, fetch = list(given), given.__getitem__
        names = Vocabulary(stored)
        phrasings: list[np.ndarray] = []
        bounds = {}
        for taskvar in dict.fromkeys(taskvars):
            number = names.number_of(taskvar)
            own = [] if number is None else items_of(fetch(stored[number]), f"the phrasings of {taskvar}")
            if not own:
                raise DataError(
                    f"{origin} has no instructions for {taskvar!r}. It has {listed(stored)}. Set taskvars to some of "
                    "these, or give other instructions."
                )
            bounds[taskvar] = len(phrasings), len(own)
            phrasings += arrays_of(own, f"the phrasings of {taskvar}")
        shapes = {phrasing.shape for phrasing in phrasings}
        if {len(shape) for shape in shapes} != {2} or len({shape[1] for shape in shapes}) > 1:
            raise DecodeError(f"its phrasings should be (tokens, width) of one width, but are {sorted(shapes)[:3]}")

        lengths = [len(phrasing) for phrasing in phrasings]
        tokens = max(*lengths, _USUAL_TOKENS if is_lmdb else 0)
        padded = Instructions.of(phrasings, tokens, np.array([bounds[name] for name in taskvars]))
    is_padded_here = is_lmdb or min(lengths) < tokens
    return padded if is_padded_here else padded._replace(masks=None)


def _open_lmdb(path: Path) -> tuple[list[str], Callable[[str], Any]]:
    database = open_database(path)
    return key_names(database), lambda taskvar: load_msgpack(Entry(database, taskvar, FILE).read(math.inf))


def by_taskvar(tasks: Any) -> dict[str, Any]:
    if not isinstance(tasks, Mapping) or not all(isinstance(variations, Mapping) for variations in tasks.values()):
        raise DecodeError("it should hold {task: {variation: phrasings}}")
    return {f"{task}+{number}": value for task, variations in tasks.items() for number, value in variations.items()}


def _as_arrays(phrasings: Any) -> Any:
    if isinstance(phrasings, list | tuple):
        return list(map(_as_arrays, phrasings))
    return phrasings.float().numpy(force=True) if isinstance(phrasings, torch.Tensor) else phrasings
