"""Setting a DataModule up on several ranks: they fail together, and must agree before they train."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from feedline.datamodule.changed_steps import end_epoch_with_its_samples
from feedline.datamodule.metric_names import NamedSets
from feedline.delivery.loaders import TrainingLoader
from feedline.lightning_internals import before_fit_loop, restore_loaders
from feedline.lightning_internals.checkpoints import checkpoint_before_setup
from feedline.resuming.keeper import Keeper
from feedline.resuming.stopping import Stopper
from feedline.sampling.agreement import check_ranks_agree, failing_together
from feedline.sampling.ranks import from_all_ranks, has_peers

if TYPE_CHECKING:
    from feedline.datamodule.base import DataModule


def on_all_ranks(setup: Callable[..., None]) -> Callable[..., None]:
    """Wraps the outermost `setup`, where Lightning calls it. A user's own call may be on one rank alone."""

    @wraps(setup)
    def together(data: "DataModule", *arguments: Any, **keywords: Any) -> None:
        stage, trainer = keywords.get("stage"), data.running_trainer
        if type(data).setup is not together or not isinstance(stage, TrainerFn) or trainer is None:
            return setup(data, *arguments, **keywords)
        with failing_together(trainer) if has_peers(trainer) else nullcontext():
            checkpoint = checkpoint_before_setup(trainer)
            if checkpoint:
                data.borrow_meaning(checkpoint)
            elif stage == TrainerFn.FITTING and trainer.global_step == 0:
                data.drop_borrowed_meaning()
            setup(data, *arguments, **keywords)
            opened = data.open_splits.describe() if has_peers(trainer) else {}
        if has_peers(trainer):
            check_ranks_agree(trainer, opened)
        if stage == TrainerFn.FITTING:
            before_fit_loop(trainer, partial(_begin_training, data, trainer, {}))
            Stopper.attach_by_default(trainer)
            Keeper.attach(trainer)
        if stage != TrainerFn.PREDICTING:
            role = "test" if stage == TrainerFn.TESTING else "val"
            NamedSets.attach(trainer, role, data.split_names(role))

    together.on_all_ranks = True  # type: ignore[attr-defined]
    return together


def _begin_training(data: "DataModule", trainer: Trainer, first: dict[str, int]) -> None:
    if data.fitting_trainer is not trainer or not data.sources.splits("train"):
        return
    data.cursor.position = first.setdefault("position", data.cursor.position)  # each of a Tuner's trials
    restore_loaders(trainer, TrainingLoader)
    if data.open_splits.lost:
        if data.cursor.position:  # the resume is refused now, as it may never ask for a batch
            data.cursor.enter(data.describe_stream())
        data.open_splits.forget_checkpoint()
        data.note_held_out()
    end_epoch_with_its_samples(data, trainer)
    if has_peers(trainer):
        data.cursor.follow(from_all_ranks(trainer, data.seed)[0])
        own = data.describe_batches() | data.describe_stream() | data.training_order().describe_for_ranks()
        own |= {"steps_per_epoch": data.steps_per_epoch, "the step to resume from": trainer.global_step}
        check_ranks_agree(trainer, own)
