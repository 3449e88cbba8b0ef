"""Table cells, whose categories and gaps are expanded into features only when rows are read."""

from dataclasses import replace
from typing import Any

import numpy as np

from mf_scale.data.schema import Column, features
from mf_scale.runtime import mapped

Columns = tuple[Column, ...]


class Coded:
    """Acts as the (M, d) array of features that the `wanted` columns make of `cells`.

    `cells` has one column for each `found` column. A cell is a number, the index of a category in
    that column's levels, or NaN if missing. A category that is not wanted gives all zeros.
    """

    def __init__(
        self, cells: np.ndarray, found: Columns, wanted: Columns, positions: list[int] | None = None
    ) -> None:
        self._cells, self._found, self._wanted = cells, found, wanted
        self._positions = list(range(len(found))) if positions is None else positions
        self._is_plain = self._positions == list(range(len(found))) and all(
            column.levels is None and not column.has_missing for column in found + wanted
        )
        self.shape = len(cells), len(features(wanted))
        self.itemsize = cells.itemsize

    @classmethod
    def undoing(cls, expanded: np.ndarray, columns: Columns) -> "Coded":
        """Recover the cells from features that have already been expanded."""
        cells, first = np.empty((len(expanded), len(columns)), expanded.dtype), 0
        for values, column in zip(cells.T, columns, strict=True):
            own = expanded[:, first : (first := first + len(column.features))]
            values[:] = own[:, 0] if column.levels is None else own.argmax(axis=1)
            values[(own[:, -1] != 0) & column.has_missing] = np.nan
        return cls(cells, columns, columns)

    def into(self, wanted: Columns, positions: list[int], names: list[dict[str, str]]) -> "Coded":
        """The same cells as the features of `wanted`, taken from the columns at `positions`.

        For each of those columns, `names` maps its categories to their names in `wanted`.
        """
        found = list(self._found)
        for position, renamed in zip(positions, names, strict=True):
            if (levels := found[position].levels) is not None:
                levels = tuple(renamed.get(level, level) for level in levels)
                found[position] = replace(found[position], levels=levels)
        return Coded(self._cells, tuple(found), wanted, positions)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._expand(mapped.read(self._cells, rows))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _expand(self, cells: np.ndarray) -> np.ndarray:
        if self._is_plain:
            return cells
        result, first = np.zeros((len(cells), self.shape[1]), cells.dtype), 0
        for position, wanted in zip(self._positions, self._wanted, strict=True):
            values, found = cells[:, position], self._found[position]
            own = result[:, first : first + len(wanted.features)]
            first += own.shape[1]
            is_missing = np.isnan(values)
            if wanted.has_missing:
                own[:, -1] = is_missing
            if wanted.levels is None:
                own[:, 0] = np.where(is_missing, wanted.fill, values)
                continue
            places = {level: place for place, level in enumerate(wanted.levels)}
            recoded = np.array([places.get(level, -1) for level in found.levels or ()] + [-1])
            hot = recoded[np.where(is_missing, -1, values).astype(np.intp)]
            own[hot >= 0, hot[hot >= 0]] = 1
        return result
