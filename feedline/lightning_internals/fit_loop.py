"""Where Lightning's training loop stands, and how it goes on from there after a restart.

Lightning guesses that from its counters, and skips whatever was still to come of the step and the epoch.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from enum import StrEnum
from functools import partial
from typing import Any

from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from feedline.lightning_internals import shadowed
from feedline.lightning_internals.logged import forget_epoch_end_logs, forget_restored_sums, undefined_epoch_end_logs

Action = Callable[[], None]


class LoopPoint(StrEnum):
    """A point of the loop from which it can go on. Checkpoints hold these values."""

    BEFORE_EPOCH = "before an epoch"
    BEFORE_BATCH = "before a batch"
    AFTER_BATCH = "after a batch"
    """A validation may be due."""
    AFTER_VALIDATION = "after a validation"
    """The plateau schedulers that count steps are due."""
    AFTER_EPOCH = "after an epoch"
    """The plateau schedulers that count epochs are due."""

    @property
    def is_in_epoch(self) -> bool:
        return self not in (LoopPoint.BEFORE_EPOCH, LoopPoint.AFTER_EPOCH)


def preceded(owner: Any, name: str, act: Action) -> AbstractContextManager[None]:
    """A block in which `act` runs before each call of a method."""
    method = getattr(owner, name)

    def act_first(*arguments: Any) -> Any:
        act()
        return method(*arguments)

    return shadowed(owner, name, act_first)


def followed(owner: Any, name: str, act: Action) -> AbstractContextManager[None]:
    """A block in which `act` runs after each call of a method that takes no arguments and returns nothing."""
    method = getattr(owner, name)

    def act_last() -> None:
        method()
        act()

    return shadowed(owner, name, act_last)


def after_next_call(shadows: ExitStack, owner: Any, name: str, act: Action) -> None:
    """Like `followed`, but `shadows` is closed before the method runs, as a model's hook may copy or pickle it."""

    def act_last() -> None:
        shadows.close()
        getattr(owner, name)()
        act()

    shadows.enter_context(shadowed(owner, name, act_last))


@contextmanager
def reporting_places(trainer: Trainer, report: Callable[[LoopPoint | None], None]) -> Iterator[None]:
    """`report` hears of each place that the loop comes to, and None when it enters a batch or an epoch's start."""
    steps, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress
    places = [
        (epochs, "increment_ready", None),
        (steps, "advance", LoopPoint.BEFORE_BATCH),
        (steps.batch_progress, "increment_ready", None),
        (steps.batch_progress, "increment_processed", LoopPoint.AFTER_BATCH),
        (steps.val_loop, "_on_evaluation_end", LoopPoint.AFTER_VALIDATION),
        (epochs, "increment_processed", LoopPoint.AFTER_EPOCH),
        (epochs, "increment_completed", LoopPoint.BEFORE_EPOCH),
    ]
    with ExitStack() as stack:
        for owner, name, place in places:
            stack.enter_context(preceded(owner, name, partial(report, place)))
        yield


def place_to_go_on_from(trainer: Trainer, place: LoopPoint) -> tuple[LoopPoint, int]:
    """Where to resume, and in which epoch.

    Lightning ends an epoch that `max_steps` or a stop has cut short, but the rest is still to do.
    """
    steps = trainer.fit_loop.epoch_loop
    at_limit = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    if place.is_in_epoch or not at_limit or steps._num_ready_batches_reached():
        return place, trainer.current_epoch
    if place is LoopPoint.BEFORE_EPOCH:
        return LoopPoint.BEFORE_BATCH, trainer.current_epoch - 1
    return LoopPoint.BEFORE_BATCH, trainer.current_epoch


def run_from(trainer: Trainer, place: LoopPoint, epoch: int, restore: Action) -> None:
    """Runs the loop from a checkpoint's place. `restore` is called after every `on_train_start`."""
    loop = trainer.fit_loop
    begun = epoch if place is LoopPoint.BEFORE_EPOCH else epoch + 1
    for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
        vars(epochs).update(ready=begun, started=begun, processed=epoch, completed=epoch)
    loop._restarting |= place.is_in_epoch  # only then do loaders get their states
    loop.setup_data()
    _Loop.restarting.fset(loop, False)  # type: ignore[attr-defined]
    if not _has_work(trainer, place, epoch):
        restore()
        return

    loop.reset()
    loop.on_run_start()
    restore()
    batches_before = loop.total_batch_idx
    if place.is_in_epoch:
        _finish_epoch(trainer, place)
    elif place is LoopPoint.AFTER_EPOCH:
        _step_plateaus_of_epoch(trainer)
    loop.on_iteration_done()
    while not loop.done:
        try:
            loop.on_advance_start()
            loop.advance()
            loop.on_advance_end()
        except StopIteration:
            break
        finally:
            loop.on_iteration_done()
    try:
        loop.on_run_end()
    except Exception as error:
        if loop.total_batch_idx > batches_before:
            raise
        _warn_of_lost_outputs("on_train_end is left out", repr(error))


def _has_work(trainer: Trainer, place: LoopPoint, epoch: int) -> bool:
    """A run that has taken its last step may still owe that step's validation, and the epoch's end."""
    loop = trainer.fit_loop
    if place in (LoopPoint.BEFORE_EPOCH, LoopPoint.BEFORE_BATCH):
        return not loop.skip
    is_past_last_epoch = loop.max_epochs is not None and 0 <= loop.max_epochs <= epoch
    return bool(trainer.limit_train_batches and loop.max_batches) and not is_past_last_epoch


def _finish_epoch(trainer: Trainer, place: LoopPoint) -> None:
    loop, steps = trainer.fit_loop, trainer.fit_loop.epoch_loop
    loop._restart_stage = RestartStage.RESTARTED_MID_EPOCH  # so that it tells the samplers, and calls no hook
    type(loop).on_advance_start(loop)
    batches: Any = steps.batch_progress
    batches.is_last_batch |= batches.current.ready >= trainer.num_training_batches  # the epoch may have shrunk
    if batches.current.completed < batches.current.processed:
        batches.increment_completed()
    if batches.current.ready:
        trainer._logger_connector._first_loop_iter = False  # or the next log would begin its sum anew
    if place is not LoopPoint.BEFORE_BATCH:
        steps._skip_next_val = place is LoopPoint.AFTER_VALIDATION
        steps.on_advance_end(loop._data_fetcher)  # type: ignore[arg-type]
    batches_before = batches.total.ready
    with shadowed(steps, "reset", lambda: None):
        loop.advance()
    if batches.total.ready > batches_before:
        loop.on_advance_end()
    else:
        _end_epoch_without_batches(trainer)
    forget_restored_sums(trainer)


def _end_epoch_without_batches(trainer: Trainer) -> None:
    """Like the loop's `on_advance_end`, but its hooks may fail for want of what they gather from the steps."""
    loop, logs = trainer.fit_loop, trainer._logger_connector
    logs.epoch_end_reached()
    loop.epoch_progress.increment_processed()
    failure = _try_epoch_end_hooks(trainer)
    if not trainer.strategy.reduce_boolean_decision(failure is not None, all=False):
        call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
    else:
        forget_epoch_end_logs(trainer)
        left_out = f"on_train_epoch_end is left out for epoch {trainer.current_epoch}"
        _warn_of_lost_outputs(left_out, failure or "it has failed on another rank")
    logs.on_epoch_end()
    _step_plateaus(trainer)
    loop.epoch_loop._batches_that_stepped -= 1  # so that the epoch is logged at its last step
    logs.update_train_epoch_metrics()
    loop.epoch_loop._batches_that_stepped += 1
    loop.epoch_progress.increment_completed()


def _try_epoch_end_hooks(trainer: Trainer) -> str | None:
    """Returns what went wrong, if anything."""
    try:
        call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
        call_model_hook(trainer, "on_train_epoch_end")
    except Exception as error:
        return repr(error)
    undefined = undefined_epoch_end_logs(trainer)  # such as the mean of an empty list
    return f"{', '.join(undefined)} came out as NaN" if undefined else None


def _warn_of_lost_outputs(left_out: str, failure: str) -> None:
    warnings.warn(
        f"{left_out}, as all its batches came before the checkpoint, which does not hold what the hook gathers from "
        f"them: {failure}",
        stacklevel=1,
    )


def _step_plateaus_of_epoch(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_progress.increment_processed()
    _step_plateaus(trainer)
    trainer.fit_loop.epoch_progress.increment_completed()


def _step_plateaus(trainer: Trainer) -> None:
    loop = trainer.fit_loop
    if loop.epoch_loop._num_ready_batches_reached():
        # A scheduler that is new in this run may watch a metric that the checkpoint lacks.
        with suppress(MisconfigurationException):
            loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def run_as_lightning_does(trainer: Trainer, restore: Action) -> None:
    """Runs the loop for a new run, or a checkpoint that names no place.

    `restore` is called after every `on_train_start`.
    """
    loop = trainer.fit_loop

    def end_restart() -> None:
        """Lightning would skip the plateau schedulers at the end of the epoch in which it resumed."""
        loop._restarting = False

    with (
        followed(loop, "on_run_start", restore),
        preceded(loop.epoch_loop.batch_progress, "increment_started", end_restart),
    ):
        type(loop).run(loop)


@contextmanager
def between_batches(trainer: Trainer, act: Action) -> Iterator[None]:
    """Call this before each epoch and each training batch, when all that followed the batch before is done."""
    with preceded(trainer.fit_loop, "on_advance_start", act), preceded(trainer.fit_loop.epoch_loop, "advance", act):
        yield


def before_validation(trainer: Trainer, act: Action) -> AbstractContextManager[None]:
    """Call this before any hook of a validation in `fit`, and before a `DataLoader` draws its seed."""
    return preceded(trainer.fit_loop.epoch_loop.val_loop, "run", act)


def after_validation_batches(trainer: Trainer, act: Action) -> AbstractContextManager[None]:
    """Call this when a validation set in `fit` has no batch left, before the ranks reduce what they have logged."""
    return preceded(trainer.fit_loop.epoch_loop.val_loop, "_store_dataloader_outputs", act)


@contextmanager
def around_fetches(trainer: Trainer, before: Action, after: Action) -> Iterator[None]:
    """Call these around each wait for a training or validation batch. `after` runs in a `finally` clause."""
    with ExitStack() as stack:
        for loop in (trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
            stack.enter_context(preceded(loop, "_on_before_fetch", before))
            stack.enter_context(followed(loop, "_on_after_fetch", after))
        yield


def set_batches_done_in_epoch(trainer: Trainer, count: int) -> None:
    """Corrects the count of an epoch that has begun, before the fit loop starts. The run's totals stay as they are."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    if batches.ready:
        shift = count - batches.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(batches, name, getattr(batches, name) + shift)


def training_loaders(trainer: Trainer) -> list[Any]:
    return getattr(trainer.fit_loop._combined_loader, "flattened", [])


def call_model_hook(trainer: Trainer, name: str, *arguments: Any) -> None:
    call._call_lightning_module_hook(trainer, name, *arguments)


def replace_checkpoint_io(trainer: Trainer, old: type[CheckpointIO], new: CheckpointIO) -> None:
    """Replaces the plugin that writes checkpoints if it is of exactly that type, also inside an asynchronous one."""
    owner: Any = trainer.strategy
    while isinstance(owner.checkpoint_io, _WrappingCheckpointIO):
        owner = owner.checkpoint_io
    if type(owner.checkpoint_io) is old:
        owner._checkpoint_io = new
