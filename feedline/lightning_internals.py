"""Every undocumented part of Lightning that Feedline relies on. Tests pin each one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.parsing import collect_init_args
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning.pytorch.utilities.types import LRSchedulerConfig

MONITOR_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
"""Where ModelCheckpoint and EarlyStopping read their metric."""

_FETCH_ACTION = "[_TrainingEpochLoop].train_dataloader_next"
"""What the profiler is told while the loop waits for a training batch."""


def batches_begun(trainer: Trainer) -> int:
    """Training batches begun in the whole run, across resumes."""
    return trainer.fit_loop.total_batch_idx + 1


def batches_begun_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.batch_idx + 1


def resumed_in_finished_epoch(trainer: Trainer) -> bool:
    """Whether Lightning is about to ask for a batch beyond the end of an epoch.

    It does so when it resumes a checkpoint from an epoch's end under `max_steps`.
    """
    epoch_is_over = batches_begun_in_epoch(trainer) >= trainer.num_training_batches
    return epoch_is_over and trainer.fit_loop.epoch_loop.restarting


def overfits_batches(trainer: Trainer) -> bool:
    return trainer.overfit_batches > 0  # type: ignore[attr-defined]


def logging_step(trainer: Trainer) -> int:
    """The x value that Lightning gives to the metrics it logs now."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def move_callback(trainer: Trainer, callback: Callback, index: int) -> None:
    """Takes effect from the next hook on: the hook in progress keeps the old list."""
    others = [other for other in callbacks(trainer) if other is not callback]
    trainer.callbacks = [*others[:index], callback, *others[index:]]  # type: ignore[attr-defined]


def set_validation_schedule(trainer: Trainer, interval: Any, every_n_epoch: int | None) -> None:
    """Read once, when `fit` sets its data up."""
    trainer.val_check_interval, trainer.check_val_every_n_epoch = interval, every_n_epoch


def set_validation_limit(trainer: Trainer, limit: float) -> None:
    """Read after every batch, and 0 skips validation."""
    trainer.limit_val_batches = limit


def set_plateau_gate(config: LRSchedulerConfig, *, is_open: bool) -> None:
    """Plateau schedulers of the "step" interval run right after a step's validation, and others' never."""
    config.interval = "step" if is_open else "never"


def check_after_validation(stopper: EarlyStopping) -> None:
    stopper._check_on_train_epoch_end = False


def run_monitor(trainer: Trainer, monitor: EarlyStopping | ModelCheckpoint) -> None:
    """Make it act on `trainer.callback_metrics` now."""
    if isinstance(monitor, EarlyStopping):
        monitor._run_early_stopping_check(trainer)
    elif not monitor._should_skip_saving_checkpoint(trainer):
        candidates = monitor._monitor_candidates(trainer)
        monitor._save_topk_checkpoint(trainer, candidates)
        monitor._save_last_checkpoint(trainer, candidates)


def to_model(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """Convert and move a batch as Lightning's loops do, through the user's transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


@contextmanager
def shadowed(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace a method on one of Lightning's objects for a while. Lightning looks hooks up at each call."""
    earlier = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


def set_stage(trainer: Trainer, stage: RunningStage | None) -> None:
    """What `trainer.training` and its siblings report."""
    trainer.state.stage = stage


def takes_dataloader_idx(step: Callable[..., Any]) -> bool:
    return is_param_in_hook_signature(step, "dataloader_idx", min_args=3)


@contextmanager
def on_each_fetch(trainer: Trainer, before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Call these around each wait for a training batch. The profiler hears of every one, whatever the loader."""
    profiler = trainer.profiler  # type: ignore[attr-defined]
    start, stop = profiler.start, profiler.stop

    def on_start(action_name: str) -> None:
        if action_name == _FETCH_ACTION:
            before()
        start(action_name)

    def on_stop(action_name: str) -> None:
        stop(action_name)
        if action_name == _FETCH_ACTION:
            after()

    with shadowed(profiler, "start", on_start), shadowed(profiler, "stop", on_stop):
        yield


def constructor_arguments(base: type) -> dict[str, Any]:
    """What was given to the `__init__` of `base` that calls this, and to those of its subclasses, which win."""
    given = collect_init_args(sys._getframe(1), [], classes=(base,))
    return {name: value for arguments in given for name, value in arguments.items()}


class OptionalLoaders:
    """A DataModule's `<role>_dataloader` that Lightning takes for undefined while there is no such set.

    Lightning would otherwise warn of an empty loader, or of one that the model has no step for. It looks
    through `__wrapped__` to tell whether a hook is overridden.
    """

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __get__(self, data: Any, _owner: Any = None) -> Callable[..., Any]:
        if data is None:
            return self._hook
        bound: Any = partial(self._hook, data)
        if not data.split_names(self._hook.__name__.removesuffix("_dataloader")):
            bound.__wrapped__ = getattr(LightningDataModule, self._hook.__name__)
        return bound
