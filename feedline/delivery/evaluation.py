"""The loader of a validation, test or prediction set, and how it keeps the ranks of a Trainer in step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer

from feedline.delivery.loaders import Batches, Loader
from feedline.delivery.repeats import Tally, unwritten_repeats
from feedline.errors import ConfigError
from feedline.lightning_internals.evaluation import BatchIndices, Loop, asking_loop
from feedline.sampling.batchers import Share, dealt_out
from feedline.sampling.ranks import Ranks, check_each_rank_gets_one, current_ranks, has_peers
from feedline.util.indices import as_array


@dataclass(kw_only=True, eq=False)
class EvaluationLoader(Loader):
    """This rank's share of a split, in stored order. It holds no position.

    Only a Trainer's own loops get repeats, because only there can they be made to count for nothing.
    """

    split: str
    given_share: Share
    awaits_ranks: bool = False
    """Whether it was given the whole split only because it was made before any ranks had joined."""
    check: "Callable[[EvaluationLoader, Trainer], None] | None" = None
    """A check that raises if the loader, which was made outside any run, does not suit the one that takes it."""
    _dealt: dict[Ranks, Share] = field(default_factory=dict, init=False)

    @property
    def share(self) -> Share:
        if not self.awaits_ranks:
            return self.given_share
        ranks = current_ranks(None)
        if ranks not in self._dealt:
            check_each_rank_gets_one(self.split, len(self.dataset), ranks)
            whole, world_size = self.given_share.batches, ranks.world_size
            orders = [dealt_out(whole, Ranks(rank, world_size)) for rank in range(world_size)]
            self._dealt[ranks] = Share.evened_out(orders, ranks.rank)
        return self._dealt[ranks]

    @cached_property
    def batch_sampler(self) -> BatchIndices:
        return BatchIndices(self.share.with_repeats())

    def __len__(self) -> int:
        loop = asking_loop()
        if loop is not None and self.share.full_steps < self.share.steps and not loop.takes_one_batch_a_step():
            raise ConfigError(
                f"A rank must repeat a sample of '{self.split}' to keep step with the others. That cannot be left out "
                "of the results where a step takes dataloader_iter, or the batches of several loaders at once. Raise "
                "eval_batch_size or max_batch_steps, so that a batch holds two samples."
            )
        return len(self._batches_for(loop))

    def __iter__(self) -> Iterator[Any]:
        loop = asking_loop()
        if loop is not None and self.check is not None:
            self.check(self, loop.trainer)
        return self.running.add(self._built(self._batches_for(loop)))

    def _batches_for(self, loop: Loop | None) -> Sequence[range]:
        if loop is None or not has_peers(loop.trainer):
            return self.share.batches
        loop.watch(_RanksInStep)
        return self.share.with_repeats()

    def _built(self, batches: Sequence[range]) -> Batches:
        jobs = ((as_array(indices), None) for indices in batches)
        with closing(self.delivery.map(jobs)) as built:
            yield from map(self.format_batch, built)


class _RanksInStep:
    """One run of a Trainer's validation, test or prediction loop on several ranks."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.tally = Tally(loop.trainer)

    @contextmanager
    def step(self, loader: Any, number: int) -> Iterator[None]:
        with ExitStack() as stack:
            if isinstance(loader, EvaluationLoader):
                samples = loader.share.samples_in(number)
                stack.enter_context(self.tally.step(samples, is_repeat=not samples))
                if self._loop.predicts and number >= loader.share.full_steps:
                    stack.enter_context(unwritten_repeats(self._loop.trainer))
            else:
                stack.enter_context(self.tally.step(0, is_repeat=False))
            yield
