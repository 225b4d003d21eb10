"""Using the model in the middle of training without leaving a trace."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from torchmetrics import Metric

from feedline.delivery.repeats import states_put_back
from feedline.lightning_internals import set_stage
from feedline.resuming.moment import is_sharded
from feedline.util import generators


@contextmanager
def interlude(trainer: Trainer, stage: RunningStage) -> Iterator[None]:
    """Evaluation mode, no gradients, empty torchmetrics and fixed seeds, all undone afterwards."""
    model = trainer.lightning_module
    with ExitStack() as undo:
        undo.enter_context(generators.borrowed(model.device, seed=0))
        undo.enter_context(torch.no_grad())
        undo.callback(set_stage, trainer, trainer.state.stage)
        set_stage(trainer, stage)  # transfer hooks ask `trainer.training` whether to augment
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        metrics = [module for module in model.modules() if isinstance(module, Metric)]
        undo.enter_context(states_put_back(metrics))
        for metric in metrics:
            metric.reset()
        model.eval()
        yield


def needs_all_ranks(trainer: Trainer) -> bool:
    """Whether each of several ranks holds only a part of the weights, so that all must call the model together."""
    return trainer.world_size > 1 and is_sharded(trainer)
