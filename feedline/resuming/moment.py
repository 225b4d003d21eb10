"""What Lightning's checkpoints lack, for a run to go on as if it had never stopped."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import move_data_to_device

from feedline import lightning_internals as internals
from feedline.delivery.loaders import TrainingLoader
from feedline.lightning_internals import logged
from feedline.lightning_internals.fit_loop import LoopPoint
from feedline.sampling.ranks import has_peers, to_first_rank
from feedline.util import generators
from feedline.util.versions import check_version

KEY, RANDOM_KEY, VERSION = "feedline_moment", "feedline_random_state", 1
_STOP_KEY = "feedline_graceful_stop"
"""Where release 0.2 kept the same things, at a stop and with no place."""


def is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy | DeepSpeedStrategy)


def pending_gradients(trainer: Trainer) -> dict[str, torch.Tensor] | None:
    """This rank's gradients in the middle of accumulation. None for a sharded model, whose strategy keeps them."""
    if is_sharded(trainer):
        return None
    parameters = trainer.lightning_module.named_parameters()
    return {name: each.grad.detach() for name, each in parameters if each.grad is not None}


def is_exact(checkpoint: dict[str, Any]) -> bool:
    return "place" in checkpoint.get(KEY, {}) or _STOP_KEY in checkpoint


def save(trainer: Trainer, checkpoint: dict[str, Any], shared: dict[str, Any], own: dict[str, Any]) -> None:
    """Add what all ranks share, and each rank's own. Rank 0 collects those, as it writes the file."""
    ranks = [move_data_to_device(own, "cpu")]
    # After an exception the other ranks may never arrive, and the parent of forked ranks has none.
    if has_peers(trainer) and trainer.state.status != TrainerStatus.INTERRUPTED:
        ranks = to_first_rank(trainer, ranks[0])
    checkpoint[RANDOM_KEY] = {"version": VERSION, "ranks": [each.pop("generators") for each in ranks]}
    checkpoint[KEY] = {"version": VERSION, **shared, "ranks": ranks}


@dataclass(frozen=True)
class Moment:
    """This rank's part of a loaded checkpoint."""

    state: dict[str, Any]
    generators: dict[str, Any] | None

    @classmethod
    def load(cls, trainer: Trainer, checkpoint: dict[str, Any]) -> "Moment":
        state = checkpoint.get(KEY) or checkpoint.get(_STOP_KEY) or {"version": VERSION}
        random = checkpoint.get(RANDOM_KEY) or {"version": VERSION, "ranks": []}
        check_version("The checkpoint's place in the training loop", state, VERSION)
        check_version("The checkpoint's random state", random, VERSION)
        state = dict(state)
        if "loops" not in checkpoint:  # the user has taken the counters out, to start the loop anew
            state.pop("place", None)
        state |= _own_part(trainer, state.pop("ranks", []))
        has_own = len(random["ranks"]) == trainer.world_size
        return cls(state, random["ranks"][trainer.global_rank] if has_own else None)

    @property
    def place(self) -> LoopPoint | None:
        return LoopPoint(self.state["place"]) if "place" in self.state else None

    def restore(self, trainer: Trainer) -> None:
        """Restores the loaders, metrics and generators.

        It follows every `on_train_start`, as hooks and loaders draw random numbers until then.
        """
        model, device = trainer.lightning_module, trainer.strategy.root_device
        state = move_data_to_device(self.state, device)
        internals.restore_loaders(trainer, TrainingLoader)
        trainer.callback_metrics.update(state.get("metrics", {}))
        logged.restore_epoch_sums(trainer, state.get("sums", {}))
        _restore_gradients(model, state.get("gradients", {}))
        for callback in internals.callbacks(trainer):
            if isinstance(callback, GradientAccumulationScheduler):  # else a new value is the user's own choice
                trainer.accumulate_grad_batches = state.get("accumulation", trainer.accumulate_grad_batches)
            if isinstance(callback, StochasticWeightAveraging) and state.get("in_epoch"):
                callback.on_train_epoch_start(trainer, model)  # it puts its scheduler back, and averages only once
        if self.generators is not None:
            generators.restore(self.generators, device)


def has_stopped_early(trainer: Trainer) -> bool:
    """Lightning restores the reason, but would train on."""
    stoppers = (each for each in internals.callbacks(trainer) if isinstance(each, EarlyStopping))
    return any(each.stopping_reason != EarlyStoppingReason.NOT_STOPPED for each in stoppers)


def _own_part(trainer: Trainer, ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """This rank's state. On another number of ranks, each gets rank 0's metrics and the mean of the gradients."""
    if len(ranks) == trainer.world_size:
        return ranks[trainer.global_rank]
    if not ranks:
        return {}
    gradients: dict[str, torch.Tensor] = {}
    for rank in ranks:
        for name, gradient in (rank.get("gradients") or {}).items():
            gradients[name] = gradient / len(ranks) + gradients.get(name, torch.zeros_like(gradient))
    return {"metrics": ranks[0]["metrics"], "gradients": gradients}


def _restore_gradients(model: LightningModule, gradients: dict[str, torch.Tensor] | None) -> None:
    if gradients is None:
        warnings.warn(
            "The checkpoint is from the middle of gradient accumulation, and cannot hold a sharded model's gradients, "
            "so the next step lacks some batches. Save and validate at multiples of accumulate_grad_batches.",
            stacklevel=1,
        )
        return
    for name, parameter in model.named_parameters():
        if name in gradients and gradients[name].shape == parameter.shape:
            parameter.grad = gradients[name].to(parameter)
