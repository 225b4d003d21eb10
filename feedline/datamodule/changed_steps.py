"""A Trainer's epoch, after a resume that has changed how many steps its samples make."""

from typing import TYPE_CHECKING

from lightning.pytorch import Trainer

from feedline.lightning_internals import overfits_batches
from feedline.lightning_internals.fit_loop import set_batches_done_in_epoch

if TYPE_CHECKING:
    from feedline.datamodule.base import DataModule


def end_epoch_with_its_samples(data: "DataModule", trainer: Trainer) -> None:
    """Lightning takes the steps so far off the loader's new length, which would end the epoch too early or too late."""
    is_counted_in_steps = data.steps_per_epoch or data.feeder or trainer.limit_train_batches != 1.0
    if is_counted_in_steps or not data.cursor.position:
        return
    order, position = data.training_order(), data.cursor.position
    if data.cursor.changes_layout(order) or (data.has_new_step_size and not overfits_batches(trainer)):
        continued = data.cursor.continued(order)
        left = continued.steps_left_in_pass(position) if position % order.size else 0
        set_batches_done_in_epoch(trainer, continued.steps_left_in_pass(0) - left)
