"""Collects and sorts the agents' rows within a memory budget."""

import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from mf_scale.backends.cpu.compiling import compiled
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans


class SpillArray:
    """An array that grows by blocks of rows, and moves to a scratch file to keep to its budget."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._blocks: list[np.ndarray] = []
        self._spool: mapped.Spool | None = None
        self._dtype: np.dtype | None = None
        self._size = 0

    def append_columns(self, columns: Sequence[np.ndarray]) -> None:
        """Store the columns as float32 until a value needs float64, and then widen all rows."""
        is_narrow = self._dtype != np.float64 and all(map(_fits_float32, columns))
        block = np.empty((len(columns[0]), len(columns)), np.float32 if is_narrow else np.float64)
        for rows in spans(len(block), 2**13):  # This many rows stay in the CPU cache.
            for k, column in enumerate(columns):
                block[rows, k] = column[rows]
        if self._dtype == np.float32 and not is_narrow:
            narrow = self.finish()
            for rows in spans(len(narrow), mapped.rows_per_window(narrow) // 8 + 1):
                self.append(mapped.read(narrow, rows).astype(np.float64))
        self.append(block)

    def append(self, block: np.ndarray) -> None:
        self._dtype, self._size = block.dtype, self._size + block.nbytes
        self._blocks.append(block)
        if self._spool is None and self._size > self._budget / 2:  # `finish` makes a copy.
            self._spool = mapped.Spool(Path(tempfile.gettempdir()), block.shape[1:], block.dtype)
        while self._spool is not None and self._blocks:
            self._spool.append(self._blocks.pop(0))

    def finish(self) -> np.ndarray:
        """Return all the rows, and leave the array empty."""
        rows = np.concatenate(self._blocks) if self._spool is None else self._spool.finish()
        self._blocks, self._spool, self._size = [], None, 0
        return rows


def _fits_float32(column: np.ndarray) -> bool:
    if column.dtype == np.float32:
        return True
    with np.errstate(over="ignore"):
        return bool(((column.astype(np.float32) == column) | np.isnan(column)).all())


def sort_by_step(
    tables: list[np.ndarray],
    groups: np.ndarray,
    ranks: np.ndarray,
    sizes: np.ndarray,
    budget: float,
) -> list[np.ndarray]:
    """Sort rows by `ranks[groups]`. Rank r has `sizes[r]` rows. This empties `tables`.

    Each run of rows is first sorted into windows of ranks, and then each window by rank.
    """
    row_bytes = sum(table[:1].nbytes for table in tables) + 16
    at_once = int(np.clip(budget / (3 * row_bytes), 2**12, 512 * len(groups) ** 0.5 + 2**12))
    ranks = ranks.astype(np.int32)
    if len(groups) <= at_once:
        keys, everything = ranks.take(groups), slice(None)
        return _sorted([mapped.read(tables.pop(0), everything) for _ in [*tables]], keys)
    bounds = _windows(sizes, at_once)
    windows = np.arange(len(bounds) - 1, dtype=np.int32).repeat(np.diff(bounds))
    arrays, cuts = [SpillArray(budget / (len(tables) + 1)) for _ in range(len(tables) + 1)], []
    for rows in spans(len(groups), at_once):
        keys = ranks.take(mapped.read(groups, rows))
        window = windows.take(keys)
        cuts.append(rows.start + np.r_[0, np.bincount(window, minlength=len(bounds) - 1).cumsum()])
        blocks = _sorted([keys, *(mapped.read(table, rows) for table in tables)], window)
        for array, block in zip(arrays, blocks, strict=True):
            array.append(block)
    tables.clear()
    runs = [array.finish() for array in arrays]
    for (starts, stops), (first, stop) in zip(
        pairwise(np.transpose(cuts)), pairwise(bounds), strict=True
    ):
        parts = list(map(slice, starts, stops))
        # A single population may be huge, but it needs no sorting, so it is copied in parts.
        for together in [[part] for part in parts] if stop == first + 1 else [parts]:
            keys, *blocks = (
                np.concatenate([mapped.read(run, part) for part in together]) for run in runs
            )
            for array, block in zip(arrays[1:], _sorted(blocks, keys - int(first)), strict=True):
                array.append(block)
    return [array.finish() for array in arrays[1:]]


def _windows(sizes: np.ndarray, rows: int) -> np.ndarray:
    """Split the ranks into ranges that each hold at most `rows` rows, or a single rank."""
    offsets, bounds = np.concatenate([[0], np.cumsum(sizes)]), [0]
    while (first := bounds[-1]) < len(sizes):
        stop = int(np.searchsorted(offsets, offsets[first] + rows, "right")) - 1
        bounds.append(max(stop, first + 1))
    return np.array(bounds)


def _sorted(blocks: list[np.ndarray], keys: np.ndarray) -> list[np.ndarray]:
    """A stable counting sort by the `keys`, which are small numbers from 0."""
    counts, results = np.bincount(keys), [np.empty(each.shape, each.dtype) for each in blocks]
    for block, result in zip(blocks, results, strict=True) if len(keys) else ():
        rows, out = (each.reshape(len(keys), -1).view(np.int32) for each in (block, result))
        _distribute(rows, keys, counts.cumsum() - counts, out)
    return results


@compiled()
def _distribute(rows: Any, keys: Any, places: Any, out: Any) -> None:
    for row in range(len(rows)):
        place = places[keys[row]]
        places[keys[row]] = place + 1
        for column in range(rows.shape[1]):
            out[place, column] = rows[row, column]
