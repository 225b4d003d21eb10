"""One pass of `test_step` in the middle of `fit`, where `trainer.test` cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from feedline.callbacks.collector import Collector
from feedline.callbacks.interlude import interlude
from feedline.lightning_internals import shadowed, to_model
from feedline.sampling.ranks import current_ranks


def run_test_pass(trainer: Trainer, loaders: list[Any]) -> Collector:
    """Calls the model's test hooks, and no callback's. All ranks must call this together."""
    model, collector = trainer.lightning_module, Collector(trainer)
    with interlude(trainer, RunningStage.TESTING), _first_ranks_buffers(trainer), shadowed(model, "log", collector.log):
        model.on_test_start()
        model.on_test_epoch_start()
        for number, loader in enumerate(loaders):
            numbered = (number,) if len(loaders) > 1 else ()
            collector.key_suffix = f"/dataloader_idx_{number}" if numbered else ""
            for batch_idx, batch in enumerate(_own_batches(trainer, loader)):
                collector.batch = batch = to_model(trainer, batch, number)
                model.on_test_batch_start(batch, batch_idx, *numbered)
                # Not through the strategy: DDP's wrapper would expect every rank to take equally many steps.
                with trainer.precision_plugin.test_step_context():
                    outputs = model.test_step(batch, batch_idx, *numbered)
                model.on_test_batch_end(outputs, batch, batch_idx, *numbered)
            if number < len(loaders) - 1:
                collector.reduce()
        collector.batch, collector.key_suffix = None, ""
        model.on_test_epoch_end()
        collector.reduce()
        model.on_test_end()
    return collector


def _own_batches(trainer: Trainer, loader: Any) -> Iterator[Any]:
    """Feedline's loaders, streams and distributed samplers shard themselves. Other loaders are dealt out."""
    rank, world_size = current_ranks(trainer)
    whole = (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and not isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), DistributedSampler)
    )
    limit = trainer.limit_test_batches
    if isinstance(limit, int):
        return islice(loader, rank, limit * world_size, world_size) if whole else islice(loader, limit)
    stop = None if limit == 1 else max(int(len(loader) * limit), 1)
    return islice(loader, rank, stop, world_size) if whole else islice(loader, stop)


@contextmanager
def _first_ranks_buffers(trainer: Trainer) -> Iterator[None]:
    """Batch-norm statistics differ between ranks after a step, and a checkpoint holds rank 0's."""
    model = trainer.lightning_module
    shared = isinstance(trainer.strategy, DDPStrategy) and getattr(trainer.strategy.model, "broadcast_buffers", False)
    buffers = list(model.buffers()) if shared else []
    own = [buffer.clone() for buffer in buffers]
    for buffer in buffers:
        torch.distributed.broadcast(buffer, src=0)
    try:
        yield
    finally:
        for buffer, saved in zip(buffers, own, strict=True):
            buffer.copy_(saved)
