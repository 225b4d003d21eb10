"""Saving a checkpoint when a run must stop: on a signal, or because its data cannot be read."""

import os
import signal
import subprocess
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from feedline import lightning_internals as internals
from feedline.delivery.loaders import Loader
from feedline.errors import ConfigError, StorageError
from feedline.lightning_internals import fit_loop
from feedline.lightning_internals.fit_loop import LoopPoint
from feedline.media import as_text
from feedline.resuming import watch
from feedline.resuming.keeper import Companion, Keeper
from feedline.resuming.moment import is_sharded
from feedline.resuming.rewinding import BeforeBatch, BeforeEvaluation
from feedline.resuming.watch import News, WaitWatch
from feedline.sampling.ranks import from_all_ranks, has_peers, largest_of_ranks
from feedline.util.run_folder import checkpoint_folder
from feedline.util.signals import STOP_SIGNALS, Deferral, is_taken, may_end_process

Waiting = Callable[[], AbstractContextManager[None]]


class Stopper(Companion):
    """What `GracefulStop` does. A DataModule adds one to a Trainer that saves checkpoints."""

    def __init__(self, path: str | os.PathLike | None = None) -> None:
        self.path = None if path is None else os.fspath(path)
        self.how_to_resume = "To go on, give that file to fit as its ckpt_path."
        self._signals = Deferral()
        self._shadows: ExitStack | None = None
        self._checked_batch = self._first_batch = 0
        self._before_wait: BeforeBatch | BeforeEvaluation | None = None
        self._at_work: tuple[Keeper, WaitWatch] | None = None

    @classmethod
    def attach_by_default(cls, trainer: Trainer) -> None:
        """Adds a stopper before the callbacks are set up, unless the user has added one."""
        others = [each for each in internals.callbacks(trainer) if type(each) is not cls]
        saves = trainer.checkpoint_callback is not None and not trainer.fast_dev_run  # type: ignore[attr-defined]
        can_agree = trainer.world_size == 1 or has_peers(trainer)
        if saves and can_agree and not any(isinstance(each, cls) for each in others):
            others.insert(0, cls())
        internals.set_callbacks(trainer, others)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if sum(isinstance(other, Stopper) for other in internals.callbacks(trainer)) > 1 and stage == "fit":
            raise ConfigError("The Trainer has more than one GracefulStop. Keep one.")
        if self.path is not None and os.path.isdir(self.path) and not self.path.endswith(".ckpt"):
            raise ConfigError(f"GracefulStop's path={self.path} is a folder. Name a file, such as stopped.ckpt in it.")
        if stage == "fit":
            self._signals, self._shadows = Deferral(), ExitStack()
            self._shadows.enter_context(internals.in_place_of_signal_handlers(trainer, partial(self._listen, trainer)))

    @contextmanager
    def during_training(self, trainer: Trainer, keeper: Keeper) -> Iterator[None]:
        self._checked_batch = self._first_batch = internals.batches_begun(trainer)
        try:
            with (
                closing(WaitWatch(trainer, self._signals, partial(self._stop_in_wait, trainer))) as waits,
                fit_loop.between_batches(trainer, partial(self._between_batches, trainer, keeper)),
                fit_loop.before_validation(trainer, partial(self._before_evaluation, trainer)),
                fit_loop.around_fetches(trainer, partial(self._before_fetch, trainer, keeper, waits), waits.end_wait),
                fit_loop.after_validation_batches(trainer, waits.wait_for_other_ranks),
            ):
                self._at_work = keeper, waits
                yield
        except SystemExit as stop:
            _close_loaders(trainer, stop)
            raise
        finally:
            self._before_wait = self._at_work = None

    @classmethod
    @contextmanager
    def watching_evaluation(cls, trainer: Trainer) -> Iterator[Waiting]:
        """Around one that a callback runs after a batch. Yields what all ranks put around each wait for a batch."""
        stopper = next((each for each in internals.callbacks(trainer) if isinstance(each, cls)), None)
        if stopper is None or stopper._at_work is None:
            yield nullcontext
            return
        keeper, waits = stopper._at_work
        keeper.begin_evaluation(trainer, up_to_date=True)
        stopper._before_evaluation(trainer)
        yield waits.waiting
        keeper.end_evaluation()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_signalled(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        too_late = self._release()
        if too_late:
            signal.raise_signal(too_late)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    def _listen(self, trainer: Trainer) -> None:
        def announce(number: int) -> None:
            at_once = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
            line = f"\n{signal.Signals(number).name}: finishing the step, to save a checkpoint.{at_once}\n"
            if trainer.is_global_zero:
                with suppress(OSError):  # the terminal or pipe may have gone with the signal
                    os.write(2, line.encode())  # `print` cannot be entered twice

        numbers = {*STOP_SIGNALS, internals.requeue_signal(trainer) or signal.SIGTERM}
        if type(self) is Stopper:  # nobody has asked for it, and the program may mean something else by SIGUSR1
            numbers -= {each for each in numbers - {signal.SIGINT, signal.SIGTERM} if is_taken(each)}
        self._signals.begin(numbers, announce)

    def _release(self) -> int:
        """Returns a signal that has not been acted on, or 0."""
        self._signals.end()
        if self._shadows is not None:
            self._shadows.close()
        received, self._signals, self._shadows = self._signals.received, Deferral(), None
        return received

    def _between_batches(self, trainer: Trainer, keeper: Keeper) -> None:
        if is_sharded(trainer) and keeper.is_accumulating(trainer):  # a checkpoint could not hold its gradients
            return
        if internals.batches_begun(trainer) != self._checked_batch:
            self._checked_batch = internals.batches_begun(trainer)
            self._stop_if_signalled(trainer)

    def _before_evaluation(self, trainer: Trainer) -> None:
        self._before_wait = BeforeEvaluation(trainer)

    def _before_fetch(self, trainer: Trainer, keeper: Keeper, waits: WaitWatch) -> None:
        if trainer.validating:
            waits.begin_wait()
        elif keeper.place is LoopPoint.BEFORE_BATCH:  # else a step is taking its own batches, and cannot be undone
            self._before_wait = BeforeBatch(trainer)
            waits.begin_wait()

    def _stop_if_signalled(self, trainer: Trainer) -> None:
        number = largest_of_ranks(trainer, self._signals.received)
        if number:
            raise self._exit(trainer, number, self._save(trainer))

    def _stop_in_wait(self, trainer: Trainer, news: News, failure: BaseException | None) -> BaseException:
        path = None
        if self._before_wait is not None and internals.batches_begun(trainer) > self._first_batch:
            with self._before_wait.rewound() as is_rewound:
                if all(from_all_ranks(trainer, is_rewound)):
                    path = self._save(trainer)
        if news.signal:
            return self._exit(trainer, news.signal, path)

        messages = from_all_ranks(trainer, None if failure is None else str(failure))
        if path is not None:
            _report(trainer, "a failed read", path, self.how_to_resume)
        _leave_together(trainer)
        rank = next(rank for rank, message in enumerate(messages) if message is not None)
        return failure or StorageError(f"Rank {rank} could not read its data: {messages[rank]}")

    def _exit(self, trainer: Trainer, number: int, path: str | None) -> SystemExit:
        handler = self._signals.own_handler(number)
        if handler:
            handler(number, None)
        if trainer.is_global_zero:
            _close_logs(trainer, 128 + number)
            requeued = number == internals.requeue_signal(trainer) and not handler and _requeue()
            advice = "The job is requeued." if requeued else self.how_to_resume
            _report(trainer, signal.Signals(number).name, path, advice)
        _leave_together(trainer)
        return SystemExit(128 + number)

    def _save(self, trainer: Trainer) -> str:
        path = trainer.strategy.broadcast(self.path or _usual_path(trainer) if trainer.is_global_zero else "")
        trainer.save_checkpoint(path, weights_only=False)
        trainer.strategy.checkpoint_io.teardown()  # which waits, if it writes in the background
        return path


def _usual_path(trainer: Trainer) -> str:
    if internals.requeue_signal(trainer):
        return internals.requeue_checkpoint_path(trainer)
    return os.path.join(checkpoint_folder(trainer), "stopped.ckpt")


def _report(trainer: Trainer, cause: str, path: str | None, advice: str) -> None:
    saved = f"and saved {as_text(path)}\n{advice}" if path else "with no new checkpoint."
    if trainer.is_global_zero:
        with suppress(OSError):
            print(f"\nStopped by {cause} at step {trainer.global_step}, {saved}", flush=True)


def _leave_together(trainer: Trainer) -> None:
    internals.let_ranks_exit(trainer)
    largest_of_ranks(trainer, 0)  # launchers kill rank 0 as soon as another has exited


def _close_loaders(trainer: Trainer, stop: SystemExit) -> None:
    """Ends the process if they do not close, as they wait for every read that they have begun."""
    if not may_end_process(stop):
        return
    deadline = threading.Timer(watch.EXIT_SECONDS, os._exit, [stop.code])
    deadline.start()
    try:
        for loader in fit_loop.training_loaders(trainer):
            if isinstance(loader, Loader):
                loader.running.close()
    finally:
        deadline.cancel()


def _close_logs(trainer: Trainer, status: int) -> None:
    """Now, as the process may be killed before it has exited."""
    for logger in trainer.loggers:
        logger.finalize("finished")
        if isinstance(logger, WandbLogger):
            logger.experiment.finish(status)


def _requeue() -> bool:
    job = os.environ["SLURM_JOB_ID"]
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    if array:
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        warnings.warn(f"The job could not be requeued, so submit it again: {error}", stacklevel=1)
        return False
    return True
