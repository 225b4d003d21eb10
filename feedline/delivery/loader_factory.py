"""Putting a DataModule's loaders together."""

from typing import TYPE_CHECKING, Any

from feedline.datasets.sources import role_of
from feedline.delivery.delivery import Delivery
from feedline.delivery.loaders import EvaluationLoader, FitLoader, TrainingLoader
from feedline.errors import ConfigError
from feedline.sampling.ranks import Ranks, current_ranks

if TYPE_CHECKING:
    from feedline.datamodule import DataModule


def training_loader(data: "DataModule") -> TrainingLoader:
    arguments: dict[str, Any] = {
        **_shared_arguments(data, "train"),
        "cursor": data.cursor,
        "describe_stream": data.describe_stream,
        "make_order": data.training_order,
        "steps_per_epoch": data.steps_per_epoch,
    }
    trainer = data.fitting_trainer
    return FitLoader(trainer=trainer, feeder=data.feeder, **arguments) if trainer else TrainingLoader(**arguments)


def evaluation_loaders(data: "DataModule", role: str) -> EvaluationLoader | list[EvaluationLoader]:
    # With no such split, the role's own name brings the error that says so.
    loaders = [_evaluation_loader(data, split) for split in data.sources.splits(role) or [role]]
    return loaders[0] if len(loaders) == 1 else loaders


def _evaluation_loader(data: "DataModule", split: str) -> EvaluationLoader:
    size = len(data.dataset(split))
    on_every_rank = data.overfit is not None and role_of(split) != "predict"
    ranks = Ranks() if on_every_rank else current_ranks(data.running_trainer)
    if size < ranks.world_size:
        raise ConfigError(
            f"'{split}' has {size} sample(s) for {ranks.world_size} ranks, and Lightning needs a batch on "
            "each. Use fewer devices or a larger split."
        )
    return EvaluationLoader(batches=data.evaluation_order(split, ranks), **_shared_arguments(data, split))


def _shared_arguments(data: "DataModule", split: str) -> dict[str, Any]:
    delivery = Delivery(data, split)
    return {"dataset": data.dataset(split), "delivery": delivery, "deliver": data.deliver, "running": data.running}
