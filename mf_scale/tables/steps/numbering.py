"""Numbers the distinct rows of keys in the order of their first appearance."""

from typing import Any

import numpy as np

from mf_scale.backends.cpu.compiling import compiled

_MULTIPLIER, _HALF, _FREE = np.uint64(0x9E3779B97F4A7C15), np.uint64(32), -1


class Numbering:
    """A hash table that grows. Unlike pandas's, it takes several columns at once, and new keys."""

    def __init__(self, columns: int) -> None:
        self._known, self._slots, self._count = np.empty((0, columns)), np.empty(0, np.int32), 0

    @property
    def keys(self) -> np.ndarray:
        return self._known[: self._count]

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        """The numbers of (m, columns) float64 keys."""
        bits, numbers, done = (
            np.ascontiguousarray(keys.T).view(np.uint64),
            np.empty(len(keys), np.int64),
            0,
        )
        while done < len(keys):
            if self._count == len(self._known):
                self._grow()
            known = self._known.view(np.uint64)
            done, self._count = _number(bits, done, known, self._count, self._slots, numbers)
        return numbers

    def _grow(self) -> None:
        keys, room = self.keys, max(2 * self._count, 64)
        self._known, self._count = np.empty((room, keys.shape[1])), 0
        self._slots = np.full(2 * room, _FREE, np.int32)
        self(keys)


@compiled()
def _number(keys: Any, start: int, known: Any, count: int, slots: Any, out: Any) -> tuple[int, int]:
    """Goes on until `known` is full. Returns the number of rows done, and of keys known."""
    last = len(slots) - 1
    for row in range(start, len(out)):
        mixed = np.uint64(0)
        for column in range(len(keys)):
            mixed ^= keys[column, row]
            mixed = (mixed ^ (mixed >> _HALF)) * _MULTIPLIER
        slot = np.int64((mixed ^ (mixed >> _HALF)) * _MULTIPLIER >> _HALF) & last
        while slots[slot] != _FREE:
            is_same = True
            for column in range(len(keys)):
                is_same &= known[slots[slot], column] == keys[column, row]
            if is_same:
                break
            slot = (slot + 1) & last
        if slots[slot] == _FREE:
            if count == len(known):
                return row, count
            for column in range(len(keys)):
                known[count, column] = keys[column, row]
            slots[slot], count = count, count + 1
        out[row] = slots[slot]
    return len(out), count
