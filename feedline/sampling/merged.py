"""The sampler that fills each place with one sample of every corpus."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.draws import Draws, seed_for_rank
from feedline.sampling.rounds import Rounds
from feedline.sampling.samplers import Sampler, mixing_of


@dataclass(frozen=True)
class Merged(Sampler):
    """Counts in the smallest corpus. The others run on through their own epochs, so all their samples come up."""

    corpora: tuple[Sampler, ...]
    """Each corpus's sampler. Their samples are numbered end to end."""
    described: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, corpora: Sequence[Sampler], described: dict[str, Any]) -> "Merged":
        """`described` is what a sampler of all the samples has taken from the data."""
        return cls(min(corpus.size for corpus in corpora), tuple(corpora), tuple(described.items()))

    def describe(self) -> dict[str, Any]:
        return dict(self.described)

    def pick(self, draws: Draws) -> np.ndarray:
        turns = draws.pass_number * self.size + draws.slots
        picks = []
        start = 0
        for number, corpus in enumerate(self.corpora):
            picks.append(start + Rounds(corpus, gap=0).pick(seed_for_rank(draws.seed, number), turns))
            start += corpus.size
        return np.concatenate(picks)

    def describe_mixing(self) -> dict[str, Any]:
        return mixing_of(self.corpora)

    def without_mixing(self) -> Sampler:
        return replace(self, corpora=tuple(corpus.without_mixing() for corpus in self.corpora))

    def draws_of_picks(self, draws: Draws) -> Draws:
        return replace(draws, slots=np.concatenate([draws.slots + n * self.size for n in range(len(self.corpora))]))
