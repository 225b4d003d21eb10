"""A buffer's settings."""

from dataclasses import dataclass
from functools import cached_property

from feedline.callbacks.replay.ageing import NO_LIMIT
from feedline.callbacks.replay.fields import Kinds
from feedline.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The checked arguments of a replay buffer."""

    capacity: int
    key: str
    mean_size: float | None = None
    max_size: int | None = None
    max_phase: int | None = None
    settle_steps: int | None = None
    alpha: float | None = None
    """The exponent of the priorities. It is set where draws follow them."""
    reservoir: bool = False

    @cached_property
    def limits(self) -> tuple[int, ...]:
        given = self.max_phase, self.settle_steps, self.max_size
        return tuple(NO_LIMIT if each is None else min(each, NO_LIMIT) for each in given)

    def check_names(self, kinds: Kinds) -> None:
        if kinds.get(self.key) not in ("Ragged", "tensor"):
            raise ConfigError(f"ReplayBuffer's key={self.key!r} must name a tensor or Ragged among {kinds}.")
        own = {"phase", "complete", "done"} | (set() if self.alpha is None else {"priority", "weight"})
        reserved = own & set(kinds)
        if reserved:
            raise ConfigError(f"ReplayBuffer uses the names {sorted(reserved)} itself. Rename them in the batch.")
