"""How much of training each module of a mixture gets, and the samplers that see to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from feedline.datamodule.ordering import Ordering
from feedline.datamodules.combined.corpora import Corpora
from feedline.datamodules.combined.members import Member
from feedline.datasets.split import Split
from feedline.datasets.splits import Splits
from feedline.errors import ConfigError, listed
from feedline.sampling.interleaved import Interleaved
from feedline.sampling.samplers import Sampler
from feedline.sampling.weighted import Weighted


@dataclass(frozen=True)
class Mix:
    """`mix` or `temperature`."""

    given: tuple[float, ...] | None
    """The user's weight for each module that is trained on."""
    temperature: float | None

    @classmethod
    def of(cls, mix: Any, temperature: Any, members: list[Member]) -> "Mix | None":
        if mix is not None and temperature is not None:
            raise ConfigError("mix and temperature both give the modules' shares. Set one of them to None.")
        if mix is not None:
            return cls(_given_shares(mix, members), None)
        if temperature is None:
            return None
        if not _is_number(temperature) or not temperature > 0:
            raise ConfigError(f"temperature must be a positive number, but is {temperature!r}.")
        return cls(None, float(temperature))

    @property
    def argument(self) -> str:
        return "temperature" if self.given is None else "mix"

    def shares(self, sizes: list[int]) -> list[float]:
        """Each module's share. They add up to 1."""
        if self.given is not None:
            weights = np.array(self.given) / max(self.given)
        else:
            weights = (np.array(sizes) / max(sizes)) ** (1 / (self.temperature or 1))
        return (weights / weights.sum()).tolist()


class Portion(NamedTuple):
    """What the mixture's training split has of one module."""

    member: Member
    rows: range
    """The portion's rows among the mixture's training samples."""
    samples: Split
    """The same ones, in the module's own dataset."""


def portions_of(train: Split, members: list[Member], argument: str) -> list[Portion]:
    """Each module's portion of the training split. No table is made unless the mixture itself leaves samples out."""
    corpora: Any = train.dataset
    assert isinstance(corpora, Corpora)
    positions = None if train.is_whole else train.all_stored_positions()
    if positions is not None and (np.diff(corpora.owners(positions)) < 0).any():
        raise ConfigError(f"Under {argument}, the indices of subset must be sorted.")
    portions = []
    for place, part in enumerate(corpora.parts):
        start, stop = corpora.starts[place : place + 2].tolist()
        if positions is None:
            portion = Portion(members[part.number], range(start, stop), part.split)
        else:
            first, last = corpora.owners(positions).searchsorted([place, place + 1]).tolist()
            portion = Portion(
                members[part.number], range(first, last), part.split.select(positions[first:last] - start)
            )
        if not portion.rows:
            raise ConfigError(f"{argument} takes samples from each module, but {portion.member} has none left.")
        portions.append(portion)
    return portions


def weights_within(portion: Portion, train: Split, of_mixture: Splits) -> np.ndarray | None:
    """The weights of a module's samples, by its own `balance` or `weights`, or else by the mixture's."""
    own = portion.member.module
    if own.selection.weighted_by:
        return own.open_splits.weights(portion.samples)
    if of_mixture.selection.weighted_by:
        return of_mixture.weights(train.select(np.arange(portion.rows.start, portion.rows.stop)))
    return None


def interleaved(
    portions: list[Portion], shares: list[float], weights: list[np.ndarray | None], ordering: Ordering
) -> Sampler:
    """Each module in the order that it would have alone."""
    samplers = [
        ordering.sampler(portion.samples, own, memory_share=share)
        for portion, own, share in zip(portions, weights, shares, strict=True)
    ]
    return Interleaved.of(samplers, shares)


def for_buckets(
    portions: list[Portion], shares: list[float], weights: list[np.ndarray | None], ordering: Ordering
) -> Sampler:
    """Buckets sort a whole epoch, so this need only say which samples each has."""
    samplers = []
    for portion, own in zip(portions, weights, strict=True):
        samplers.append(ordering.plain(len(portion.rows)) if own is None else Weighted.of(own, replacement=False))
    return Interleaved.of(samplers, shares)


def _given_shares(mix: Any, members: list[Member]) -> tuple[float, ...]:
    trained = [member.title for member in members if member.is_trained]
    if isinstance(mix, list | tuple) and len(mix) == len(members):
        mix = dict(zip((member.title for member in members), mix, strict=True))
    if not isinstance(mix, Mapping):
        raise ConfigError(f"mix takes {{name: share}}, or a share for each of {len(members)} modules, but is {mix!r}.")
    shares = {str(name): share for name, share in mix.items()}
    for name, share in shares.items():
        if name not in (member.title for member in members):
            names = listed(repr(member.title) for member in members)
            raise ConfigError(f"mix has a share for {name!r}, which is no module. They are {names}.")
        if not _is_number(share) or not 0 < share < math.inf:
            raise ConfigError(
                f"The share of {name!r} in mix must be a positive number, but is {share!r}. To train without a module, "
                "leave it out of modules, or give it no train."
            )
        if name not in trained and trained:
            raise ConfigError(f"mix has a share for {name!r}, which has no train.")
    lacking = [name for name in trained if name not in shares]
    if lacking:
        raise ConfigError(
            f"mix has no share for {listed(map(repr, lacking))}. Give one to each module that has a train."
        )
    return tuple(float(shares[name]) for name in trained)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
