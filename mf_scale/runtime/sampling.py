"""Seeded choices that depend on a row's number alone, not on chunks, threads or processes."""

from bisect import bisect_left

import numpy as np

from mf_scale.runtime.blocks import spans

_BLOCK, _STRIDE = 2**15, 0x9E3779B97F4A7C15


def mix(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def pick_rows(count: int, most: int, seed: int) -> np.ndarray:
    """Up to `most` of range(count), in the order of a hash of seed and row."""
    return _lowest(np.broadcast_to(0, count), np.array([count]), most, seed)[:most]


def pick_evenly(classes: np.ndarray, most: int, seed: int) -> np.ndarray:
    """Like `pick_rows`, but the classes take turns, so that each gives about as many rows."""
    counts = np.zeros(classes.max(initial=0) + 1, np.int64)
    for span in spans(len(classes), _BLOCK):
        counts += np.bincount(classes[span], minlength=len(counts))
    rounds = bisect_left(range(most), most, key=lambda turns: counts.clip(max=turns).sum())
    order = _lowest(classes, counts, rounds, seed)
    by_class, counts = np.argsort(classes[order], kind="stable"), np.bincount(classes[order])
    turns = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
    return order[np.sort(by_class[np.argsort(turns, kind="stable")[:most]])]


def pick_groups(groups: np.ndarray, rows: int, fewest: int, seed: int) -> np.ndarray:
    """All rows of some random groups: about so many `rows`, unless the `fewest` groups have more."""
    if len(groups) <= rows:
        return np.arange(len(groups))
    numbers = distinct(groups)
    count = max(rows * len(numbers) // len(groups), fewest)
    return np.flatnonzero(
        np.isin(groups, numbers[pick_rows(len(numbers), count, seed)], kind="table")
    )


def _lowest(classes: np.ndarray, counts: np.ndarray, least: int, seed: int) -> np.ndarray:
    """In order, the rows of each class with the lowest hashes: `least` and a margin, or all it has."""
    salt = mix(np.array([seed], dtype=np.uint64) + 1)
    # A class has fewer than `least` under its limit only by a chance of nine deviations.
    limits = 2.0**64 * (least + 9 * least**0.5 + 40) / counts.clip(1)
    highest = min(int(limits[counts > 0].max(initial=0)), 2**64 - 1)
    steps = np.arange(min(_BLOCK, len(classes)), dtype=np.uint64) * _STRIDE + salt

    def low(span: slice) -> np.ndarray:
        hashes = mix(steps[: span.stop - span.start] + span.start * _STRIDE % 2**64)
        near = np.flatnonzero(hashes <= highest)
        return span.start + near[hashes[near] <= limits[classes[span][near]]]

    rows = np.concatenate([np.arange(0), *map(low, spans(len(classes), _BLOCK))])
    return rows[mix(rows.view(np.uint64) * _STRIDE + salt).argsort()]


def distinct(*numbers: np.ndarray) -> np.ndarray:
    """The row numbers that occur in any of the arrays, sorted. A mask is far faster than a set."""
    occurs = np.zeros(max(each.max(initial=0) for each in numbers) + 1, bool)
    for each in numbers:
        occurs[each] = True
    return np.flatnonzero(occurs)
