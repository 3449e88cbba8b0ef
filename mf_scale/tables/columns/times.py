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
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.labels import DAY_AND_MONTH, MISSING

DAY = 86_400
_NUMBERS, _LOCAL, _ZONED = "a number", "a time without a zone", "a time with a zone"
_UNDATED = "a time without a date"
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_MONTH = re.compile(
    rf"(?<![\d:])(\d\d?)([-/ ])({'|'.join(_MONTHS)})[a-z]*\2(\d\d)(?![\d:])", re.IGNORECASE
)
_TIME_OF_DAY = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*([ap]m)?", re.IGNORECASE)
_DURATION = re.compile(r"-?\d+ days?\b|P[\dT]")
_WITHOUT_A_DATE = re.compile(r"([a-z]+,?\s+)?\d+:\d\d\S*(\s+[a-z]+)*", re.IGNORECASE)
_ZONE = re.compile(r":\d\d(\.\d+)?\s*(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$", re.IGNORECASE)
_LOOKS_LIKE_A_TIME = re.compile(r"\d:\d\d|\d{4}|\d[./-]\w+[./-]\d")
_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")


class Clock:
    """Reads the column `name` in all of `sources`, which must write steps in the same way."""

    def __init__(self, name: str, sources: Sequence[Source]) -> None:
        self._name, self._sources = name, sources
        self._kind: str | None = None
        self._is_elapsed = False  # Durations, unlike times of day, do not begin anew at midnight.

    @property
    def tells_time(self) -> bool:
        return self._kind in (_LOCAL, _ZONED, _UNDATED)

    @property
    def lacks_dates(self) -> bool:
        return self._kind == _UNDATED and not self._is_elapsed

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
        if self._kind == _UNDATED:
            elapsed = str(pd.Timedelta(np.timedelta64(round(value * 1000), "ms")))
            return elapsed.removeprefix("0 days ") if self.lacks_dates else elapsed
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
        kind = kind if pa.types.is_timestamp(values.type) else _UNDATED
        self._is_elapsed |= pa.types.is_duration(values.type)
        self._require(kind, cells, values.is_valid().to_numpy(zero_copy_only=False))
        ticks = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
        whole, rest = np.divmod(ticks.fill_null(0).to_numpy(), _PER_SECOND[values.type.unit])
        seconds = _seconds(whole, rest / _PER_SECOND[values.type.unit])
        return np.where(values.is_null().to_numpy(zero_copy_only=False), np.nan, seconds)

    def _written_times(self, cells: Cells) -> np.ndarray:
        encoded = pc.dictionary_encode(pc.utf8_trim_whitespace(cells.values.fill_null("")))
        texts, places = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        is_given = np.array([text.lower() not in MISSING for text in texts])
        seconds = np.array([*map(_undated, texts)])
        is_undated = ~np.isnan(seconds)
        self._is_elapsed |= bool((seconds >= DAY).any()) or any(map(_DURATION.match, texts))
        dates = [_with_numbered_month(text) for text in np.array(texts, object)[~is_undated]]
        is_ordered = any(map(DAY_AND_MONTH.search, dates))
        seconds[~is_undated] = _parse(dates, is_ordered and self._is_day_first) if dates else []
        if (is_wrong := (is_given & np.isnan(seconds))[places]).any():
            raise cells.error(
                is_wrong.argmax(),
                "is not a step; write all steps as numbers, or all like 2024-03-01 14:30.",
            )
        is_zoned = np.array([bool(_ZONE.search(text)) for text in texts])
        self._require(_UNDATED, cells, is_undated[places])
        self._require(_LOCAL, cells, (is_given & ~is_zoned & ~is_undated)[places])
        self._require(_ZONED, cells, is_zoned[places])
        return seconds[places]

    @cached_property
    def _is_day_first(self) -> bool:
        """Decided by the whole column, since a single date such as 03/04/2024 cannot tell."""
        dates: set[tuple[int, int, int]] = set()
        proofs: dict[bool, str] = {}
        for source in self._sources:
            for _, block in source.blocks([self._name], 2**16):
                cells = block[self._name]
                for text in cells.values.unique().drop_null().to_pylist() if cells.is_text else ():
                    if match := DAY_AND_MONTH.search(_with_numbered_month(text)):
                        if not dates:
                            first = cells, pc.index(cells.values, text).as_py(), match[2]
                        dates.add((int(match[1]), int(match[3]), int(match[4])))
                        if max(int(match[1]), int(match[3])) > 12:
                            proofs.setdefault(int(match[1]) > 12, match[0])
        if len(proofs) == 2:
            raise InputError(
                f"column {self._name!r} of {self._sources[0].name} has the day first in "
                f"{proofs[True]} and the month first in {proofs[False]}; write dates like 2024-03-01."
            )
        cells, index, separator = first
        is_day_first = next(iter(proofs), True)
        if _may_have_year_first(dates, is_day_first):
            raise cells.error(
                index,
                "is ambiguous, as the year may come first or last; write dates like 2024-03-01.",
            )
        if proofs or separator == "." or len(dates) == 1:
            return is_day_first
        raise cells.error(
            index,
            "is ambiguous, as no date shows whether the day or the month comes first; write dates "
            "like 2024-03-01.",
        )


def _may_have_year_first(dates: set[tuple[int, int, int]], is_day_first: bool) -> bool:
    """Whether they are dates in that order too, and lie closer together in it."""
    if not all(1 <= month <= 12 and 1 <= day <= 31 for _, month, day in dates):
        return False
    first, middle, last = np.transpose([*dates])
    day, month = (first, middle) if is_day_first else (middle, first)
    return bool(np.ptp(372 * first + 31 * middle + last) < np.ptp(372 * last + 31 * month + day))


def _with_numbered_month(text: str) -> str:
    """14-Jan-24 as 14.1.24, whose year is as much in doubt."""
    return _NAMED_MONTH.sub(lambda d: f"{d[1]}.{_MONTHS.index(d[3].lower()) + 1}.{d[4]}", text)


def _undated(text: str) -> float:
    """The seconds of a time of day or a duration, or else NaN."""
    if time := _TIME_OF_DAY.fullmatch(text):
        hours = int(time[1]) % 12 + 12 * (time[4].lower() == "pm") if time[4] else int(time[1])
        whole, fraction = divmod(float(time[3] or 0), 1)
        return float(
            _seconds(np.array(3600 * hours + 60 * int(time[2]) + whole), np.array(fraction))
        )
    if _DURATION.match(text) and not pd.isna(elapsed := pd.to_timedelta(text, errors="coerce")):
        whole, nanoseconds = divmod(elapsed.value, 10**9)
        return float(_seconds(np.array(whole), np.array(nanoseconds / 1e9)))
    return np.nan


def _parse(texts: list[str], is_day_first: bool) -> np.ndarray:
    """Seconds, or NaN for what is no time."""

    def in_iso_order(date: re.Match[str]) -> str:
        day, month = (date[1], date[3]) if is_day_first else (date[3], date[1])
        year = int(date[4]) + (len(date[4]) == 2) * (2000 if int(date[4]) < 69 else 1900)
        return f"{year}-{month:0>2}-{day:0>2}"

    written = pd.Series(
        [
            DAY_AND_MONTH.sub(in_iso_order, t)
            if _LOOKS_LIKE_A_TIME.search(t) and not _WITHOUT_A_DATE.fullmatch(t)
            else None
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
