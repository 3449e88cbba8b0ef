"""Reads the step column as numbers. Dates and times become seconds."""

from collections.abc import Sequence
from enum import Enum
from functools import lru_cache, partial
from itertools import compress

import numpy as np
import pandas as pd
import pyarrow as pa

from mf_scale.tables.columns.numbers import parse_numbers, require_numbers
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing import dates
from mf_scale.tables.guessing.labels import MISSING

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class _Kind(Enum):
    NUMBER = "a number"
    LOCAL = "a time without a zone"
    ZONED = "a time with a zone"
    UNDATED = "a time without a date"


class TimeParser:
    """Reads the column `name` in all of `sources`, which must write steps in the same way.

    `every` is the step's length in seconds, if the user gave a duration. Numbers are then dates.
    `order` is that of day and month. If it is not given, it is found once some date needs it.
    `noun` is what errors call a cell.
    """

    def __init__(
        self,
        name: str,
        sources: Sequence[Source],
        every: float | None,
        order: str | None = None,
        noun: str = "step",
    ) -> None:
        self.order, self._noun = order, noun
        self._name, self._sources, self._every = name, sources, every
        self._kind: _Kind | None = None
        self._taken_apart = lru_cache(2**16)(dates.taken_apart)  # Blocks repeat their times.
        self._is_elapsed = False  # Durations, unlike times of day, do not restart at midnight.

    @property
    def has_times(self) -> bool:
        return self._kind not in (None, _Kind.NUMBER)

    @property
    def has_dates(self) -> bool:
        return self._kind in (_Kind.LOCAL, _Kind.ZONED)

    @property
    def is_zoned(self) -> bool:
        return self._kind is _Kind.ZONED

    @property
    def lacks_dates(self) -> bool:
        return self._kind is _Kind.UNDATED and not self._is_elapsed

    def __call__(self, cells: Cells) -> np.ndarray:
        if pa.types.is_temporal(cells.values.type):
            return self._typed_times(cells)
        if self._every or not self.has_times or not cells.is_text:
            numbers, is_word, _ = parse_numbers(cells)
            is_number = ~np.isnan(numbers)
            if self._every and is_number.any() and self._kind is not _Kind.NUMBER:
                seconds = dates.parse_digits(numbers, self._every)
                if self.has_times or 2 * np.isfinite(seconds).sum() > is_number.sum():
                    return self._checked(seconds, cells, is_number | is_word)
            if self._kind is _Kind.NUMBER or is_word.sum() <= is_number.sum():
                self._require(_Kind.NUMBER, cells, is_number)
                require_numbers(
                    cells,
                    numbers,
                    is_word,
                    f". {self._noun.title()}s are all numbers or all timestamps",
                )
                return numbers.astype(np.float64) + 0.0  # Adding zero turns -0.0 into 0.0.
        return self._written_times(cells)

    def show(self, value: float) -> str:
        if not self.has_times:
            return f"{value:.15g}"
        elapsed = pd.Timedelta(np.timedelta64(round(value * 1000), "ms"))
        if self._kind is _Kind.UNDATED:
            return str(elapsed).removeprefix("0 days " if self.lacks_dates else "")
        time = dates.EPOCH + elapsed
        return str(time if self._kind is _Kind.ZONED else time.tz_localize(None))

    def _require(self, kind: _Kind, cells: Cells, is_of_kind: np.ndarray) -> None:
        if is_of_kind.any():
            self._kind = self._kind or kind
            if kind is not self._kind:
                problem = f"is {kind.value}, but an earlier {self._noun} is {self._kind.value}"
                raise cells.error(is_of_kind.argmax(), f"{problem}; write them all alike.")

    def _checked(self, seconds: np.ndarray, cells: Cells, is_given: np.ndarray) -> np.ndarray:
        if (is_wrong := is_given & np.isnan(seconds)).any():
            raise cells.error(is_wrong.argmax(), "is no date like 20240301; write all steps alike.")
        self._require(_Kind.LOCAL, cells, is_given)
        return seconds

    def _typed_times(self, cells: Cells) -> np.ndarray:
        values = cells.values
        values = values.cast(pa.timestamp("s")) if pa.types.is_date(values.type) else values
        kind = _Kind.ZONED if getattr(values.type, "tz", None) else _Kind.LOCAL
        kind = kind if pa.types.is_timestamp(values.type) else _Kind.UNDATED
        self._is_elapsed |= pa.types.is_duration(values.type)
        self._require(kind, cells, np.asarray(values.is_valid()))
        ticks = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
        whole, rest = np.divmod(ticks.fill_null(0).to_numpy(), _PER_SECOND[values.type.unit])
        seconds = dates.to_seconds(whole, rest / _PER_SECOND[values.type.unit])
        return np.where(np.asarray(values.is_null()), np.nan, seconds)

    def _written_times(self, cells: Cells) -> np.ndarray:
        texts, rows = cells.distinct()
        is_given = np.array([text.lower() not in MISSING for text in texts])
        date, whole, fraction, is_zoned = map(
            np.array, zip(*map(self._taken_apart, texts), strict=True)
        )
        is_dated, is_undated = is_given & (date != ""), is_given & (date == "")
        self._is_elapsed |= bool((whole[is_undated] >= dates.DAY).any())
        self._is_elapsed |= any(map(dates.DURATION.match, texts))
        whole = np.where(is_given, whole, np.nan)
        whole[is_dated] += self._midnights(date[is_dated])
        if (is_wrong := (is_given & np.isnan(whole))[rows]).any():
            remedy = f"write all {self._noun}s as numbers, or all like 2024-03-01 14:30."
            raise cells.error(is_wrong.argmax(), f"is not a {self._noun}; {remedy}")
        self._require(_Kind.UNDATED, cells, is_undated[rows])
        self._require(_Kind.LOCAL, cells, (is_dated & ~is_zoned)[rows])
        self._require(_Kind.ZONED, cells, (is_dated & is_zoned)[rows])
        return dates.to_seconds(whole, fraction)[rows]

    def _midnights(self, written: np.ndarray) -> np.ndarray:
        distinct, codes = np.unique(written, return_inverse=True)
        seconds = dates.parse_dates(distinct.tolist(), dates.FORMATS)
        if (is_left := np.isnan(seconds)).any():
            self.order = self.order or self._find_order()
            seconds[is_left] = dates.parse_dates(distinct[is_left].tolist(), [self.order])
        return seconds[codes]

    def _find_order(self) -> str:
        """This reads the whole column, because a single date such as 03/04/2024 cannot tell."""
        found: dict[str, Cells] = {}
        for block in (block for each in self._sources for block in each.blocks([self._name])):
            if (cells := block[self._name]).is_text:
                texts, rows = cells.distinct()
                for text, row in zip(texts, np.unique(rows, return_index=True)[1], strict=True):
                    if (
                        text.lower() not in MISSING
                        and (date := self._taken_apart(text).date) not in found
                    ):
                        found[date] = cells.take(row[None])
        is_left = np.isnan(dates.parse_dates([*found], dates.FORMATS))
        left = list(compress(found, is_left))
        return dates.order_of(left, partial(found[left[0]].error, 0))
