"""Compiling a loop, and running it on a CPU's threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import torch

from mf_scale.errors import report_fallback

Task = TypeVar("Task")
Result = TypeVar("Result")

inlined = numba.njit(fastmath={"contract"}, forceinline=True, no_cpython_wrapper=True, _nrt=False)


def compiled(*fastmath: str) -> Callable[[Callable[..., Any]], Any]:
    """numba's `njit`, for loops that allocate nothing and so can do without reference counting."""
    options = {"nogil": True, "fastmath": set(fastmath), "_nrt": False, "no_cfunc_wrapper": True}

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(function, cache=True, error_model="numpy", **options)
        except RuntimeError:
            report_fallback(
                "No folder for numba's cache is writable, so each process compiles its "
                "loops anew. Set NUMBA_CACHE_DIR to keep them."
            )
            return numba.njit(function, error_model="numpy", **options)

    return decorate


def in_parallel(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """On plain threads: numba's own pool changes torch's thread count and does not survive a fork."""
    if (threads := min(torch.get_num_threads(), len(tasks))) == 1:
        return list(map(work, tasks))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, tasks))
