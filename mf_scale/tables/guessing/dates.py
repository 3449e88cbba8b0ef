"""Parses dates, times and durations as seconds, and guesses whether the day or month is first."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from mf_scale.errors import InputError

DAY = 86_400
EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")
ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d.*)?)?$")
DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
DURATION = re.compile(r"-?\d+ days?\b|P[\dT]")
ZONE = re.compile(r":\d\d(\.\d+)?\s*([ap]m\s*)?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)\b", re.IGNORECASE)
_ISO_WEEK = re.compile(r"(\d{4})[- ]?W(\d\d?)(?:-?(\d))?", re.IGNORECASE)
_OFFSET_FROM_GMT = re.compile(
    r"(?<=[\d\s])(?:GMT|UTC?)\s*([+-])(\d\d??):?(\d\d)?(?!\d)( \(.*\)$)?", re.IGNORECASE
)
# In CET+1 the sign could be meant either way.
_OFFSET_FROM_OTHER_ZONE = re.compile(r":\d\d.*[\d\s](?![ap]m)[a-z]+[+-]\d", re.IGNORECASE)
_END_OF_DAY = re.compile(r"(?<=[\sT])24(?=:00(:00(\.0+)?)?(?![\d:.]))")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_MONTH = re.compile(
    rf"(?<![\d:])(\d\d?)([-/ ])({'|'.join(_MONTHS)})[a-z]*\2(\d\d)(?![\d:])", re.IGNORECASE
)
_TIME_OF_DAY = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*([ap]m)?", re.IGNORECASE)
_WITHOUT_A_DATE = re.compile(r"([a-z]+,?\s+)?\d+:\d\d\S*(\s+[a-z]+)*", re.IGNORECASE)
_LOOKS_LIKE_A_TIME = re.compile(r"\d:\d\d|\d{4}|\d[./-]\w+[./-]\d")


def are_dates(labels: list[str]) -> bool:
    return bool(labels) and all(ISO_DATE.match(t) or DAY_AND_MONTH.match(t) for t in labels)


def guess_day_first(
    found: list[re.Match[str]], column: str, refuse: Callable[[str], InputError]
) -> bool:
    """Decide from all of a column's matches of `DAY_AND_MONTH` whether the day comes first."""
    dates = {(int(date[1]), int(date[3]), int(date[4])) for date in found}
    proofs = {int(d[1]) > 12: d[0] for d in reversed(found) if max(int(d[1]), int(d[3])) > 12}
    remedy = "write dates like 2024-03-01."
    if len(proofs) == 2:
        raise InputError(
            f"{column} has the day first in {proofs[True]} and the month first in {proofs[False]}; "
            f"{remedy}"
        )
    is_day_first = next(iter(proofs), True)
    if _may_have_year_first(dates, is_day_first):
        raise refuse(f"is ambiguous, as the year may come first or last; {remedy}")
    if proofs or found[0][2] == "." or len(dates) == 1:
        return is_day_first
    raise refuse(
        f"is ambiguous, as no date shows whether the day or the month comes first; {remedy}"
    )


def _may_have_year_first(dates: set[tuple[int, int, int]], is_day_first: bool) -> bool:
    """Return whether reading the year first gives valid dates that lie closer together."""
    if not all(1 <= month <= 12 and 1 <= day <= 31 for _, month, day in dates):
        return False
    first, middle, last = np.transpose([*dates])
    day, month = (first, middle) if is_day_first else (middle, first)
    return bool(np.ptp(372 * first + 31 * middle + last) < np.ptp(372 * last + 31 * month + day))


def standardised(text: str) -> str:
    """Rewrite GMT+2 as +02:00, because pandas would invert its sign, as POSIX does.

    14-Jan-24 becomes 14.1.24, so that it too is checked for a year that comes first.
    """
    if week := _ISO_WEEK.fullmatch(text):
        with suppress(ValueError):
            return str(datetime.fromisocalendar(*map(int, week.groups("1"))))
    text = text.replace("\u2212", "-")
    text = _OFFSET_FROM_GMT.sub(lambda z: f"{z[1]}{z[2]:0>2}:{z[3] or '00'}", text)
    return _NAMED_MONTH.sub(lambda d: f"{d[1]}.{_MONTHS.index(d[3].lower()) + 1}.{d[4]}", text)


def parse_digits(numbers: np.ndarray, every: float) -> np.ndarray:
    """Return the seconds of dates like 20200131, or NaN. Steps of `every` seconds may need fewer digits."""
    codes, distinct = pd.factorize(numbers, use_na_sentinel=False)
    texts, seconds = (
        pd.Series([f"{each:.15g}" for each in distinct]),
        np.full(len(distinct), np.nan),
    )
    for digits in range(4 if every >= 365 * DAY else 6 if every >= 28 * DAY else 8, 15, 2):
        fits, form = texts.str.len() == digits, "%Y%m%d%H%M%S"[: digits - 2]
        times = pd.to_datetime(texts[fits], format=form, utc=True, errors="coerce")
        seconds[fits] = (times.dt.as_unit("s") - EPOCH).dt.total_seconds()
    return seconds[codes]


def parse_undated(text: str) -> float:
    """Return the seconds of a time of day or a duration, or NaN for other text."""
    if time := _TIME_OF_DAY.fullmatch(text):
        hours = int(time[1]) % 12 + 12 * (time[4].lower() == "pm") if time[4] else int(time[1])
        whole, fraction = divmod(float(time[3] or 0), 1)
        return to_seconds(3600 * hours + 60 * int(time[2]) + whole, fraction)
    if DURATION.match(text) and not pd.isna(elapsed := pd.to_timedelta(text, errors="coerce")):
        whole, nanoseconds = divmod(elapsed.value, 10**9)
        return to_seconds(whole, nanoseconds / 1e9)
    return np.nan


def parse_dated(texts: list[str], is_day_first: bool) -> np.ndarray:
    """Return the seconds since 1970, or NaN for text that is not a date."""

    def in_iso_order(date: re.Match[str]) -> str:
        day, month = (date[1], date[3]) if is_day_first else (date[3], date[1])
        year = int(date[4]) + (len(date[4]) == 2) * (2000 if int(date[4]) < 69 else 1900)
        return f"{year}-{month:0>2}-{day:0>2}"

    def for_pandas(text: str) -> str | None:
        is_unclear = _WITHOUT_A_DATE.fullmatch(text) or _OFFSET_FROM_OTHER_ZONE.search(text)
        if is_unclear or not _LOOKS_LIKE_A_TIME.search(text):
            return None
        return DAY_AND_MONTH.sub(in_iso_order, _END_OF_DAY.sub("00", text))

    written = pd.Series([*map(for_pandas, texts)], dtype=object)
    seconds = np.full(len(texts), np.nan)
    for form in ("ISO8601", "mixed"):  # "mixed" is slow, so it gets only what is left.
        left = np.isnan(seconds)
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(written[left], format=form, utc=True, errors="coerce")
        whole = (times.dt.floor("s").dt.as_unit("s") - EPOCH).dt.total_seconds().to_numpy()
        seconds[left] = to_seconds(whole, times.dt.microsecond.to_numpy(float) / 1e6)
    return seconds + DAY * np.array([bool(_END_OF_DAY.search(text)) for text in texts])


def to_seconds(whole: Any, fraction: Any) -> Any:
    """Round down to the microsecond, so that a time is the same number in every format."""
    return whole + np.floor(fraction * 1e6 + 1e-4) / 1e6
