"""Spreading work that releases the interpreter's lock over as many threads as torch has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")


def in_parallel(
    work: Callable[[Task], Result], tasks: Sequence[Task], most: int | None = None
) -> list[Result]:
    """On plain threads: numba's own pool changes torch's thread count and does not survive a fork."""
    if (threads := min(torch.get_num_threads(), len(tasks[:most]))) <= 1:
        return list(map(work, tasks))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, tasks))
