"""A table of agents whose populations are not contiguous in their memory-mapped files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import clip_offsets


class Scattered:
    """Acts as the (M, d) concatenation of `parts`, but joins only the rows that are read."""

    def __init__(self, parts: Sequence[np.ndarray] | np.ndarray, offsets: np.ndarray) -> None:
        self._parts, self._offsets = parts, offsets
        self.shape = int(offsets[-1]), parts[0].shape[1]
        self.itemsize = 8

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if not isinstance(rows, slice):
            runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
            return np.concatenate([self[run[0] : run[-1] + 1] for run in runs])
        first, ends = clip_offsets(self._offsets, slice(*rows.indices(len(self))))
        numbers = np.arange(first, first + len(ends) - 1)
        if isinstance(self._parts, np.ndarray) and len(numbers) > 2:
            start, stop = ends[[0, -1]] - self._offsets[first]
            return mapped.gather(self._parts, numbers).reshape(-1, self.shape[1])[start:stop]
        starts, stops = ends[:-1] - self._offsets[numbers], ends[1:] - self._offsets[numbers]
        pieces = zip(numbers.tolist(), map(slice, starts, stops), strict=True)
        return np.concatenate([mapped.read(self._parts[number], own) for number, own in pieces])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
