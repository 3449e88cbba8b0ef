"""The agents' rows: kept in memory while they are few, else in a scratch file, and put in order."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans

_BLOCK = 2**20


class Pile:
    """Collects blocks of rows, in float32 for as long as that is exact, in `room` bytes of memory."""

    def __init__(self, room: float) -> None:
        self._room = room
        self._blocks: list[np.ndarray] = []
        self._spool: mapped.Spool | None = None
        self._dtype: np.dtype | None = None
        self._size = 0

    def append_columns(self, columns: Sequence[np.ndarray]) -> None:
        is_narrow = self._dtype != np.float64 and all(map(_fits_float32, columns))
        block = np.empty((len(columns[0]), len(columns)), np.float32 if is_narrow else np.float64)
        for rows in spans(len(block), 2**13):  # Small enough to stay in the cache.
            for place, column in enumerate(columns):
                block[rows, place] = column[rows]
        if self._dtype == np.float32 and not is_narrow:
            narrow = self.finish()
            for rows in spans(len(narrow), mapped.rows_per_window(narrow) // 8 + 1):
                self.append(mapped.read(narrow, rows).astype(np.float64))
        self.append(block)

    def append(self, block: np.ndarray) -> None:
        self._dtype, self._size = block.dtype, self._size + block.nbytes
        self._blocks.append(block)
        if self._spool is None and self._size > self._room / 2:  # Joining doubles them.
            self._spool = mapped.Spool(Path(tempfile.gettempdir()), block.shape[1:], block.dtype)
        while self._spool is not None and self._blocks:
            self._spool.append(self._blocks.pop(0))

    def finish(self) -> np.ndarray:
        """All the rows, which leaves the pile empty."""
        rows = np.concatenate(self._blocks) if self._spool is None else self._spool.finish()
        self._blocks, self._spool, self._size = [], None, 0
        return rows


def _fits_float32(column: np.ndarray) -> bool:
    if column.dtype == np.float32:
        return True
    with np.errstate(over="ignore"):
        return bool(((column.astype(np.float32) == column) | np.isnan(column)).all())


def regrouped(
    tables: list[np.ndarray], groups: np.ndarray, ranks: np.ndarray, sizes: np.ndarray, room: float
) -> list[np.ndarray]:
    """The tables' rows in the order of `ranks[groups]`, where rank r has `sizes[r]` rows.

    It is a merge sort in two passes, and `tables` is emptied on the way to free their space.
    """
    row_bytes = sum(table[:1].nbytes for table in tables) + 32
    # Short runs sort within the cache, and long ones leave fewer parts to merge.
    at_once = int(max(min(room / (2 * row_bytes), 64 * len(groups) ** 0.5), 2**12))
    bounds = _windows(sizes, at_once)
    piles, cuts = [Pile(room / (len(tables) + 1)) for _ in range(len(tables) + 1)], []
    for rows in spans(len(groups), at_once):
        keys = ranks[mapped.read(groups, rows)].astype(np.int32)
        blocks = _sorted([keys, *(mapped.read(table, rows) for table in tables)])
        cuts.append(rows.start + np.searchsorted(blocks[0], bounds))
        for pile, block in zip(piles, blocks, strict=True):
            pile.append(block)
    tables.clear()
    runs = [pile.finish() for pile in piles]
    if len(cuts) == 1:
        return runs[1:]
    for (starts, stops), count in zip(pairwise(np.transpose(cuts)), np.diff(bounds), strict=True):
        parts = [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]
        # A window of one population may be huge, but it needs no sorting.
        for together in [[part] for part in parts] if count == 1 else [parts]:
            blocks = [np.concatenate([mapped.read(run, part) for part in together]) for run in runs]
            for pile, block in zip(piles[1:], _sorted(blocks)[1:], strict=True):
                pile.append(block)
    return [pile.finish() for pile in piles[1:]]


def _windows(sizes: np.ndarray, rows: int) -> np.ndarray:
    """Bounds between ranks, with one rank or at most that many rows from each to the next."""
    offsets, bounds = np.concatenate([[0], np.cumsum(sizes)]), [0]
    while (first := bounds[-1]) < len(sizes):
        bounds.append(
            max(int(np.searchsorted(offsets, offsets[first] + rows, "right")) - 1, first + 1)
        )
    return np.array(bounds)


def _sorted(blocks: list[np.ndarray]) -> list[np.ndarray]:
    """By the first block. A plain sort of keys with their rows attached is faster than argsort."""
    order = np.sort(blocks[0].astype(np.int64) << 32 | np.arange(len(blocks[0]))) & (2**32 - 1)
    return [block.take(order, axis=0) for block in blocks]


def median(column: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The lower weighted median of what is not NaN, found 16 bits at a time in bounded memory."""
    found, wanted = 0, np.nan
    for shift in (48, 32, 16, 0):
        counts = np.zeros(2**16)
        for keys, shares in _ordered_bits(column, weights):
            is_candidate = keys >> shift >> 16 == found
            digits = (keys[is_candidate] >> shift & 0xFFFF).astype(np.intp)
            counts += np.bincount(digits, None if shares is None else shares[is_candidate], 2**16)
        if not counts.any():
            return 0.0
        below = np.cumsum(counts)
        wanted = below[-1] / 2 * (1 - 1e-12) if shift == 48 else min(wanted, below[-1])
        digit = int(np.searchsorted(below, wanted))
        found, wanted = found << 16 | digit, wanted - (below[digit - 1] if digit else 0)
    return float(np.uint64(found ^ (2**63 if found >> 63 else 2**64 - 1)).view(np.float64))


def _ordered_bits(
    column: np.ndarray, weights: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Unsigned integers that sort like the numbers."""
    for rows in spans(len(column), _BLOCK):
        values = mapped.read(column, rows).astype(np.float64)
        is_known = ~np.isnan(values)
        bits = values[is_known].view(np.int64)
        keys = (bits ^ (bits >> 63 | np.int64(-(2**63)))).view(np.uint64)
        yield keys, None if weights is None else mapped.read(weights, rows)[is_known]
