"""Turning SIGTERM and Ctrl-C into an orderly stop, while a checkpoint is kept or a command runs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self


class Signals:
    """Replaces the program's signal handlers inside a `with` block, and calls them in `stop`.

    Attributes:
        caught: the number of the signal that was received, or 0.
    """

    def __init__(self, listens: bool) -> None:
        self.caught, self._listens, self._defers = 0, listens, False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if self._listens and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._catch)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only record signals in this block, which must check `caught`, save, and call `stop`."""
        self._defers = True
        try:
            yield
        finally:
            self._defers = False
        if self.caught:
            self.stop(self.caught)

    def stop(self, number: int) -> NoReturn:
        if self.caught and callable(handler := self._previous.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _catch(self, number: int, frame: Any) -> None:
        # SIGTERM often comes from both a scheduler and torchrun, so a repeat is ignored.
        # A second Ctrl-C stops at once.
        earlier, self.caught = self.caught, number
        if earlier == number == signal.SIGINT or not (earlier or self._defers):
            self.stop(number)
