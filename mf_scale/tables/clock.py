"""The step column as numbers. Dates and times become seconds."""

import re
import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mf_scale.errors import InputError
from mf_scale.tables.cells import MISSING, Cells
from mf_scale.tables.source import Source

_NUMBERS, _LOCAL, _ZONED = "a number", "a time without a zone", "a time with a zone"
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_ZONE = re.compile(r":\d\d(\.\d+)?\s*(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$", re.IGNORECASE)
_LOOKS_LIKE_A_TIME = re.compile(r"\d:\d\d|\d{4}|\d[./-]\w+[./-]\d")
_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")


class Clock:
    """Reads the column `name` in all of `sources`, which must write steps in the same way."""

    def __init__(self, name: str, sources: Sequence[Source]) -> None:
        self._name, self._sources = name, sources
        self._kind: str | None = None

    @property
    def tells_time(self) -> bool:
        return self._kind in (_LOCAL, _ZONED)

    def __call__(self, cells: Cells) -> np.ndarray:
        if pa.types.is_temporal(cells.values.type):
            return self._typed_times(cells)
        if not self.tells_time or not cells.is_text:
            parsed = cells.parse()
            words = 0 if parsed.is_word is None else parsed.is_word.sum()
            is_number = ~np.isnan(parsed.numbers)
            if self._kind == _NUMBERS or words <= is_number.sum():
                self._require(_NUMBERS, cells, is_number)
                remedy = ". Steps are all numbers or all timestamps"
                return cells.checked(parsed, remedy).astype(np.float64) + 0.0  # No -0.
        return self._written_times(cells)

    def show(self, value: float) -> str:
        if self.tells_time:
            time = _EPOCH + pd.Timedelta(np.timedelta64(round(value * 1000), "ms"))
            return str(time if self._kind == _ZONED else time.tz_localize(None))
        return f"{value:.15g}"

    def _require(self, kind: str, cells: Cells, is_of_kind: np.ndarray) -> None:
        if is_of_kind.any():
            self._kind = self._kind or kind
            if kind != self._kind:
                raise cells.error(
                    is_of_kind.argmax(),
                    f"is {kind}, but an earlier step is {self._kind}; write them all alike.",
                )

    def _typed_times(self, cells: Cells) -> np.ndarray:
        values = cells.values
        values = values.cast(pa.timestamp("s")) if pa.types.is_date(values.type) else values
        kind = _ZONED if getattr(values.type, "tz", None) else _LOCAL
        self._require(kind, cells, values.is_valid().to_numpy(zero_copy_only=False))
        ticks = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
        whole, rest = np.divmod(ticks.fill_null(0).to_numpy(), _PER_SECOND[values.type.unit])
        seconds = _seconds(whole, rest / _PER_SECOND[values.type.unit])
        return np.where(values.is_null().to_numpy(zero_copy_only=False), np.nan, seconds)

    def _written_times(self, cells: Cells) -> np.ndarray:
        encoded = pc.dictionary_encode(pc.utf8_trim_whitespace(cells.values.fill_null("")))
        texts, places = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        is_given = np.array([text.lower() not in MISSING for text in texts])
        is_ordered = any(map(_DAY_AND_MONTH.search, texts))
        seconds = _parse(texts, is_ordered and self._is_day_first)
        if (is_wrong := (is_given & np.isnan(seconds))[places]).any():
            raise cells.error(
                is_wrong.argmax(),
                "is not a step; write all steps as numbers, or all like 2024-03-01 14:30.",
            )
        is_zoned = np.array([bool(_ZONE.search(text)) for text in texts])
        self._require(_LOCAL, cells, (is_given & ~is_zoned)[places])
        self._require(_ZONED, cells, is_zoned[places])
        return seconds[places]

    @cached_property
    def _is_day_first(self) -> bool:
        """Decided by the whole column, since a single date such as 03/04/2024 cannot tell."""
        dates: set[str] = set()
        proofs: dict[bool, str] = {}
        for source in self._sources:
            for _, block in source.blocks([self._name], 2**16):
                cells = block[self._name]
                for text in cells.values.unique().drop_null().to_pylist() if cells.is_text else ():
                    if match := _DAY_AND_MONTH.search(text):
                        if not dates:
                            first = cells, pc.index(cells.values, text).as_py(), match[2]
                        dates.add(match[0])
                        if max(int(match[1]), int(match[3])) > 12:
                            proofs.setdefault(int(match[1]) > 12, match[0])
        if len(proofs) == 2:
            raise InputError(
                f"column {self._name!r} of {self._sources[0].name} has the day first in "
                f"{proofs[True]} and the month first in {proofs[False]}; write dates like 2024-03-01."
            )
        cells, index, separator = first
        if proofs or separator == "." or len(dates) == 1:
            return next(iter(proofs), True)
        raise cells.error(
            index,
            "is ambiguous, as no date shows whether the day or the month comes first; write dates "
            "like 2024-03-01.",
        )


def _parse(texts: list[str], is_day_first: bool) -> np.ndarray:
    """Seconds, or NaN for what is no time."""

    def in_iso_order(date: re.Match[str]) -> str:
        day, month = (date[1], date[3]) if is_day_first else (date[3], date[1])
        year = int(date[4]) + (len(date[4]) == 2) * (2000 if int(date[4]) < 69 else 1900)
        return f"{year}-{month:0>2}-{day:0>2}"

    written = pd.Series(
        [
            _DAY_AND_MONTH.sub(in_iso_order, t) if _LOOKS_LIKE_A_TIME.search(t) else None
            for t in texts
        ],
        dtype=object,
    )
    seconds = np.full(len(texts), np.nan)
    for form in ("ISO8601", "mixed"):  # The second is slow.
        left = np.isnan(seconds)
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(written[left], format=form, utc=True, errors="coerce")
        whole = (times.dt.floor("s").dt.as_unit("s") - _EPOCH).dt.total_seconds().to_numpy()
        seconds[left] = _seconds(whole, times.dt.microsecond.to_numpy(float) / 1e6)
    return seconds


def _seconds(whole: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """To the microsecond, so that a time is the same number in every format."""
    return whole + np.floor(fraction * 1e6 + 1e-4) / 1e6
