"""Making `ModelCheckpoint` and `EarlyStopping` follow the tests that run during `fit`.

Left alone, one that monitors a test metric would fail before the first test, and later judge new weights
by an old score.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from feedline import lightning_internals as internals


class Monitors:
    """Holds the monitors of test metrics back, from its creation until `release`."""

    def __init__(self, trainer: Trainer, is_test_key: Callable[[str], bool]) -> None:
        self._monitors = [
            each
            for each in internals.callbacks(trainer)
            if isinstance(each, EarlyStopping | ModelCheckpoint) and each.monitor and is_test_key(each.monitor)
        ]
        self._latest: dict[str, Any] = {}
        self._shadows = ExitStack()
        for monitor in self._monitors:
            for hook in internals.MONITOR_HOOKS:
                held = partial(self._hold, monitor.monitor, getattr(monitor, hook))
                self._shadows.enter_context(internals.shadowed(monitor, hook, held))

    def act_on(self, trainer: Trainer, published: dict[str, Any]) -> None:
        self._latest = published
        for monitor in self._monitors:
            if monitor.monitor in published:
                internals.run_monitor(trainer, monitor)

    def release(self) -> None:
        self._shadows.close()

    def _hold(self, key: Any, hook: Callable[..., None], trainer: Trainer, *rest: Any) -> None:
        not_yet_tested = not self._latest and key not in trainer.callback_metrics
        if not (not_yet_tested or key in self._latest):  # it is validation's after all, or mistyped
            hook(trainer, *rest)
