"""One pass of `test_step` in the middle of `fit`, where `trainer.test` cannot run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import sized_len
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from feedline.callbacks.collector import Collector
from feedline.callbacks.interlude import interlude
from feedline.errors import ConfigError
from feedline.lightning_internals import callbacks, shadowed, to_model
from feedline.sampling.ranks import Ranks, current_ranks, from_all_ranks


def run_test_pass(trainer: Trainer, loaders: list[Any]) -> Collector:
    """Calls the model's test hooks, and no callback's. All ranks must call this together."""
    model, collector = trainer.lightning_module, Collector(trainer)
    with (
        interlude(trainer, RunningStage.TESTING),
        _averaged_weights(trainer),
        _first_ranks_buffers(trainer),
        shadowed(model, "log", collector.log),
    ):
        model.on_test_start()
        model.on_test_epoch_start()
        for number, loader in enumerate(loaders):
            numbered = (number,) if len(loaders) > 1 else ()
            collector.key_suffix = f"/dataloader_idx_{number}" if numbered else ""
            share = _own_share(trainer, loader)
            for batch_idx, batch in enumerate(islice(loader, share.start, share.stop, share.step)):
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


def check_even_shares(trainer: Trainer, loaders: dict[str, Any]) -> None:
    """For a sharded model, each of whose steps needs all the ranks."""
    for name, loader in loaders.items():
        length = sized_len(loader)
        counts = from_all_ranks(trainer, length and len(range(length)[_own_share(trainer, loader)]))
        if len(set(counts)) > 1:
            raise ConfigError(
                f"TestEvery would hang a sharded model, as the ranks have {counts} batches of {name!r}. Choose a batch "
                "size or limit_test_batches that makes them equal."
            )


def _own_share(trainer: Trainer, loader: Any) -> slice:
    """Feedline's loaders, streams and distributed samplers shard themselves. Other loaders are dealt out."""
    whole = (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and not isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), DistributedSampler)
    )
    rank, world_size = current_ranks(trainer) if whole else Ranks()
    limit = trainer.limit_test_batches
    if isinstance(limit, int):
        return slice(rank, limit * world_size, world_size)
    return slice(rank, None if limit == 1 else max(int(len(loader) * limit), 1), world_size)


@contextmanager
def _averaged_weights(trainer: Trainer) -> Iterator[None]:
    """Those that validation and checkpoints get. Lightning's callback swaps them in and out in these two hooks."""
    with ExitStack() as undo:
        for averaging in callbacks(trainer):
            if isinstance(averaging, WeightAveraging):
                averaging.on_validation_epoch_start(trainer, trainer.lightning_module)
                undo.callback(averaging.on_validation_epoch_end, trainer, trainer.lightning_module)
        yield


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
