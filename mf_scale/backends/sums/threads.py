"""Compiling a sum over ragged populations, and spreading it over a CPU's threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from torch import Tensor

from mf_scale.errors import report_fallback
from mf_scale.runtime.blocks import clip_offsets, spans

Task, Result = TypeVar("Task"), TypeVar("Result")

_TASK = 2**14  # Agents per task. It is fixed, so that the thread count cannot change the rounding.

# Given offsets and an array, writes one row of sums for each population.
Writer = Callable[[np.ndarray, np.ndarray], None]

inlined = numba.njit(fastmath={"contract"}, forceinline=True, no_cpython_wrapper=True, _nrt=False)


def compiled(*fastmath: str) -> Callable[[Callable[..., Any]], Any]:
    """numba's `njit`, for loops that allocate nothing and so can do without reference counting."""
    options = {"nogil": True, "fastmath": set(fastmath), "_nrt": False, "no_cfunc_wrapper": True}

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(function, cache=True, error_model="numpy", **options)
        except RuntimeError:
            report_fallback(
                "No folder for numba's cache is writable, so each process compiles the embedding "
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


def sum_in_parallel(offsets: np.ndarray, width: int, write: Writer, task: int = _TASK) -> Tensor:
    """(m, width) sums. Tasks are runs of agents, so one large population uses every thread."""
    sums = np.empty((len(offsets) - 1, width))

    def run_task(agents: slice) -> tuple[int, np.ndarray]:
        """Write the populations that start in `agents`. Return an earlier one's partial sum."""
        first, ends = clip_offsets(offsets, agents)
        begun, share = int(offsets[first] < agents.start), np.zeros((1, width))
        if begun:
            write(ends[:2], share)
        write(ends[begun:], sums[first + begun :])
        return first, share[0]

    for first, share in in_parallel(run_task, list(spans(int(offsets[-1]), task))):
        sums[first] += share
    return torch.from_numpy(sums)
