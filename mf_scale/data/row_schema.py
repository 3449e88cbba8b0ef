"""What the columns of a regression's table hold, and how its dates are split into numbers."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.coded import Coded, Columns
from mf_scale.data.schema import Column
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.storage.records import stored

CYCLES = {"day": 86_400.0, "week": 7 * 86_400.0, "year": 365.2425 * 86_400}  # In seconds.
_MEDIAN_ROWS = 4096


@stored()
class Cycle(NamedTuple):
    """The place of a date in the day, week or year. Its column holds seconds since 1970."""

    place: int
    name: str


@stored()
class Dates(NamedTuple):
    """A column of dates or durations. `order` is that of day and month, if its text needed one."""

    place: int
    order: str | None
    is_zoned: bool


@stored()
@dataclass(frozen=True)
class RowSchema:
    """The cells are the `given` columns', and then the cosine and the sine of each of the `cycles`.

    Attributes:
        trimmed: the places of the columns whose rare categories were left out.
    """

    columns: Columns
    dates: tuple[Dates, ...] = ()
    cycles: tuple[Cycle, ...] = ()
    trimmed: tuple[int, ...] = ()

    @property
    def given(self) -> Columns:
        return self.columns[: len(self.columns) - 2 * len(self.cycles)]

    @property
    def is_numeric(self) -> bool:
        return not self.dates and all(each.levels is None for each in self.columns)

    @classmethod
    def of_numbers(cls, cells: np.ndarray, found: Columns) -> "RowSchema":
        """With a typical value for each column's missing cells."""
        rows = np.arange(0, len(cells), len(cells) // _MEDIAN_ROWS + 1)
        columns = []
        for k, (column, some) in enumerate(zip(found, mapped.gather(cells, rows).T, strict=True)):
            some = cells[:, k] if np.isnan(some).all() else some
            known = some[~np.isnan(some)] * 1.0
            fill = float(np.quantile(known, 0.5, method="lower")) if len(known) else 0.0
            columns.append(Column(column.name, None, column.has_missing, fill))
        return cls(tuple(columns))

    def features(self, cells: np.ndarray, found: Columns) -> Any:
        """An array of them, or something that makes them as its rows are read."""
        is_plain = not any(each.has_missing for each in (*found, *self.columns))
        return cells if is_plain and self.is_numeric else Coded(cells, found, self.columns)


def angles(seconds: Any, cycle: Cycle) -> Any:
    """For an array or a tensor."""
    turns = seconds / CYCLES[cycle.name]
    return 2 * math.pi * (turns - turns // 1)


def numeric_columns(cells: np.ndarray, names: tuple[str, ...] | None) -> Columns:
    """Those of an array, in which NaN is a missing cell. Infinity is refused."""
    has_missing = np.zeros(cells.shape[1], bool)
    for span in spans(len(cells), mapped.rows_per_window(cells)):
        if not np.isfinite(block := mapped.read(cells, span)).all():
            has_missing |= np.isnan(block).any(0)
            if len(wrong := np.argwhere(np.isinf(block))):
                row, column = wrong[0]
                raise InputError(
                    f"X[{span.start + row}, {column}] is infinite; correct it, or make it NaN."
                )
    names = names or tuple(f"column {k}" for k in range(cells.shape[1]))
    return tuple(
        Column(name, None, bool(flag)) for name, flag in zip(names, has_missing, strict=True)
    )
