"""Columns that have one value per step, however many rows repeat it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mf_scale.errors import InputError
from mf_scale.tables.columns.features import Numbers
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.names import quoted

NOWHERE = -1


class Fact:
    """`values` has a number or NaN for each step, and `places` says where in `source` it stands.

    `remedy` is for rows of one step that disagree. A row that leaves the cell empty agrees.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        read: Callable[[Cells], np.ndarray],
        remedy: str,
        show: Callable[[float], Any] = float,
    ) -> None:
        self.name, self.source = name, source
        self._read, self._remedy, self._show = read, remedy, show
        self.values, self.places = np.empty(0), np.empty(0, np.int64)

    def grow(self, steps: int) -> None:
        self.values = padded(self.values, steps, np.nan)
        self.places = padded(self.places, steps, NOWHERE)

    def record(self, cells: Cells, origin: int, steps: np.ndarray, weights: np.ndarray) -> None:
        """Take in the cells, which stand for agents of these weights."""
        values = self._read(cells)
        if (differs := self._keep_first(values, origin + cells.rows, steps)).any():
            step = steps[differs.argmax()]
            raise cells.error(
                differs.argmax(),
                f"differs from {quoted(self._show(self.values[step]))} in the same step, at "
                f"{self.source.where(self.places[step])}; {self._remedy}.",
            )

    def error(self, step: int | np.integer, complaint: str) -> InputError:
        where = self.source.where(self.places[step])
        return InputError(f"{where}, column {self.name!r}: {complaint}")

    def _keep_first(self, values: np.ndarray, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Returns flags for the values that differ from their step's first."""
        is_given = ~np.isnan(values)
        if (values == self.values[steps]).all():
            return ~is_given
        # Backwards, since the last assignment wins.
        for is_news in (self.places[steps] == NOWHERE, is_given & np.isnan(self.values[steps])):
            news = np.flatnonzero(is_news)[::-1]
            self.values[steps[news]], self.places[steps[news]] = values[news], places[news]
        return is_given & (values != self.values[steps])


class Average(Fact):
    """A number on the agents' rows. Where they disagree, the step gets their weighted mean."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source, Numbers(), "")
        self._sums, self._weights, self.varies = np.empty(0), np.empty(0), np.empty(0, bool)

    def grow(self, steps: int) -> None:
        super().grow(steps)
        self._sums, self._weights = padded(self._sums, steps, 0), padded(self._weights, steps, 0)
        self.varies = padded(self.varies, steps, False)

    def record(self, cells: Cells, origin: int, steps: np.ndarray, weights: np.ndarray) -> None:
        values = self._read(cells)
        self.varies[steps[self._keep_first(values, origin + cells.rows, steps)]] = True
        np.add.at(self._sums, steps, np.nan_to_num(values) * weights)
        np.add.at(self._weights, steps, ~np.isnan(values) * weights)

    def settle(self) -> None:
        np.divide(self._sums, self._weights, self.values, where=self.varies & (self._weights > 0))


def padded(array: np.ndarray, rows: int, filler: float) -> np.ndarray:
    if len(array) == rows:
        return array
    return np.concatenate(
        [array, np.full((rows - len(array), *array.shape[1:]), filler, array.dtype)]
    )
