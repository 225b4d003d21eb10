"""The callback that a DataModule adds to its Trainer, so that every checkpoint resumes exactly."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden

from feedline import lightning_internals as internals
from feedline.lightning_internals import fit_loop, logged
from feedline.lightning_internals.fit_loop import LoopPoint
from feedline.resuming import moment
from feedline.resuming.flags import FlagRecord
from feedline.resuming.moment import Moment
from feedline.resuming.schedules import Schedules
from feedline.resuming.writing import WholeFileIO
from feedline.util import generators


class Companion(Callback):
    """A callback that needs a `Keeper`, and acts for as long as the training loop runs."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            Keeper.attach(trainer)

    @contextmanager
    def during_training(self, trainer: Trainer, keeper: "Keeper") -> Iterator[None]:
        yield


class Keeper(internals.FitLoopRunner):
    """Follows the training loop, puts its moment in every checkpoint, and goes on from a loaded one."""

    def __init__(self) -> None:
        self.place: LoopPoint | None = None
        """Where the loop is. None before training, and where the loop could not go on from."""
        self._loaded: Moment | None = None
        self._flags: FlagRecord | None = None
        """The recorded flags, or None before training. They are read only between hooks, as a hook may switch modes for
        a moment."""
        self._schedules = Schedules([], {})
        self._step_before_batch: int | None = None
        self._before_evaluation: dict[str, Any] = {}
        """What the evaluation in progress disturbs, as it was before."""
        self._hook_shadows = ExitStack()

    @classmethod
    def attach(cls, trainer: Trainer) -> None:
        """During `setup`. It stays after `fit`, for the checkpoints that are saved then."""
        others = [each for each in internals.callbacks(trainer) if not isinstance(each, cls)]
        first_saver = next((index for index, each in enumerate(others) if isinstance(each, Checkpoint)), len(others))
        internals.set_callbacks(trainer, [*others[:first_saver], cls(), *others[first_saver:]])
        internals.hand_fit_loop_to_runner(trainer)
        fit_loop.replace_checkpoint_io(trainer, TorchCheckpointIO, WholeFileIO())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.attach(trainer)

    def run_fit_loop(self, trainer: Trainer) -> None:
        loaded, self._loaded = self._loaded, None
        self.place = None if loaded is None else loaded.place
        if loaded is not None and moment.has_stopped_early(trainer) and (loaded.place or "metrics" in loaded.state):
            rank_zero_info("The checkpoint's run has stopped early. To train on, leave its EarlyStopping out.")
            trainer.should_stop = True
        with ExitStack() as stack:
            for companion in internals.callbacks(trainer):
                if isinstance(companion, Companion):
                    stack.enter_context(companion.during_training(trainer, self))
            stack.enter_context(fit_loop.reporting_places(trainer, self._come_to))
            stack.enter_context(fit_loop.before_validation(trainer, partial(self.begin_evaluation, trainer)))
            stack.callback(self._hook_shadows.close)
            restore = partial(self._restore, trainer, loaded)
            if loaded is not None and loaded.place is not None:
                fit_loop.run_from(trainer, loaded.place, loaded.state["epoch"], restore)
            else:
                fit_loop.run_as_lightning_does(trainer, restore)

    def is_accumulating(self, trainer: Trainer) -> bool:
        """Whether the latest batch has left gradients that no optimizer has used."""
        return self._step_before_batch == trainer.global_step

    def begin_evaluation(self, trainer: Trainer, *, up_to_date: bool = False) -> None:
        """A checkpoint from inside an evaluation goes on from before it."""
        self._before_evaluation = self._own_state(trainer, up_to_date=up_to_date)

    def end_evaluation(self) -> None:
        self._before_evaluation = {}

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._call_ahead_of_savers(trainer, "on_train_batch_end", outputs, batch, batch_idx)
        if self._flags is not None:
            self._flags.read()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._flags is not None:  # the model's hook comes next, and then the savers'
            fit_loop.after_next_call(self._hook_shadows, pl_module, "on_train_epoch_end", self._flags.find_parts)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.place is LoopPoint.AFTER_VALIDATION:
            self._call_ahead_of_savers(trainer, "on_validation_end")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._flags is None:  # a Tuner saves before training, and goes back to that checkpoint
            return
        is_interrupted = trainer.state.status == TrainerStatus.INTERRUPTED
        if self._before_evaluation and self.place is LoopPoint.AFTER_BATCH:
            own = dict(self._before_evaluation)
        else:
            own = self._own_state(trainer, up_to_date=not is_interrupted)
        if self.is_accumulating(trainer) and self.place is not None:
            own["gradients"] = moment.pending_gradients(trainer)
        shared: dict[str, Any] = self._flags.changed()
        scheduled = self._schedules.changed()
        if scheduled:
            shared["scheduled"] = scheduled
        if self.place is not None and not is_interrupted:
            place, epoch = fit_loop.place_to_go_on_from(trainer, self.place)
            shared |= {"place": place.value, "epoch": epoch, "in_epoch": place.is_in_epoch}
            shared["accumulation"] = trainer.accumulate_grad_batches
        moment.save(trainer, checkpoint, shared, own)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.training:
            self._loaded = Moment.load(trainer, checkpoint)

    def _restore(self, trainer: Trainer, loaded: Moment | None) -> None:
        self._flags = FlagRecord(trainer.lightning_module)
        code: list[Any] = getattr(getattr(trainer, "datamodule", None), "training_code", list)()
        self._schedules = Schedules(code, loaded.state.get("scheduled", {}) if loaded else {})
        self._schedules.begin()
        if loaded is not None:
            self._flags.restore(loaded.state)
            loaded.restore(trainer)
            self._step_before_batch = trainer.global_step if "gradients" in loaded.state else None

    def _come_to(self, place: LoopPoint | None) -> None:
        self._hook_shadows.close()
        if self._flags is not None:
            if place is LoopPoint.AFTER_BATCH:
                self._flags.read()
            elif place is LoopPoint.BEFORE_BATCH and self.place is not LoopPoint.AFTER_BATCH:
                self._flags.find_parts()  # the hooks of an epoch's start or of a validation have run
        if place is LoopPoint.AFTER_EPOCH:
            self._schedules.begin()
        elif place is LoopPoint.BEFORE_BATCH:
            self._schedules.end()
        self.place = place
        if place is not LoopPoint.AFTER_VALIDATION:
            self.end_evaluation()

    def _own_state(self, trainer: Trainer, *, up_to_date: bool) -> dict[str, Any]:
        sums_go_on = self.place is not None and fit_loop.place_to_go_on_from(trainer, self.place)[0].is_in_epoch
        return {
            "generators": generators.capture(trainer.strategy.root_device),
            "metrics": logged.latest_metrics(trainer, up_to_date=up_to_date),
            "sums": logged.epoch_sums(trainer) if sums_go_on else {},
        }

    def _call_ahead_of_savers(self, trainer: Trainer, hook: str, *arguments: Any) -> None:
        """Lightning calls the model's hook after the savers', so their checkpoints would lack what it does."""
        model = trainer.lightning_module
        if is_overridden(hook, model):
            fit_loop.call_model_hook(trainer, hook, *arguments)
            self._hook_shadows.enter_context(internals.shadowed(model, hook, None))  # which Lightning skips
