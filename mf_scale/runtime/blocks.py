"""Cutting rows into blocks."""

from collections.abc import Iterator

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
