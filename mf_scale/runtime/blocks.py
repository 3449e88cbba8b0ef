"""Cutting rows into blocks."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor


def spans(count: int, size: int) -> Iterator[slice]:
    """Consecutive slices of at most `size` that cover range(count)."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def tile_rows(columns: Tensor) -> int:
    """How many rows of a kernel block to form at a time, with one column per row of `columns`."""
    entries = 2**19 if columns.device.type == "cpu" else 2**25
    return max(entries // len(columns), 128)


def clip_offsets(offsets: np.ndarray, rows: slice) -> tuple[int, np.ndarray]:
    """The first segment that `rows` touches, and the offsets of what they hold of each segment."""
    first = int(np.searchsorted(offsets, rows.start, side="right")) - 1
    ends = offsets[first : np.searchsorted(offsets, rows.stop) + 1]
    return first, ends.clip(rows.start, rows.stop)


def deal(costs: Sequence[int], hands: int) -> list[int]:
    """Who gets each item: the costliest first, to whoever has least so far."""
    loads, owners = [(0, hand) for hand in range(hands)], [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, owners[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], owners[item]))
    return owners
