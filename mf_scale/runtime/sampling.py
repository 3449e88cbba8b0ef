"""Seeded choices that depend on a row's number alone, not on chunks, threads or processes."""

import numpy as np

_BLOCK = 2**18


def mix(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def pick_rows(count: int, most: int, seed: int) -> np.ndarray:
    """Up to `most` of range(count), in the order of a hash of seed and row."""
    salt = mix(np.array([seed], dtype=np.uint64) + 1)
    rows = hashes = np.empty(0, np.uint64)
    block = max(4 * most, _BLOCK)
    for first in range(0, count, block):
        new = np.arange(first, min(first + block, count), dtype=np.uint64)
        rows = np.concatenate([rows, new])
        hashes = np.concatenate([hashes, mix(new * 0x9E3779B97F4A7C15 + salt)])
        if most < len(rows):
            kept = np.argpartition(hashes, most)[:most]
            rows, hashes = rows[kept], hashes[kept]
    return rows[np.argsort(hashes)].astype(np.int64)


def pick_evenly(classes: np.ndarray, most: int, seed: int) -> np.ndarray:
    """Like `pick_rows`, but the classes take turns, so that each gives about as many rows."""
    if most >= len(classes) or classes.min() == classes.max():
        return pick_rows(len(classes), most, seed)
    order = pick_rows(len(classes), len(classes), seed)
    by_class = np.argsort(classes[order], kind="stable")
    counts = np.bincount(classes)
    turns = np.arange(len(classes)) - np.repeat(counts.cumsum() - counts, counts)
    return order[np.sort(by_class[np.argsort(turns, kind="stable")[:most]])]


def distinct(*numbers: np.ndarray) -> np.ndarray:
    """The row numbers that occur in any of the arrays, sorted. A mask is far faster than a set."""
    occurs = np.zeros(max(each.max(initial=0) for each in numbers) + 1, bool)
    for each in numbers:
        occurs[each] = True
    return np.flatnonzero(occurs)
