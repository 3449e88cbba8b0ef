"""Holds the columns that have one value per step, such as the action or the context."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.text import quoted
from mf_scale.tables.columns.numbers import NumberReader
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source

NO_ROW = -1


class StepColumn:
    """Keeps each step's value, or NaN, and the id of the row of `source` that it came from.

    Rows of one step that give different values raise an error that ends with `remedy`. Without a
    remedy they may differ, and the first is kept.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        read: Callable[[Cells], np.ndarray],
        remedy: str | None = None,
        show: Callable[[float], Any] = float,
    ) -> None:
        self.name, self.source = name, source
        self._read, self._remedy, self._show = read, remedy, show
        self.values, self.row_ids = np.empty(0), np.empty(0, np.int64)

    def grow(self, steps: int) -> None:
        self.values = padded(self.values, steps, np.nan)
        self.row_ids = padded(self.row_ids, steps, NO_ROW)

    def record(self, cells: Cells, steps: np.ndarray, weights: np.ndarray | float = 1.0) -> None:
        if (differs := self._keep_first(self._read(cells), cells, steps)).any() and self._remedy:
            step = steps[differs.argmax()]
            raise cells.error(
                differs.argmax(),
                f"differs from {quoted(self._show(self.values[step]))} in the same step, at "
                f"{self.locate(step)}; {self._remedy}.",
            )

    def locate(self, step: int | np.integer) -> str:
        return self.source.locate(self.row_ids[step])

    def error(self, step: int | np.integer, problem: str) -> InputError:
        return InputError(f"{self.locate(step)}, column {self.name!r}: {problem}")

    def _keep_first(self, values: np.ndarray, cells: Cells, steps: np.ndarray) -> np.ndarray:
        """Store each step's first value, and flag the values that differ from it."""
        is_given = ~np.isnan(values)
        if (values == self.values.take(steps)).all():
            return ~is_given
        for is_new in (self.row_ids[steps] == NO_ROW, is_given & np.isnan(self.values[steps])):
            new = np.flatnonzero(is_new)[::-1]  # Go backwards, because the last assignment wins.
            self.values[steps[new]] = values[new]
            self.row_ids[steps[new]] = cells.id_offset + cells.rows[new]
        return is_given & (values != self.values[steps])


class MeanReward(StepColumn):
    """A reward on the agents' rows. If they differ, the step gets their weighted mean."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source, NumberReader())
        self._sums, self._weights, self._varies = np.empty(0), np.empty(0), np.empty(0, bool)

    def grow(self, steps: int) -> None:
        super().grow(steps)
        self._sums, self._weights = padded(self._sums, steps, 0), padded(self._weights, steps, 0)
        self._varies = padded(self._varies, steps, False)

    def record(self, cells: Cells, steps: np.ndarray, weights: np.ndarray | float = 1.0) -> None:
        values = self._read(cells)
        self._varies[steps[self._keep_first(values, cells, steps)]] = True
        if (is_missing := np.isnan(values)).any():
            values, weights = np.where(is_missing, 0, values), ~is_missing * weights
        np.add.at(self._sums, steps, values * weights)
        np.add.at(self._weights, steps, weights)

    def take_means(self) -> None:
        np.divide(self._sums, self._weights, self.values, where=self._varies & (self._weights > 0))
        if count := self._varies.sum():
            warn(
                f"column {self.name!r} differs between the agents of {count:,} steps, such as that of "
                f"{self.locate(self._varies.argmax())}; their mean is the step's reward.",
                DataWarning,
            )


def values_at(columns: Sequence[StepColumn], steps: np.ndarray) -> np.ndarray:
    return np.column_stack([np.empty((len(steps), 0)), *(each.values[steps] for each in columns)])


def padded(array: np.ndarray, rows: int, fill: float) -> np.ndarray:
    if len(array) == rows:
        return array
    extra = np.full((rows - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, extra])
