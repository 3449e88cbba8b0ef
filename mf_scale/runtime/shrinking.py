"""Carrying on, or explaining, when there is less memory than was planned for."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import shorten
from typing import TypeVar

import torch

from mf_scale.errors import report_fallback

Result = TypeVar("Result")

_NO_HOST_MEMORY = re.compile("DefaultCPUAllocator|bad_alloc|bad allocation|start new thread")


class Blocks:
    """Processes `size` rows at a time, and halves `size` whenever the GPU runs out of memory."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(
        self, work: Callable[[slice], Result], stop: int, start: int = 0
    ) -> Iterator[tuple[slice, Result]]:
        """Yield each block's rows and result. `work` may be retried, so it must change nothing."""
        while start < stop:
            rows = slice(start, min(start + self.size, stop))
            try:
                result = work(rows)
            except torch.OutOfMemoryError:
                if rows.stop - start == 1:
                    raise
                self.size = (rows.stop - start) // 2
                _report("goes on in smaller blocks")
            else:
                yield rows, result
                start = rows.stop


def if_it_fits(make: Callable[[], Result]) -> Result | None:
    """The result of `make`, or None if the GPU runs out of memory. Use it for optional caches."""
    try:
        return make()
    except torch.OutOfMemoryError:
        _report("recomputes what it would have stored")
        return None


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Turn torch's out-of-memory errors into a `MemoryError` that names the remedy."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            f"the GPU ran out of memory ({shorten(str(error), 100)}); free some, or set memory= "
            "below what other programs leave, so that the job is planned within that."
        ) from error
    except RuntimeError as error:
        if not _NO_HOST_MEMORY.search(str(error)):  # On a CPU, they have no class of their own.
            raise
        raise MemoryError(
            "the process ran out of memory; raise its limit (ulimit -v), give fewer rows at a time, "
            "or set memory= below what is left, so that the work is planned within that."
        ) from error


def _report(consequence: str) -> None:
    report_fallback(
        f"The GPU ran out of memory, so the job {consequence}. Lower memory= to plan for less."
    )
