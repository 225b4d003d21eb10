"""Callbacks that send a run real signals."""

import os
import signal
import time
from pathlib import Path

from lightning.pytorch import Callback


class StopAt(Callback):
    """Is steered through the environment, so that a command can stay unchanged."""

    def on_before_backward(self, trainer, *_):
        if str(trainer.global_step + 1) == os.environ.get("STOP_AT"):
            signal.raise_signal(signal.SIGTERM)
        if "SLOW_STEPS" in os.environ and trainer.is_global_zero:
            Path("progress").write_text(str(trainer.global_step))
            time.sleep(0.2)


SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]


class SignalIn(Callback):
    """Signals in the first call of a hook from a step on."""

    def __init__(self, hook, step, *numbers):
        self.step, self.numbers = step, list(numbers or [signal.SIGTERM])
        setattr(self, hook, self.send)

    def send(self, trainer, *_, **__):
        while trainer.global_step >= self.step and self.numbers:
            signal.raise_signal(self.numbers.pop())
