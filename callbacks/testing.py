import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from feedline import generators
from feedline import lightning_internals as internals
from feedline.callbacks.cadence import Cadence
from feedline.callbacks.interlude import shadowed
from feedline.callbacks.reporting import publish_scalars
from feedline.callbacks.sets import MetricNamer, load_test_sets, named_loaders, named_metric
from feedline.callbacks.test_pass import run_test_pass
from feedline.errors import ConfigError

Monitor = EarlyStopping | ModelCheckpoint


class TestEvery(Cadence):
    """Runs `test_step` over the test sets during `fit`, and leaves training undisturbed.

    A `ModelCheckpoint` or `EarlyStopping` that monitors a test metric acts after each test, and at no
    other time.

    Args:
        steps: The period, in optimizer steps.
        start: The earliest step.
        dataloaders: A loader, a list or {name: loader}. By default the DataModule's or the model's.
    """

    __test__ = False  # or pytest would collect it wherever it is imported

    def __init__(self, steps: int, start: int = 0, *, dataloaders: Any = None) -> None:
        super().__init__(steps, start)
        self.dataloaders = dataloaders
        self._namer = MetricNamer("test")
        self._sets: dict[str, Any] = {}
        self._published: dict[str, Any] = {}
        self._shadows = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._sets, self._published = {}, {}
        if stage != "fit" or trainer.limit_test_batches == 0:
            return
        self.refuse_twins(trainer, TestEvery)
        if not is_overridden("test_step", pl_module):
            raise ConfigError(f"TestEvery needs a test_step, and {type(pl_module).__name__} has none.")
        with generators.borrowed():
            given = None if self.dataloaders is None else named_loaders(trainer, "test", self.dataloaders)
            self._sets = given or load_test_sets(trainer, "TestEvery")
        if len(self._sets) > 1 and not is_param_in_hook_signature(pl_module.test_step, "dataloader_idx", min_args=3):
            raise ConfigError(f"There are {len(self._sets)} test sets, so test_step needs a dataloader_idx argument.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        # A checkpoint taken after a test must find every other callback done with the step.
        checkpoints = sum(isinstance(callback, Checkpoint) for callback in internals.callbacks(trainer))
        internals.move_callback(trainer, self, len(internals.callbacks(trainer)) - checkpoints - 1)
        for monitor in _monitors(trainer) if self._sets else []:
            for hook in ("on_train_batch_end", "on_validation_end", "on_train_epoch_end"):
                held = partial(self._unless_monitoring_tests, monitor, getattr(monitor, hook))
                self._shadows.enter_context(shadowed(monitor, hook, held))

    def fire(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        if not self._sets:
            return
        collector = run_test_pass(trainer, list(self._sets.values()))
        metrics = trainer.callback_metrics
        keys = {
            self._free_name(name, metrics): key
            for key in collector.results
            for name in (key, named_metric(key, "test", list(self._sets)))
        }
        self._published = {name: collector.results[key] for name, key in keys.items()}
        publish_scalars(trainer, self._published, [name for name, key in keys.items() if key in collector.unlogged])
        for monitor in _monitors(trainer):
            if monitor.monitor in self._published:
                internals.run_monitor(trainer, monitor)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._namer.start(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._namer.finish(trainer, trainer.test_dataloaders)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._sets = {}
        self._shadows.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _free_name(self, name: str, metrics: dict[str, Any]) -> str:
        if name not in metrics or metrics[name] is self._published.get(name):
            return name
        warnings.warn(f"Training or validation also logs '{name}', so the test's is '{name}/test'.", stacklevel=1)
        return f"{name}/test"

    def _unless_monitoring_tests(self, monitor: Any, hook: Callable[..., None], trainer: Trainer, *rest: Any) -> None:
        """Left alone, a monitor would fail before the first test, and later rank new weights by old scores."""
        value = trainer.callback_metrics.get(monitor.monitor)
        awaited = value is None and not self._published
        if not awaited and (value is None or value is not self._published.get(monitor.monitor)):
            hook(trainer, *rest)


def _monitors(trainer: Trainer) -> list[Monitor]:
    return [each for each in internals.callbacks(trainer) if isinstance(each, Monitor) and each.monitor]
