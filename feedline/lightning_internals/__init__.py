"""This package holds every undocumented part of Lightning that Feedline relies on. Tests pin each one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.core import saving
from lightning.pytorch.plugins.environments import SLURMEnvironment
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


def batches_in_checkpoint(checkpoint: dict[str, Any]) -> int:
    return checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"]


def batches_begun_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.batch_idx + 1


def resumed_in_finished_epoch(trainer: Trainer) -> bool:
    """Whether Lightning is about to ask for a batch beyond the end of an epoch.

    It does so when it resumes a checkpoint from an epoch's end under `max_steps`.
    """
    epoch_is_over = batches_begun_in_epoch(trainer) >= trainer.num_training_batches
    return epoch_is_over and trainer.fit_loop.epoch_loop.restarting


def batches_spent_before_resume(trainer: Trainer) -> int:
    """This epoch's batches so far, where Lightning would go on asking a loader that is shorter than its partners."""
    loop, combined = trainer.fit_loop, trainer.fit_loop._combined_loader
    runs_to_its_end = combined is not None and combined._mode == "max_size"
    return batches_begun_in_epoch(trainer) if runs_to_its_end and loop.is_resuming else 0


class FitLoopRunner(Callback):
    """A callback that runs the training loop in Lightning's place. A Tuner's trials have no callbacks."""

    def run_fit_loop(self, trainer: Trainer) -> None:
        raise NotImplementedError


def hand_fit_loop_to_runner(trainer: Trainer) -> None:
    if "run" not in vars(trainer.fit_loop):
        before_fit_loop(trainer, None)


def before_fit_loop(trainer: Trainer, prepare: Callable[[], None] | None) -> None:
    """Call this on every rank once the checkpoint is loaded, and before each trial of a `Tuner`."""
    trainer.fit_loop.run = partial(_run_fit_loop, trainer.fit_loop, prepare)  # type: ignore[method-assign]


def _run_fit_loop(loop: Any, prepare: Callable[[], None] | None) -> None:
    if not any(loop._combined_loader_states_to_load):  # in version 1, fewer of our loaders had a state
        loop._combined_loader_states_to_load = []
    if prepare is not None:
        prepare()
    runner = next((each for each in callbacks(loop.trainer) if isinstance(each, FitLoopRunner)), None)
    if runner is None:
        type(loop).run(loop)
    else:
        runner.run_fit_loop(loop.trainer)


def collective_timeout(trainer: Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def overfits_batches(trainer: Trainer) -> bool:
    return trainer.overfit_batches > 0  # type: ignore[attr-defined]


def logging_step(trainer: Trainer) -> int:
    """The x value that Lightning gives to the metrics it logs now."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def set_callbacks(trainer: Trainer, listed: list[Callback]) -> None:
    """Takes effect from the next hook on: the hook in progress keeps the old list."""
    trainer.callbacks = listed  # type: ignore[attr-defined]


def move_callback(trainer: Trainer, callback: Callback, index: int) -> None:
    others = [other for other in callbacks(trainer) if other is not callback]
    set_callbacks(trainer, [*others[:index], callback, *others[index:]])


def validation_schedule(trainer: Any) -> tuple[Any, int | None, float | None]:
    interval = getattr(trainer, "val_check_interval", 1.0)  # unset where it was given as a time
    return interval, trainer.check_val_every_n_epoch, trainer._val_check_time_interval


def set_validation_schedule(trainer: Any, interval: Any, every_n_epoch: int | None, seconds: float | None) -> None:
    """Read when `fit` sets its data up."""
    trainer.val_check_interval, trainer.check_val_every_n_epoch = interval, every_n_epoch
    trainer._val_check_time_interval = seconds


def offer_validation_after_each_batch(trainer: Trainer) -> None:
    trainer.val_check_interval = trainer.val_check_batch = 1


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


def saved_at_this_step(trainer: Trainer, saver: ModelCheckpoint) -> str | None:
    return saver._last_checkpoint_saved if saver._last_global_step_saved == trainer.global_step else None


def to_model(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """Convert and move a batch as Lightning's loops do, through the user's transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def shadowed(owner: Any, name: str, replacement: Any) -> AbstractContextManager[Any]:
    """Replace a method on one of Lightning's objects for a while. Lightning looks hooks up at each call."""
    return patch.object(owner, name, replacement)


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


def restore_loaders(trainer: Trainer, kind: type) -> None:
    """Lightning leaves their states out after an epoch's end, and if `estimated_stepping_batches` made them early."""
    loop = trainer.fit_loop
    stateful = [each for each in getattr(loop._combined_loader, "flattened", ()) if hasattr(each, "load_state_dict")]
    if len(stateful) == len(loop._combined_loader_states_to_load) and all(isinstance(each, kind) for each in stateful):
        for loader, state in zip(stateful, loop._combined_loader_states_to_load, strict=True):
            loader.load_state_dict(state)
        loop._combined_loader_states_to_load = []


def in_place_of_signal_handlers(trainer: Trainer, install: Callable[[], None]) -> AbstractContextManager[None]:
    """Lightning's own save or broadcast inside the handler, in the middle of whatever the signal interrupted."""
    return shadowed(trainer._signal_connector, "register_signal_handlers", install)


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal on which Lightning would requeue this SLURM job, if it is one."""
    cluster = trainer._accelerator_connector.cluster_environment
    return cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None


def requeue_checkpoint_path(trainer: Trainer) -> str:
    """A new file, from which `fit` resumes by itself under SLURM."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def let_ranks_exit(trainer: Trainer) -> None:
    """Rank 0 watches the ranks that it started, and kills itself if one exits with another status than 0."""
    getattr(trainer.strategy.launcher, "procs", []).clear()


def asked_by_fabric() -> bool:
    """Whether the caller of the function that calls this is Fabric."""
    return sys._getframe(2).f_globals.get("__name__") in ("lightning.fabric.fabric", "lightning_fabric.fabric")


def constructor_arguments(base: type) -> dict[str, Any]:
    """What was given to the `__init__` of `base` that calls this, and to those of its subclasses, which win."""
    given = collect_init_args(sys._getframe(1), [], classes=(base,))
    return {name: value for arguments in given for name, value in arguments.items()}


def upgrading_arguments(upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> AbstractContextManager[Any]:
    """A block in which `load_from_checkpoint` passes a checkpoint's arguments through `upgrade`."""
    convert = saving._convert_loaded_hparams
    return patch.object(saving, "_convert_loaded_hparams", lambda *stored: upgrade(convert(*stored)))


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
