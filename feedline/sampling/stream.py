"""The endless training stream, and how far it has come."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from feedline.errors import ConfigError
from feedline.sampling.agreement import first_ranks_seed
from feedline.sampling.bucketing import COPIES_APART, LAYOUT, SortingBatcher
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.sampling.samplers import MIXING, SPACING
from feedline.util.hparams import describe_changes
from feedline.util.versions import check_version

STATE_VERSION = 1

STREAM_DEFAULTS: dict[str, Any] = {"shuffle": True, "replacement": False, "mode": "concatenate"}
"""What a setting counts as in a checkpoint that lacks it. Any that is not listed counts as None."""
_OF_SAMPLES = ("samples", "data", "the digest of the chosen samples")


@dataclass
class Cursor:
    """All that a checkpoint needs to continue the stream."""

    position: int = 0
    """The job's samples handed out so far. Batches built ahead do not count."""

    epoch_start: int = 0
    """Where the next plain `for` loop starts."""

    stream: dict[str, Any] | None = None
    """The seed, data and order that the position counts in. None until a batch is asked for."""

    earlier_layouts: tuple[dict[str, Any], ...] = ()
    """Under bucketing, how this epoch was cut before each resume that changed that."""

    compared: bool = False
    """Whether a loop of the user's own has compared its stream with rank 0's."""

    has_warned: bool = False
    """Whether the user knows that the checkpoint's order is slow."""

    def seed(self, given: int | None) -> int:
        """The given seed, else that of the run so far, else the one from `seed_everything`, else 0."""
        if given is not None:
            return given
        return (self.stream or {}).get("seed", int(os.environ.get("PL_GLOBAL_SEED", 0)))

    @property
    def spacing(self) -> int | None:
        """The spacing of copies in the run so far."""
        return self.stream.get(SPACING) if self.position and self.stream else None

    def follow(self, seed: int) -> None:
        """Take another rank's seed in place of the one from `seed_everything`, unless training has begun."""
        if not self.position:
            self.stream = {"seed": seed}

    def enter(self, stream: dict[str, Any]) -> None:
        """Refuse to continue in another stream, where the position would mean other samples."""
        lacking = [name for name in (MIXING, COPIES_APART) if self._began_without(name)]
        stream = {name: value for name, value in stream.items() if name not in lacking}
        if self.position and self.stream:
            defaults = {name: STREAM_DEFAULTS.get(name) for name in (*stream, *self.stream)}
            free = {"rules": None}  # they explain a change, and are none themselves
            if self.stream.get("bucketing") and stream.get("bucketing"):
                free |= dict.fromkeys(LAYOUT)
            changes = describe_changes(defaults | self.stream | free, defaults | stream | free)
            if changes:
                raise ConfigError(
                    f"Training cannot continue where it stopped: {changes}. {_new_rules(self.stream, stream)}Use the "
                    "earlier data and settings, or start a new run from the weights alone, with the model's "
                    "load_from_checkpoint."
                )
        self.stream = stream

    def changes_layout(self, order: TrainingOrder) -> bool:
        """Whether `order` sorts or cuts its epochs in another way than the run so far."""
        batcher, before = order.batcher, self.stream or {}
        if not (self.position and before.get("bucketing") and isinstance(batcher, SortingBatcher)):
            return False
        return not batcher.is_laid_out_as(before, order.ranks.world_size)

    def continued(self, order: TrainingOrder) -> TrainingOrder:
        """`order`, such that the rest of this epoch holds just the samples that have not come up."""
        order = replace(order, spacing=self.spacing)
        if self._began_without(MIXING):
            order = replace(order, sampler=order.sampler.without_mixing())
        if self._began_without(COPIES_APART) and isinstance(order.batcher, SortingBatcher) and order.batcher.copies > 1:
            order = replace(order, batcher=replace(order.batcher, copies=1))
        start = self.position - self.position % order.size
        layouts = [each for each in self.earlier_layouts if start < each["until"] < start + order.size]
        if self.stream and self.position > start and self.changes_layout(order):
            layouts.append({name: self.stream.get(name) for name in LAYOUT} | {"until": self.position})
        if layouts and isinstance(order.batcher, SortingBatcher):
            return replace(order, batcher=replace(order.batcher, earlier_layouts=layouts))
        return order

    def warn_if_slow(self, order: TrainingOrder) -> None:
        """Warns if a new run would shuffle by blocks, as `order` does, and this one cannot."""
        if self._began_without(MIXING) and order.sampler.describe_mixing() and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                "The checkpoint's run shuffles over all samples, and goes on in that order. That reads this set many "
                "times an epoch, which can be very slow. A new run reads it once: start one from the weights alone, "
                "with the model's load_from_checkpoint.",
                stacklevel=1,
            )

    def _began_without(self, setting: str) -> bool:
        return bool(self.position and self.stream and setting not in self.stream)

    def state_dict(self) -> dict[str, Any]:
        state = {"version": STATE_VERSION, "position": self.position, "stream": dict(self.stream or {})}
        if self.earlier_layouts:
            state["earlier_layouts"] = list(self.earlier_layouts)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("The checkpoint's data state", state, STATE_VERSION)
        self.position = self.epoch_start = state["position"]
        self.stream = dict(state["stream"]) or None
        self.earlier_layouts = tuple(state.get("earlier_layouts", ()))


def _new_rules(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """A sentence on the rules that apply to this data, if the checkpoint is older than they are."""
    if "rules" in before or not now.get("rules") or all(before.get(name) == now.get(name) for name in _OF_SAMPLES):
        return ""
    rules = " and ".join(map(repr, now["rules"]))
    return (
        f"The checkpoint is older than the rule for {rules}, which chooses other samples here. "
        "Under that name, CHANGELOG.md gives the arguments that choose the old ones. "
    )


@dataclass(frozen=True, kw_only=True)
class Stream:
    """What a training loader follows."""

    order: TrainingOrder
    settings: dict[str, Any]
    """What a position counts in."""
    cursor: Cursor
    given_seed: int | None

    def order_now(self, ranks: Ranks) -> TrainingOrder:
        """The order as it is now.

        After a loader is made, a checkpoint may still restore the seed, and ranks may still join.
        """
        return self.cursor.continued(replace(self.order, seed=self.cursor.seed(self.given_seed), ranks=ranks))

    def enter(self, order: TrainingOrder) -> None:
        self.cursor.enter(self.settings | order.describe())
        if self.settings.get("shuffle") != "blocks":  # which was read by blocks before, too
            self.cursor.warn_if_slow(self.order)
        if isinstance(order.batcher, SortingBatcher):
            self.cursor.earlier_layouts = tuple(map(dict, order.batcher.earlier_layouts))

    def agree_with_first_rank(self, ranks: Ranks, steps_per_epoch: int | None) -> None:
        """Checks the stream against rank 0's, in a loop of the user's own.

        Under a Trainer, the DataModule sees to it.
        """
        if ranks.world_size > 1 and not self.cursor.compared:
            own = self.settings | self.order_now(ranks).describe_for_ranks() | {"steps_per_epoch": steps_per_epoch}
            self.cursor.follow(first_ranks_seed(own, may_follow=self.given_seed is None and not self.cursor.position))
            self.cursor.compared = True
