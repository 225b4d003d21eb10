from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities.types import LRSchedulerConfig

from feedline import lightning_internals as internals
from feedline.callbacks.cadence import Cadence
from feedline.callbacks.sets import named_loaders
from feedline.datamodule.metric_names import MetricNamer
from feedline.errors import ConfigError
from feedline.util.versions import check_version

_VERSION = 1


class ValidateEvery(Cadence):
    """Runs Lightning's own validation loop on a step cadence, and at no other time.

    It replaces the Trainer's `val_check_interval` and `check_val_every_n_epoch`. Metrics of named sets are
    also published as `<metric>/<name>`.

    Args:
        steps: The period, in optimizer steps.
        start: The earliest step.
    """

    def __init__(self, steps: int, start: int = 0) -> None:
        super().__init__(steps, start)
        self.namer = MetricNamer("val")
        self._trainers_own: tuple[Any, float] | None = None
        self._plateaus: list[LRSchedulerConfig] = []
        self._validating = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.refuse_twins(trainer, ValidateEvery)
        if stage != "fit":
            return
        self._trainers_own = (internals.validation_schedule(trainer), trainer.limit_val_batches)
        self._validating = False
        # Only for a Tuner's trials, which run without callbacks.
        internals.set_validation_schedule(trainer, self.steps * trainer.accumulate_grad_batches, None, None)
        listed = internals.callbacks(trainer)
        for earlier in listed[: listed.index(self)]:
            if isinstance(earlier, EarlyStopping):  # it has already chosen epoch ends, by the old schedule
                internals.check_after_validation(earlier)
        internals.move_callback(trainer, self, 0)  # names metrics before any monitor reads them

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if trainer.limit_val_batches and not any(trainer.num_val_batches):
            raise ConfigError(
                "ValidateEvery has nothing to run. It needs a validation_step and validation data, such as the "
                "DataModule's val or val_fraction."
            )
        internals.offer_validation_after_each_batch(trainer)  # and the limit is the gate
        # At epoch ends, these would count each repeat of an old score as a lack of progress.
        schedulers = trainer.lr_scheduler_configs if trainer.limit_val_batches else []
        self._plateaus = [
            each for each in schedulers if each.reduce_on_plateau and (each.interval, each.frequency) == ("epoch", 1)
        ]
        # A checkpoint from a step that validates needs the gate open, for that step to be finished.
        self._set_gate(trainer, is_open=self._validating)
        self._validating = False

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        self._set_gate(trainer, is_open=False)
        self._validating = False
        super().on_train_batch_end(trainer, *arguments, **keywords)

    def fire(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self._set_gate(trainer, is_open=True)
        self._validating = True

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating = not trainer.sanity_checking or self._validating
        self.namer.start(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.namer.finish(trainer, list(named_loaders(trainer, "val", trainer.val_dataloaders)))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The default checkpoint now saves at validations only, and the last step need not be one.
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and saver.monitor is None and saver.every_n_epochs:
                internals.run_monitor(trainer, saver)
        self._hand_back(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._hand_back(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._hand_back(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "validating": self._validating}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("The checkpoint's ValidateEvery state", state_dict, _VERSION)
        self._validating = state_dict["validating"]

    def _set_gate(self, trainer: Trainer, *, is_open: bool) -> None:
        if self._trainers_own is not None:
            internals.set_validation_limit(trainer, self._trainers_own[1] if is_open else 0)
        for config in self._plateaus:
            internals.set_plateau_gate(config, is_open=is_open)

    def _hand_back(self, trainer: Trainer) -> None:
        if self._trainers_own is not None:
            self._set_gate(trainer, is_open=True)
            internals.set_validation_schedule(trainer, *self._trainers_own[0])
            for config in self._plateaus:
                config.interval = "epoch"
            self._trainers_own, self._plateaus = None, []
