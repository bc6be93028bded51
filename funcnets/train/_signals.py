"""Ctrl-C and SIGTERM during `fit`.

A signal that raises between donating the old state and keeping the new loses both, and one that
raises while a batch changes hands loses that. So signals are held back, except while the user's
code or the compiler runs, either of which may take any time.
"""

import itertools
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.experimental.multihost_utils import reached_preemption_sync_point

_STEPS = itertools.count()  # JAX wants one count for the whole process, with no gaps


class Signals:
    """A context. In a run that `saves`, SIGTERM raises `SystemExit` in place of ending at once."""

    def __init__(self, saves: bool):
        self._saves = saves
        # Then JAX hears SIGTERM, and finds a step at which all processes can stop.
        self.shared = saves and jax.distributed.is_initialized()
        self.shared &= jax.config.values["jax_enable_preemption_service"]
        self._before: dict[int, Any] = {}
        self._held: dict[int, Any] = {}  # each with the frame that it came in
        self._raised: set[int] = set()
        self._is_open = self._passed_on = False

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                handler = signal.getsignal(number)
                ends = (number, handler) == (signal.SIGTERM, signal.SIG_DFL)
                if callable(handler) or (ends and self._saves and not self.shared):
                    self._before[number] = handler
                    signal.signal(number, self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._hear:
                signal.signal(number, handler)
        self._held = {n: frame for n, frame in self._held.items() if n not in self._raised}
        self.deliver()

    def during[Result](self, f: Callable[..., Result], *args: object) -> Result:
        """`f(*args)`, which a signal may interrupt."""
        self._is_open = True
        try:
            if self._held:
                self.deliver()
            return f(*args)
        finally:
            self._is_open = False

    def deliver(self) -> None:
        was_open, self._is_open = self._is_open, False
        while self._held:
            number, frame = self._held.popitem()
            self._raised.add(number)
            (self._before[number] or _terminate)(number, frame)
            self._raised.remove(number)
        self._is_open = was_open

    def all_stop(self) -> bool:
        """Whether all processes stop after this step. Each asks after every step."""
        return reached_preemption_sync_point(next(_STEPS))

    def stop(self) -> NoReturn:
        raise KeyboardInterrupt if self._passed_on else SystemExit(128 + signal.SIGTERM)

    def _hear(self, number: int, frame: object) -> None:
        if self.shared and not self._passed_on and signal.SIGTERM not in self._before:
            self._passed_on = True
            return signal.raise_signal(signal.SIGTERM)
        self._held[number] = frame
        if self._is_open:
            self.deliver()


def _terminate(number: int, _: object) -> NoReturn:
    raise SystemExit(128 + number)  # the status that a shell gives for it
