"""Heartbeats and an alarm, by which one rank's failure or death stops all the others.

They go through torch's key-value store, on a thread, so that they work during long computations.
Each rank listens to the next one's heart.
"""

import json
import os
import time
from contextlib import suppress
from textwrap import shorten
from threading import Event, Thread
from typing import Any

from mf_scale.errors import InputError
from mf_scale.runtime.options import positive_number

_BEAT, _QUICK_BEAT, _FAREWELL = 0.2, 0.005, 2.0  # Seconds.
_KINDS = (InputError, TimeoutError, ConnectionError, InterruptedError, OSError, MemoryError)


def patience() -> float:
    """The seconds of silence after which a rank counts as dead."""
    text: Any = os.environ.get("MF_SCALE_TIMEOUT", "60")
    with suppress(ValueError):
        text = float(text)
    return positive_number("MF_SCALE_TIMEOUT", text)


class Heartbeat:
    def __init__(self, store: Any, rank: int, size: int, seconds: float) -> None:
        self._store, self._rank, self._size, self._patience = store, rank, size, seconds
        self._next = (rank + 1) % size
        self._beats = self._counted = 0
        self._silence, self._looked = 0.0, time.monotonic()
        self._own: BaseException | None = None  # To be told to the others.
        self._news: BaseException | None = None
        self._everyone_came, self._closing = Event(), Event()
        self._thread = Thread(target=self._run, name="mf_scale heartbeat", daemon=True)
        self._thread.start()

    def await_everyone(self) -> None:
        while not self._everyone_came.wait(_BEAT):
            self.check()

    def has_news(self) -> bool:
        now, beats = time.monotonic(), self._beats
        # A long pause may be this process's own, as when a scheduler suspends the whole job.
        self._silence += min(now - self._looked, self._patience / 2)
        if beats != self._counted:
            self._silence = 0.0
        self._looked, self._counted = now, beats
        if self._silence > self._patience and self._news is None:
            self._sound(self._timed_out())
        return self._news is not None

    def check(self) -> None:
        if self.has_news():
            assert self._news is not None
            raise self._news

    def lose_contact(self, error: Exception) -> None:
        """An exchange broke. The rank that left may have said why."""
        self._sound(_lost(error))

    def close(self, error: BaseException | None = None) -> None:
        """Stop beating, after telling the others of any `error`."""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            error = InterruptedError("it was told to stop.")
        if not self._closing.is_set():
            self._own = error
            self._closing.set()
            self._thread.join(2 * _FAREWELL)

    def _timed_out(self) -> TimeoutError:
        seconds, remedy = f"{self._patience:g} s", "If it is only slow, raise MF_SCALE_TIMEOUT"
        if self._everyone_came.is_set():
            return TimeoutError(
                f"rank {self._next} has been silent for {seconds}, or the host at MASTER_ADDR has. "
                f"{remedy}."
            )
        return TimeoutError(
            f"rank {self._next} has not made the same call for {seconds}. {remedy}; to work on one "
            "rank only, use `with mf.alone():`."
        )

    def _sound(self, error: Exception) -> None:
        self.close(error)
        self._news = self._news or error

    def _run(self) -> None:
        try:
            self._store.add("came", 1)
            while not self._store.check(["alarm"]):
                self._store.add(f"beats/{self._rank}", 1)
                self._beats = self._store.add(f"beats/{self._next}", 0)
                if not self._everyone_came.is_set() and self._store.add("came", 0) == self._size:
                    self._everyone_came.set()
                if self._closing.wait(_BEAT if self._everyone_came.is_set() else _QUICK_BEAT):
                    if self._own is None:
                        return
                    self._store.compare_set("alarm", "", self._alarm(self._own))
            self._hear()
        except RuntimeError as error:
            self._news = self._news or _lost(error)

    def _alarm(self, error: BaseException) -> str:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        return json.dumps([kind and _KINDS.index(kind), f"on rank {self._rank}: {message}"])

    def _hear(self) -> None:
        kind, message = json.loads(self._store.get("alarm"))
        self._news = (RuntimeError if kind is None else _KINDS[kind])(message)
        # The store may live in this process, and the others have yet to read it.
        heard, end = self._store.add("heard", 1), time.monotonic() + _FAREWELL
        while self._rank == 0 and heard < self._size and time.monotonic() < end:
            time.sleep(_QUICK_BEAT)
            heard = self._store.add("heard", 0)


def _lost(error: Exception) -> ConnectionError:
    reason = shorten(str(error).rpartition("] ")[2].partition(". ")[0], 100)
    return ConnectionError(f"another rank died or cannot be reached ({reason}); see its output.")
