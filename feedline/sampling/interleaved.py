"""The sampler that gives each of several corpora its share of the stream."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from feedline.draws import Draws, seed_for_rank
from feedline.sampling.combed import Comb, Combed
from feedline.sampling.rounds import Rounds
from feedline.sampling.samplers import Sampler, mixing_of
from feedline.sampling.turns import MOST_WEIGHT, Fork, Party, schedule_of
from feedline.sampling.weighted import Weighted

_CHUNK = 4096
"""The slots that are worked out together, as the work for each corpus would slow a single step."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Interleaved(Sampler):
    """The corpora take turns by their shares, and each runs through its own epochs, which ignore the mixture's."""

    corpora: tuple[Sampler, ...]
    """Each corpus's sampler. Their samples are numbered end to end."""
    shares: tuple[float, ...]
    step: int = 1
    """The places in a step."""
    _chunks: dict[tuple[int, int, int], np.ndarray] = field(default_factory=dict, init=False)

    is_spaced = True

    @classmethod
    def of(cls, corpora: Sequence[Sampler], shares: Sequence[float]) -> "Interleaved":
        return cls(sum(corpus.size for corpus in corpora), corpora=tuple(corpora), shares=tuple(shares))

    def spaced_for(self, step: int) -> Sampler:
        return replace(self, step=step)

    def pick(self, draws: Draws) -> np.ndarray:
        first_position = draws.pass_number * self.size
        chunk = int(draws.slots.min()) // _CHUNK
        if draws.slots.max() // _CHUNK != chunk:
            return self._at(draws.seed, first_position + draws.slots)
        key = draws.seed, draws.pass_number, chunk
        picks = self._chunks.get(key)
        if picks is None:
            slots = np.arange(chunk * _CHUNK, min((chunk + 1) * _CHUNK, self.size))
            self._chunks.clear()
            picks = self._chunks[key] = self._at(draws.seed, first_position + slots)
        return picks[draws.slots % _CHUNK]

    def _at(self, seed: int, positions: np.ndarray) -> np.ndarray:
        picks = np.empty(len(positions), np.int64)
        for party, rows, turns in self._schedule.turns(seed_for_rank(seed, -2), positions, np.arange(len(positions))):
            picks[rows] = self._starts[party] + self._rounds[party].pick(seed_for_rank(seed, party), turns)
        return picks

    @cached_property
    def _starts(self) -> list[int]:
        return np.cumsum([0, *(corpus.size for corpus in self.corpora)]).tolist()

    @cached_property
    def _schedule(self) -> Party | Fork:
        # A multiple of the size, so that shares in proportion to the corpora give each sample once an epoch.
        total = MOST_WEIGHT // self.size * self.size or MOST_WEIGHT
        return schedule_of(apportioned(total, self.shares))

    @cached_property
    def _rounds(self) -> list[Rounds]:
        in_a_step = self._schedule.most_turns(self.step)
        rounds = []
        for number, corpus in enumerate(self.corpora):
            spaced = corpus.with_copies_apart(in_a_step[number])
            rounds.append(Rounds(spaced, in_a_step[number] if spaced.has_random_rounds else 0))
        return rounds

    @cached_property
    def _counts(self) -> list[int]:
        """Each corpus's places in a bucketed epoch."""
        return apportioned(self.size, self.shares)

    @property
    def most_copies(self) -> int:
        copies = []
        for corpus, count in zip(self.corpora, self._counts, strict=True):
            weights = _weights_of(corpus)
            if weights is None:
                copies.append(-(-count // corpus.size))
            else:
                copies.append(int(weights.max() / weights.sum() * count) + 1)
        return max(copies)

    def for_bucketing(self, lengths: np.ndarray) -> tuple[Sampler, np.ndarray]:
        combs = []
        for start, corpus, count in zip(self._starts, self.corpora, self._counts, strict=False):
            combs.append(Comb.of(start, lengths[start : start + corpus.size], count, _weights_of(corpus)))
        ceilings = lengths[np.concatenate([comb.longest_picks() for comb in combs])]
        return Combed(self.size, combs=tuple(combs)), np.sort(ceilings)

    def describe(self) -> dict[str, Any]:
        described = enumerate(corpus.describe() for corpus in self.corpora)
        return {f"{name} of module {number}": value for number, own in described for name, value in own.items()}

    def describe_mixing(self) -> dict[str, Any]:
        return mixing_of(self.corpora)


def _weights_of(corpus: Sampler) -> np.ndarray | None:
    return np.diff(corpus.ends, prepend=0) if isinstance(corpus, Weighted) else None


def apportioned(total: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers of at least 1 that add up to `total`, as near to the shares as they can be."""
    exact = total * np.array(shares) / sum(shares)
    counts = np.maximum(np.floor(exact), 1).astype(np.int64)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(counts)] -= 1
    return counts.tolist()
