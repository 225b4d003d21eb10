import re
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.data import sized_len
from lightning.pytorch.utilities.model_helpers import is_overridden

from feedline import lightning_internals as internals
from feedline.callbacks.cadence import Cadence
from feedline.callbacks.monitors import Monitors
from feedline.callbacks.periodic_test import run_test_pass
from feedline.callbacks.sets import load_test_sets, named_loaders
from feedline.datamodule.metric_names import MetricNamer, named_metric, publish_scalars
from feedline.errors import ConfigError
from feedline.util import generators

_TEST_WORD = re.compile(r"(?<![a-z])test", re.IGNORECASE)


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
        self.namer = MetricNamer("test")
        self._sets: dict[str, Any] = {}
        self._test_only_names: list[str] = []
        self._monitors: Monitors | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if trainer.limit_test_batches == 0:
            return
        self.refuse_twins(trainer, TestEvery)
        with generators.borrowed():
            given = None if self.dataloaders is None else named_loaders(trainer, "test", self.dataloaders)
            self._sets = given or load_test_sets(trainer, "TestEvery")
        _check_testable(pl_module, self._sets)
        validated = named_loaders(trainer, "val", trainer.val_dataloaders)
        self._test_only_names = [name for name in self._sets if name not in validated and "dataloader_idx" not in name]
        self._monitors = Monitors(trainer, self._is_test_key)
        # A checkpoint taken after a test must find every other callback done with the step.
        checkpoints = sum(isinstance(callback, Checkpoint) for callback in internals.callbacks(trainer))
        internals.move_callback(trainer, self, len(internals.callbacks(trainer)) - checkpoints - 1)

    def fire(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        if self._monitors is None:
            return
        collector = run_test_pass(trainer, list(self._sets.values()))
        keys = {}
        for key in collector.results:
            named = named_metric(key, "test", list(self._sets))
            keys[named if self._is_test_key(named) else f"{named}/test"] = key
            if self._is_test_key(key):
                keys[key] = key
        published = {name: collector.results[key] for name, key in keys.items()}
        publish_scalars(trainer, published, [name for name, key in keys.items() if key in collector.unlogged])
        self._monitors.act_on(trainer, published)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.namer.start(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.namer.finish(trainer, list(named_loaders(trainer, "test", trainer.test_dataloaders)))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._monitors is not None:
            self._monitors.release()
        self._sets, self._monitors = {}, None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _is_test_key(self, key: str) -> bool:
        """Whether the key itself says that it is a test's, so that it cannot be taken for a validation's."""
        return bool(_TEST_WORD.search(key)) or any(key.endswith(f"/{name}") for name in self._test_only_names)


def _check_testable(model: LightningModule, sets: dict[str, Any]) -> None:
    if not is_overridden("test_step", model):
        raise ConfigError(f"TestEvery needs a test_step, and {type(model).__name__} has none.")
    if len(sets) > 1 and not internals.takes_dataloader_idx(model.test_step):
        raise ConfigError(f"There are {len(sets)} test sets, so test_step needs a dataloader_idx argument.")
    for name, loader in sets.items():
        if not isinstance(loader, Iterable) or sized_len(loader) == 0:
            raise ConfigError(f"TestEvery needs loaders with batches, but {name!r} is empty or a bare dataset.")
