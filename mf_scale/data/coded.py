"""Table cells, whose categories and gaps are expanded into features only when rows are read."""

from typing import Any

import numpy as np

from mf_scale.data.schema import Column, features
from mf_scale.errors import DataWarning, warn
from mf_scale.runtime import mapped
from mf_scale.runtime.text import listed

Columns = tuple[Column, ...]


class Coded:
    """Acts as the (M, d) array of features that the `wanted` columns make of `cells`.

    `found` describes the columns of `cells` at `positions`, by default all. A cell is a number, the
    index of one of its column's levels, or NaN. A category that is not wanted gives all zeros.
    """

    def __init__(
        self, cells: np.ndarray, found: Columns, wanted: Columns, positions: list[int] | None = None
    ) -> None:
        self.cells, self.found, self._wanted = cells, found, wanted
        self.positions = list(range(len(found))) if positions is None else positions
        self._is_plain = self.positions == list(range(cells.shape[1])) and all(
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

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._expand(mapped.read(self.cells, rows))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _expand(self, cells: np.ndarray) -> np.ndarray:
        if self._is_plain:
            return cells
        result, first = np.zeros((len(cells), self.shape[1]), np.result_type(cells, np.float32)), 0
        for position, found, wanted in zip(self.positions, self.found, self._wanted, strict=True):
            values, own = cells[:, position], result[:, first : first + len(wanted.features)]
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


def warn_of_unseen(found: Columns, fitted: Columns) -> None:
    for new, old in zip(found, fitted, strict=True):
        if unseen := sorted(set(new.levels or ()) - set(old.levels or ())):
            warn(
                f"column {old.name!r} has categories that the fit never saw: {listed(unseen)}. "
                "They count as none of the known ones.",
                DataWarning,
            )
        if new.has_missing and not old.has_missing:
            fill = f"{old.fill:.6g}, a typical value" if old.levels is None else "no known category"
            warn(
                f"column {old.name!r} has missing cells, which the fit never saw. They count as {fill}.",
                DataWarning,
            )
