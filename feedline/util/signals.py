"""Putting signals off until the program is at a point where it can stop."""

import signal
import sys
import threading
from collections.abc import Callable, Collection
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Deferral:
    """Between `begin` and `end` a signal is only noted, except that a second Ctrl-C interrupts."""

    def __init__(self) -> None:
        self.received = 0
        """The first signal's number."""
        self._interrupted = False
        self._interruption: BaseException | None = None
        self._earlier: dict[int, Any] = {}

    def begin(self, signals: Collection[int], announce: Callable[[int], None]) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python lets no other thread handle signals

        def note(number: int, frame: Any) -> None:
            interruption, self._interruption = self._interruption, None
            if interruption is not None:
                raise interruption
            if number == signal.SIGINT and self._interrupted:
                raise KeyboardInterrupt
            self._interrupted |= number == signal.SIGINT
            if not self.received:
                self.received = number
                announce(number)

        self._earlier = {number: signal.signal(number, note) for number in signals}

    def interrupt(self, exception: BaseException) -> None:
        """Raises this in the main thread from another, even if that is waiting for something."""
        main = threading.main_thread().ident
        if self._earlier and main is not None and hasattr(signal, "pthread_kill"):
            self._interruption = exception
            signal.pthread_kill(main, signal.SIGTERM)

    def cancel_interruption(self) -> None:
        self._interruption = None

    def own_handler(self, number: int) -> Callable[..., Any] | None:
        """The one that the program had installed, if any."""
        handler = self._earlier.get(number)
        return handler if callable(handler) and handler is not signal.default_int_handler else None

    def end(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._earlier = {}


def is_taken(number: int) -> bool:
    """Whether the program handles or ignores this signal itself."""
    return signal.getsignal(number) != signal.SIG_DFL


def may_end_process(stop: SystemExit) -> bool:
    """Whether a stop may skip all cleaning up. After Ctrl-C, or in a notebook, someone may want to go on."""
    is_interactive = hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules
    by_signal = isinstance(stop.code, int) and stop.code - 128 in signal.valid_signals()
    return by_signal and stop.code != 128 + signal.SIGINT and not is_interactive
