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
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from feedline.callbacks.collector import Collector
from feedline.callbacks.interlude import interlude, needs_all_ranks
from feedline.delivery.evaluation import EvaluationLoader
from feedline.delivery.repeats import Tally
from feedline.lightning_internals import callbacks, shadowed, to_model
from feedline.resuming.stopping import Stopper, Waiting
from feedline.sampling.ranks import Ranks, current_ranks, largest_of_ranks


def run_test_pass(trainer: Trainer, loaders: list[Any]) -> Collector:
    """Calls the model's test hooks, and no callback's. All ranks must call this together."""
    model, tally = trainer.lightning_module, Tally(trainer)
    collector = Collector(trainer, tally)
    with (
        Stopper.watching_evaluation(trainer) as waiting,
        interlude(trainer, RunningStage.TESTING),
        _averaged_weights(trainer),
        _first_ranks_buffers(trainer),
        shadowed(model, "log", collector.log),
    ):
        model.on_test_start()
        model.on_test_epoch_start()
        for number, loader in enumerate(loaders):
            tally.set_number = number
            numbered = (number,) if len(loaders) > 1 else ()
            collector.key_suffix = f"/dataloader_idx_{number}" if numbered else ""
            for batch_idx, (batch, is_repeat) in enumerate(_in_step(trainer, loader, waiting)):
                samples = loader.share.samples_in(batch_idx) if isinstance(loader, EvaluationLoader) else 0
                with tally.step(samples, is_repeat=is_repeat):
                    collector.batch = to_model(trainer, batch, number)
                    _test_step(trainer, collector.batch, batch_idx, *numbered)
            if number < len(loaders) - 1:
                collector.reduce()
        collector.batch, collector.key_suffix = None, ""
        with tally.epoch_end():
            model.on_test_epoch_end()
        collector.reduce()
        model.on_test_end()
    return collector


def _test_step(trainer: Trainer, *arguments: Any) -> None:
    model = trainer.lightning_module
    model.on_test_batch_start(*arguments)
    if needs_all_ranks(trainer):
        outputs = trainer.strategy.test_step(*arguments)  # its wrapper gathers the weights
    else:
        # Not through DDP's wrapper, which would then leave out the next training step's broadcast of buffers.
        with trainer.precision_plugin.test_step_context():
            outputs = model.test_step(*arguments)
    model.on_test_batch_end(outputs, *arguments)


def _in_step(trainer: Trainer, loader: Any, waiting: Waiting) -> Iterator[tuple[Any, bool]]:
    """This rank's batches, and then repeats while another rank has more. Each comes with whether it is a repeat."""
    share = _own_share(trainer, loader)
    batches = islice(loader, share.start, share.stop, share.step)
    while True:
        with waiting():
            own = list(islice(batches, 1))
        if not largest_of_ranks(trainer, len(own)):
            return
        with waiting():
            taken = own or list(islice(loader, 1))  # read anew, as a model may change its batch in place
        for batch in taken:
            yield batch, not own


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
    if limit == 1:
        return slice(rank, None, world_size)
    steps = loader.share.steps if isinstance(loader, EvaluationLoader) else len(loader)
    return slice(rank, max(int(steps * limit), 1), world_size)


@contextmanager
def _averaged_weights(trainer: Trainer) -> Iterator[None]:
    """Swaps in the averaged weights that validation and checkpoints get, by the two hooks of Lightning's callback."""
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
