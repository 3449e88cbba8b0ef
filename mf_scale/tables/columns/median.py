"""Finds the value that replaces a column's missing numbers."""

from collections.abc import Iterator

import numpy as np

from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans


def median(column: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the lower weighted median, ignoring NaN. Each pass finds 16 bits, to bound memory."""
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
    """Yield unsigned integers that sort in the same order as the numbers, with their weights."""
    for rows in spans(len(column), 2**20):
        values = mapped.read(column, rows).astype(np.float64)
        is_known = ~np.isnan(values)
        bits = values[is_known].view(np.int64)
        keys = (bits ^ (bits >> 63 | np.int64(-(2**63)))).view(np.uint64)
        yield keys, None if weights is None else mapped.read(weights, rows)[is_known]
