"""Heartbeats, by which one rank's failure or death stops all the others.

A thread exchanges them through torch's key-value store, so they continue during long computations.
Each rank monitors the next one. A rank that fails writes its error under the key "failure".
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

_BEAT, _QUICK_BEAT, _SHUTDOWN_WAIT = 0.2, 0.005, 2.0  # Seconds.
_ERROR_TYPES = (InputError, TimeoutError, ConnectionError, InterruptedError, OSError, MemoryError)


def timeout_seconds() -> float:
    """How long a rank may go without a heartbeat before it counts as dead."""
    text: Any = os.environ.get("MF_SCALE_TIMEOUT", "60")
    with suppress(ValueError):
        text = float(text)
    return positive_number("MF_SCALE_TIMEOUT", text)


class Heartbeat:
    def __init__(self, store: Any, rank: int, size: int, seconds: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, seconds
        self._next = (rank + 1) % size
        self._beats = self._last_beats = 0
        self._silence, self._last_check = 0.0, time.monotonic()
        self._own_error: BaseException | None = None  # This rank's error, to publish to the others.
        self._failure: BaseException | None = None
        self._all_joined, self._closing = Event(), Event()
        self._thread = Thread(target=self._run, name="mf_scale heartbeat", daemon=True)
        self._thread.start()

    def wait_for_all(self) -> None:
        while not self._all_joined.wait(_BEAT):
            self.check()

    def failure(self) -> BaseException | None:
        now, beats = time.monotonic(), self._beats
        # Cap each pause: this process may have been suspended too, with the whole job.
        self._silence += min(now - self._last_check, self._timeout / 2)
        if beats != self._last_beats:
            self._silence = 0.0
        self._last_check, self._last_beats = now, beats
        if self._silence > self._timeout and self._failure is None:
            self._fail(self._timed_out())
        return self._failure

    def check(self) -> None:
        if (failure := self.failure()) is not None:
            raise failure

    def report_broken_exchange(self, error: Exception) -> None:
        """Record a lost connection, unless the rank that left has published its own error."""
        self._fail(_connection_error(error))

    def close(self, error: BaseException | None = None) -> None:
        """Stop the heartbeat, after publishing any `error` to the other ranks."""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            error = InterruptedError("it was told to stop.")
        if not self._closing.is_set():
            self._own_error = error
            self._closing.set()
            self._thread.join(2 * _SHUTDOWN_WAIT)

    def _timed_out(self) -> TimeoutError:
        seconds, remedy = f"{self._timeout:g} s", "If it is only slow, raise MF_SCALE_TIMEOUT"
        if self._all_joined.is_set():
            return TimeoutError(
                f"rank {self._next} has been silent for {seconds}, or the host at MASTER_ADDR has. "
                f"{remedy}."
            )
        return TimeoutError(
            f"rank {self._next} has not made the same call for {seconds}. {remedy}; to work on one "
            "rank only, use `with mf.alone():`."
        )

    def _fail(self, error: Exception) -> None:
        self.close(error)
        self._failure = self._failure or error

    def _run(self) -> None:
        try:
            self._store.add("joined", 1)
            while not self._store.check(["failure"]):
                self._store.add(f"beats/{self._rank}", 1)
                self._beats = self._store.add(f"beats/{self._next}", 0)
                if not self._all_joined.is_set() and self._store.add("joined", 0) == self._size:
                    self._all_joined.set()
                if self._closing.wait(_BEAT if self._all_joined.is_set() else _QUICK_BEAT):
                    if self._own_error is None:
                        return
                    self._store.compare_set("failure", "", self._encoded(self._own_error))
            self._read_failure()
        except RuntimeError as error:
            self._failure = self._failure or _connection_error(error)

    def _encoded(self, error: BaseException) -> str:
        kind = next((kind for kind in _ERROR_TYPES if isinstance(error, kind)), None)
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        return json.dumps([kind and _ERROR_TYPES.index(kind), f"on rank {self._rank}: {message}"])

    def _read_failure(self) -> None:
        kind, message = json.loads(self._store.get("failure"))
        self._failure = (RuntimeError if kind is None else _ERROR_TYPES[kind])(message)
        # Rank 0 may host the store, so it waits until the others have read the error.
        readers, end = self._store.add("readers", 1), time.monotonic() + _SHUTDOWN_WAIT
        while self._rank == 0 and readers < self._size and time.monotonic() < end:
            time.sleep(_QUICK_BEAT)
            readers = self._store.add("readers", 0)


def _connection_error(error: Exception) -> ConnectionError:
    reason = shorten(str(error).rpartition("] ")[2].partition(". ")[0], 100)
    return ConnectionError(f"another rank died or cannot be reached ({reason}); see its output.")
