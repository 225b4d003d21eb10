"""A DataModule's loaders. None refers back to the DataModule, so each keeps the arguments that it was made with."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch import Trainer

from feedline.delivery.delivery import Delivery, DeliveryOptions, host_hook_of, target_device
from feedline.delivery.evaluation import EvaluationLoader
from feedline.delivery.loaders import BatchFormat, FitLoader, TrainingLoader
from feedline.delivery.tensors import first_difference
from feedline.delivery.transforming import build_now
from feedline.errors import ConfigError
from feedline.lightning_internals.checkpoints import checkpoint_again
from feedline.sampling.batchers import Share
from feedline.sampling.ranks import Ranks, check_each_rank_gets_one, current_ranks
from feedline.sampling.stream import Stream

if TYPE_CHECKING:
    from feedline.datamodule.base import DataModule


def training_loader(data: "DataModule") -> TrainingLoader:
    data.refuse_lost_arguments("train")
    data.refuse_other_numbers("train")
    order, settings = data.training_order(), data.describe_stream()
    data.warn_of_oversize("train")
    data.note_held_out()
    stream = Stream(order=order, settings=settings, cursor=data.cursor, given_seed=data.given_seed)
    parts = _parts(data, "train")
    parts.update(stream=stream, steps_per_epoch=data.steps_per_epoch)
    if data.fitting_trainer:
        return FitLoader(trainer=data.fitting_trainer, feeder=data.feeder, **parts)
    return TrainingLoader(trainer=data.running_trainer, **parts)


def evaluation_loaders(data: "DataModule", role: str) -> EvaluationLoader | list[EvaluationLoader]:
    data.refuse_lost_arguments("evaluation")
    loaders = []
    for split in data.sources.splits(role) or [role]:  # with no such split, the role's name brings the error
        data.refuse_other_fold(split)
        data.refuse_other_numbers(split)
        parts = _parts(data, split)
        data.warn_of_oversize(split)
        if data.running_trainer is None and data.constructor is not None:
            parts["check"] = partial(_refuse_other_meaning, data.constructor, split)
        is_overfitted = data.open_splits.is_overfitted(split)
        ranks = Ranks() if is_overfitted else current_ranks(data.running_trainer)
        check_each_rank_gets_one(split, len(parts["dataset"]), ranks)
        early = ranks == Ranks() and not (data.running_trainer or is_overfitted)
        orders = [data.evaluation_order(split, Ranks(rank, ranks.world_size)) for rank in range(ranks.world_size)]
        share = Share.evened_out(orders, ranks.rank)
        loaders.append(EvaluationLoader(split=split, given_share=share, awaits_ranks=early, **parts))
    return loaders[0] if len(loaders) == 1 else loaders


def _refuse_other_meaning(
    make: Callable[[], "DataModule"], split: str, loader: EvaluationLoader, trainer: Trainer
) -> None:
    """Refuses a loader that a Trainer gets without its DataModule, if the checkpoint would give it other samples."""
    if getattr(trainer, "datamodule", None) or trainer.state.fn == "fit":
        return
    checkpoint = checkpoint_again(trainer)
    if checkpoint is None:
        return
    twin = make()
    twin.follow_checkpoint(checkpoint)
    meant, own, first = twin.dataset(split), loader.dataset, np.arange(1)
    if (
        meant.dataset.fingerprint() != own.dataset.fingerprint()
        or not np.array_equal(meant.all_stored_positions(), own.all_stored_positions())
        or first_difference(loader.unaugmented(first), build_now(meant, twin.evaluation_transform, first))
    ):
        raise ConfigError(
            f"This loader of '{split}' was made without the checkpoint's classes, statistics or held-out samples. Give "
            "the Trainer the DataModule, and not its loader."
        )


def _parts(data: "DataModule", split: str) -> dict[str, Any]:
    """The arguments that all kinds of loader share."""
    samples, trainer, training = data.dataset(split), data.running_trainer, split == "train"
    options = DeliveryOptions(
        device=target_device(data.device, trainer),
        resident=data.resident,
        workers=data.worker_options(),
        transform=data.training_transform if training else data.evaluation_transform,
        host_hook=host_hook_of(trainer.lightning_module, data) if trainer else None,
        feeds_buffer=training and data.feeder is not None,
        pins=data.pins_memory,
        trainer=trainer,
        awaits_training=bool(data.fitting_trainer if trainer else data.sources.splits("train")),
    )
    return {
        "dataset": samples,
        "delivery": Delivery(split, samples, options, data.residency, data.self_check),
        "format_batch": BatchFormat(data.as_tuple, data.feeder),
        "unaugmented": partial(build_now, samples, data.evaluation_transform),
        "running": data.running,
    }
