"""What Lightning's checkpoints lack, for a run to go on from between any two steps as if it had never stopped."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from feedline import lightning_internals as internals
from feedline.callbacks.random_state import RandomState
from feedline.delivery.loaders import TrainingLoader
from feedline.util.versions import check_version

KEY, _VERSION = "feedline_graceful_stop", 1


def save_moment(trainer: Trainer, checkpoint: dict[str, Any], *, between_batches: bool) -> None:
    """With what `on_train_epoch_start` hooks usually set, as Lightning does not call them again in mid-epoch."""
    model = trainer.lightning_module
    metrics = {name: value.detach().cpu() for name, value in trainer.callback_metrics.items()}
    checkpoint[KEY] = {"version": _VERSION, "metrics": metrics}  # a scheduler may watch one from before the stop
    RandomState().on_save_checkpoint(trainer, model, checkpoint)
    if between_batches:
        internals.date_back_to_batch_end(trainer, checkpoint)
        checkpoint[KEY] |= {
            "in_epoch": not internals.is_between_epochs(trainer),
            "accumulation": trainer.accumulate_grad_batches,
            "trainable": {name: each.requires_grad for name, each in model.named_parameters()},
            "training": {name: each.training for name, each in model.named_modules()},
        }


class Moment:
    def __init__(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        self._state, self._generators = checkpoint[KEY], RandomState()
        check_version("The checkpoint's GracefulStop state", self._state, _VERSION)
        self._generators.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)

    def restore_once(self, trainer: Trainer) -> None:
        """After every `on_train_start`, and before the first epoch."""
        model, state, self._state = trainer.lightning_module, self._state, {}
        if not state:
            return
        internals.restore_loaders(trainer, TrainingLoader)
        trainer.callback_metrics.update({name: value.to(model.device) for name, value in state["metrics"].items()})
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(state.get("trainable", {}).get(name, parameter.requires_grad))
        for name, module in model.named_modules():
            module.training = state.get("training", {}).get(name, module.training)
        for callback in internals.callbacks(trainer):
            if isinstance(callback, GradientAccumulationScheduler):  # else a new value is the user's own choice
                trainer.accumulate_grad_batches = state.get("accumulation", trainer.accumulate_grad_batches)
            if isinstance(callback, StochasticWeightAveraging) and state.get("in_epoch"):
                callback.on_train_epoch_start(trainer, model)  # it puts its scheduler back, and averages only once
        self._generators.on_train_start(trainer, model)


def has_stopped_early(trainer: Trainer) -> bool:
    """Lightning restores the reason, but would train on."""
    stoppers = (each for each in internals.callbacks(trainer) if isinstance(each, EarlyStopping))
    return any(each.stopping_reason != EarlyStoppingReason.NOT_STOPPED for each in stoppers)
