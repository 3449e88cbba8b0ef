"""Parses dates, times and durations as seconds."""

import re
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mf_scale.errors import InputError
from mf_scale.tables.guessing.numbers import is_number

DAY = 86_400
EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")
ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d.*)?)?$")
DAY_AND_MONTH = re.compile(r"\d{1,2}([./-])\d{1,2}\1(\d{4}|\d{2})(?!\d)")
DURATION = re.compile(r"-?\d+ days?\b|P[\dT]")
_PLAIN_TIME = re.compile(r"(?i)\d\d?(:\d\d){1,2}( ?[ap]m)?|-?\d+ days? [+\d:.]+")
# pandas gets only the date, because it refuses 24:00 and inverts the sign of GMT+2.
_CLOCK = re.compile(
    r"(?P<hour>(?<=\dT)\d\d|(?<![+\d])\d+(?=:\d)):?(?P<minute>[0-5]\d)?:?(?P<second>[0-5]\d([.,]\d+)?)?"
    r"\s*(?P<half>[ap]m)?\s*(?P<zone>Z|UTC?|GMT)?\s*"
    r"((?P<sign>[+\u2212-])(?P<hours>\d\d??):?(?P<minutes>\d\d)?(?!\d))?( \(.*\)$)?",
    re.IGNORECASE,
)
_SPARE_WORDS = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+(?=\w)|(?<=\d)(st|nd|rd|th)\b| at$"
# No date fits two of these formats. A column's other dates must all fit one of the orders.
FORMATS = "ISO8601", "%G-W%V-%u", "%Y-%m-%d-%H", "%Y-%b-%d", "%d-%b-%Y", "%b-%d-%Y", "%b-%Y"
_ORDERS = "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y", "%m-%Y"
_WITHOUT_YEAR = "%d-%m", "%m-%d"  # As building simulators write them, with slashes.


class Written(NamedTuple):
    """A text's date, and the time that follows its midnight. A duration has no date."""

    date: str
    seconds: float = 0.0
    fraction: float = 0.0
    is_zoned: bool = False


def are_dates(labels: list[str]) -> bool:
    return bool(labels) and all(ISO_DATE.match(t) or DAY_AND_MONTH.match(t) for t in labels)


def are_times(texts: list[str]) -> bool:
    """Whether all are dates in any spelling, or plain times of day or durations. Codes are not."""
    if all(map(_PLAIN_TIME.fullmatch, texts)):
        return True
    dates = [taken_apart(text).date for text in texts]
    left = list(compress(dates, np.isnan(parse_dates(dates, FORMATS))))
    fits = not left or (
        are_dates(left) and any(np.isfinite(parse_dates(left, [k])).all() for k in _ORDERS)
    )
    return fits and not any(map(is_number, texts))


def taken_apart(text: str) -> Written:
    if DURATION.match(text) and not pd.isna(elapsed := pd.to_timedelta(text, errors="coerce")):
        whole, nanoseconds = divmod(elapsed.value, 10**9)
        return Written("", whole, nanoseconds / 1e9)
    if not (clock := _CLOCK.search(text)):
        return Written(text)
    date = f"{text[: clock.start()].removesuffix('T')} {text[clock.end() :]}".strip()
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"].lower() == "pm" else 0)
    second, fraction = divmod(float((clock["second"] or "0").replace(",", ".")), 1)
    offset = 3600 * int(clock["hours"] or 0) + 60 * int(clock["minutes"] or 0)
    seconds = 3600 * hour + 60 * int(clock["minute"] or 0) + second
    seconds -= offset if clock["sign"] == "+" else -offset
    is_zoned = bool(clock["zone"] or clock["sign"])
    return Written(date, np.nan if date and hour > 24 else seconds, fraction, is_zoned)


def parse_dates(dates: Sequence[str], formats: Sequence[str]) -> np.ndarray:
    """Return the seconds since 1970 by the first format that fits, or NaN."""
    plain, seconds = np.array([*map(_hyphenated, dates)], object), np.full(len(dates), np.nan)
    for form in formats:
        if (is_left := np.isnan(seconds)).any():
            times = pd.to_datetime(plain[is_left], format=form, utc=True, errors="coerce")
            seconds[is_left] = (times.as_unit("s") - EPOCH).total_seconds()
    return seconds


def order_of(dates: list[str], refuse: Callable[[str], InputError]) -> str:
    """Return the format that fits most of a column's dates, and refuse them if two fit all."""
    orders = _ORDERS + _WITHOUT_YEAR if "/" in dates[0] else _ORDERS
    readings = {order: parse_dates(dates, [order]) for order in orders}
    best = min(readings, key=lambda order: np.isnan(readings[order]).sum())
    remedy = "write dates like 2024-03-01."
    if best in _WITHOUT_YEAR and (np.diff(np.sort(readings[best])) > 183 * DAY).any():
        raise refuse(f"has no year, and may run over New Year; {remedy}")
    year_first = parse_dates(dates, ["%y-%m-%d", "%y-%b-%d"])
    if np.ptp(year_first) + DAY < np.ptp(readings[best]):  # A leap day may part the two.
        raise refuse(f"is ambiguous, as the year may come first or last; {remedy}")
    whole = {tuple(each) for each in readings.values() if not np.isnan(each).any()}
    if len(whole) > 1 and len(dates) > 1 and "." not in dates[0]:  # With dots, the day is first.
        raise refuse(
            f"is ambiguous, as no date shows whether the day or the month comes first; {remedy}"
        )
    return best


def parse_digits(numbers: np.ndarray, every: float) -> np.ndarray:
    """Return the seconds of dates like 20200131, or NaN. Steps of `every` seconds may need fewer digits."""
    codes, distinct = pd.factorize(numbers, use_na_sentinel=False)
    texts = np.array([f"{each:.15g}" for each in distinct])
    seconds = np.full(len(texts), np.nan)
    for digits in range(4 if every >= 365 * DAY else 6 if every >= 28 * DAY else 8, 15, 2):
        fits = np.strings.str_len(texts) == digits
        seconds[fits] = parse_dates(texts[fits].tolist(), ["%Y%m%d%H%M%S"[: digits - 2]])
    return seconds[codes]


def to_seconds(whole: Any, fraction: Any) -> Any:
    """Round down to the microsecond, so that a time is the same number in every format."""
    return whole + np.floor(fraction * 1e6 + 1e-4) / 1e6


def _hyphenated(date: str) -> str:
    """Spell "Fri, 1 March 2024" as 1-Mar-2024. A week or a quarter becomes its first day."""
    date = re.sub(r"(?i)W\d+$", r"\g<0>-1", re.sub(_SPARE_WORDS, "", date))
    date = re.sub(r"Q([1-4])$", lambda quarter: f"-{3 * int(quarter[1]) - 2}", date)
    words = re.findall(r"(?i)W?\d+|(?<![a-z])[a-z]{1,3}", date)
    return "-".join(words) if any(map(str.isdigit, words)) else ""  # pandas would read "now".
