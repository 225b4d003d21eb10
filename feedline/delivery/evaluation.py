"""The loader of a validation, test or prediction set."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from feedline.delivery.loaders import Batches, Loader
from feedline.lightning_internals.evaluation import BatchIndices
from feedline.sampling.batchers import dealt_out
from feedline.sampling.ranks import current_ranks
from feedline.util.indices import as_array


@dataclass(kw_only=True, eq=False)
class EvaluationLoader(Loader):
    """This rank's share of a split, in stored order. It holds no position."""

    batches: Sequence[range]
    awaits_ranks: bool = False
    """Whether it holds the whole split only because it was made before any ranks had joined."""

    def __len__(self) -> int:
        return len(self._own_batches())

    @cached_property
    def batch_sampler(self) -> BatchIndices:
        return BatchIndices(self._own_batches())

    def _batches(self) -> Batches:
        jobs = ((as_array(indices), None) for indices in self._own_batches())
        with closing(self.delivery.map(jobs)) as built:
            yield from map(self.format_batch, built)

    def _own_batches(self) -> Sequence[range]:
        return dealt_out(self.batches, current_ranks(None)) if self.awaits_ranks else self.batches
