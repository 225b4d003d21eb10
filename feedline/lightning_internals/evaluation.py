"""The undocumented parts of Lightning's evaluation and prediction loops."""

from collections.abc import Sequence

from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper


class BatchIndices(_IndexBatchSamplerWrapper):
    """As a loader's `batch_sampler`, it tells a `BasePredictionWriter` the indices of each batch."""

    def __init__(self, batches: Sequence[Sequence[int]]) -> None:
        self._batch_sampler, self._iterator = batches, None
        self.seen_batch_indices = list(map(list, batches))
