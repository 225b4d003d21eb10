import os
import signal
import subprocess
import warnings
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from feedline import lightning_internals as internals
from feedline.callbacks.moment import KEY, Moment, has_stopped_early, save_moment
from feedline.errors import ConfigError
from feedline.media import as_text
from feedline.sampling.ranks import largest_of_ranks
from feedline.util.run_folder import checkpoint_folder
from feedline.util.signals import STOP_SIGNALS, Deferral


class GracefulStop(Callback):
    """On SIGTERM, SIGUSR1 or Ctrl-C at any rank, all finish the optimizer step, save a checkpoint and exit.

    The exit is `SystemExit(128 + signal)`. A second Ctrl-C stops at once. Where Lightning would requeue a SLURM
    job, this does.

    Args:
        path: The checkpoint's file. By default `stopped.ckpt` beside the run's checkpoints, or under SLURM the
            file from which Lightning resumes by itself.
    """

    def __init__(self, path: str | os.PathLike | None = None) -> None:
        self.path = None if path is None else os.fspath(path)
        self.how_to_resume = "To go on, give that file to fit as its ckpt_path."
        self._signals = Deferral()
        self._loaded: Moment | None = None
        self._shadows: ExitStack | None = None
        self._checked_step = 0
        self._saving = self._between_batches = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(other, GracefulStop) for other in internals.callbacks(trainer)) > 1:
            raise ConfigError("The Trainer has more than one GracefulStop. Keep one.")
        if self.path is not None and os.path.isdir(self.path) and not self.path.endswith(".ckpt"):
            raise ConfigError(f"GracefulStop's path={self.path} is a folder. Name a file, such as stopped.ckpt in it.")
        if stage == "fit":
            self._signals, self._loaded, self._shadows = Deferral(), None, ExitStack()
            self._shadows.enter_context(internals.in_place_of_signal_handlers(trainer, partial(self._listen, trainer)))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self._loaded is not None and has_stopped_early(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._shadows is not None:
            self._checked_step = trainer.global_step
            self._shadows.enter_context(internals.between_batches(trainer, partial(self._between_steps, trainer)))

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._loaded is not None:
            internals.end_restart(trainer)
            self._loaded = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_signalled(trainer, between_batches=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if too_late := self._release():
            signal.raise_signal(too_late)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._saving:
            save_moment(trainer, checkpoint, between_batches=self._between_batches)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._loaded = Moment(trainer, checkpoint) if KEY in checkpoint and trainer.training else None

    def _listen(self, trainer: Trainer) -> None:
        def announce(number: int) -> None:
            at_once = " Press Ctrl-C again to stop at once." * (number == signal.SIGINT)
            line = f"\n{signal.Signals(number).name}: finishing the step, to save a checkpoint.{at_once}\n"
            if trainer.is_global_zero:
                with suppress(OSError):  # the terminal or pipe may have gone with the signal
                    os.write(2, line.encode())  # `print` cannot be entered twice

        self._signals.begin({*STOP_SIGNALS, internals.requeue_signal(trainer) or signal.SIGTERM}, announce)

    def _release(self) -> int:
        """Returns a signal that has not been acted on, or 0."""
        self._signals.end()
        if self._shadows is not None:
            self._shadows.close()
        received, self._signals, self._shadows = self._signals.received, Deferral(), None
        return received

    def _between_steps(self, trainer: Trainer) -> None:
        if self._loaded is not None:
            self._loaded.restore_once(trainer)
        if trainer.global_step != self._checked_step:  # else gradients are still adding up
            self._checked_step = trainer.global_step
            self._stop_if_signalled(trainer, between_batches=True)

    def _stop_if_signalled(self, trainer: Trainer, *, between_batches: bool) -> None:
        if not (number := largest_of_ranks(trainer, self._signals.received)):
            return
        path = self._save(trainer, between_batches=between_batches)
        if handler := self._signals.own_handler(number):
            handler(number, None)
        if trainer.is_global_zero:
            _close_logs(trainer, 128 + number)
            requeued = number == internals.requeue_signal(trainer) and not handler and _requeue()
            with suppress(OSError):
                print(
                    f"\nStopped by {signal.Signals(number).name} at step {trainer.global_step}, and saved "
                    f"{as_text(path)}\n{'The job is requeued.' if requeued else self.how_to_resume}",
                    flush=True,
                )
        internals.let_ranks_exit(trainer)
        largest_of_ranks(trainer, 0)  # launchers kill rank 0 as soon as another has exited
        raise SystemExit(128 + number)

    def _save(self, trainer: Trainer, *, between_batches: bool) -> str:
        path = trainer.strategy.broadcast(self.path or _usual_path(trainer) if trainer.is_global_zero else "")
        # If the scheduler's patience ends during the save, the checkpoint of the stop before must still be there.
        earlier = Path(path).with_suffix(".earlier.ckpt") if trainer.is_global_zero and os.path.isfile(path) else None
        if earlier:
            os.replace(path, earlier)
        self._saving, self._between_batches = True, between_batches
        try:
            trainer.save_checkpoint(path, weights_only=False)
            trainer.strategy.checkpoint_io.teardown()  # which waits, if it writes in the background
        finally:
            self._saving = False
        if earlier:
            earlier.unlink()
        return path


def _usual_path(trainer: Trainer) -> str:
    if internals.requeue_signal(trainer):
        return internals.requeue_checkpoint_path(trainer)
    return os.path.join(checkpoint_folder(trainer), "stopped.ckpt")


def _close_logs(trainer: Trainer, status: int) -> None:
    """Now, as the process may be killed before it has exited."""
    for logger in trainer.loggers:
        logger.finalize("finished")
        if isinstance(logger, WandbLogger):
            logger.experiment.finish(status)


def _requeue() -> bool:
    job = os.environ["SLURM_JOB_ID"]
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        warnings.warn(f"The job could not be requeued, so submit it again: {error}", stacklevel=1)
        return False
    return True
