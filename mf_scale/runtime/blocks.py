"""Cutting rows into blocks."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor


def spans(stop: int, size: int, start: int = 0) -> Iterator[slice]:
    """Consecutive slices of at most `size` that cover range(start, stop)."""
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def tile_entries(device: torch.device) -> int:
    """The size of a temporary table that suits a CPU's cache, or keeps a GPU busy."""
    return 2**19 if device.type == "cpu" else 2**25


def tile_rows(columns: Tensor) -> int:
    """How many rows of a kernel matrix against the points `columns` to compute at a time."""
    return max(tile_entries(columns.device) // len(columns), 128)


def clip_offsets(offsets: np.ndarray, rows: slice) -> tuple[int, np.ndarray]:
    """The first segment that overlaps `rows`, and the offsets of the overlapping parts."""
    first = int(offsets.searchsorted(rows.start, side="right")) - 1
    ends = offsets[first : offsets.searchsorted(rows.stop) + 1].copy()
    ends[0], ends[-1] = rows.start, min(ends[-1], rows.stop)
    return first, ends


def balance(costs: Sequence[int], workers: int) -> list[int]:
    """Assign a worker to each item. The costliest item left goes to the least loaded worker."""
    loads, owners = [(0, worker) for worker in range(workers)], [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, owners[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], owners[item]))
    return owners


def joined(blocks: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without a copy if there is only one block."""
    return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks))
