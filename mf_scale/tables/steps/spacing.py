"""Decides which steps are consecutive."""

import re
from collections.abc import Callable
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mf_scale.errors import InputError
from mf_scale.tables.guessing.dates import DAY
from mf_scale.tables.guessing.numbers import as_number

TOLERANCE = 0.1  # This allows months of 28 to 31 days, days of 23 to 25 hours, and clock jitter.
_CALENDAR = {"week": 7, "month": 365.25 / 12, "quarter": 365.25 / 4, "year": 365.25}
_CALENDAR_CODES = {"W": "week", "MS": "month", "ME": "month", "M": "month", "mo": "month"} | {
    code + end: unit for code, unit in (("Q", "quarter"), ("Y", "year")) for end in ("", "S", "E")
}


def parse_every(every: Any) -> str | float | None:
    """Return the argument `every` as a number, or as text if it is a duration."""
    if isinstance(every, timedelta | np.timedelta64):
        every = f"{pd.Timedelta(every).total_seconds():f}s"
    elif isinstance(every, pd.offsets.BaseOffset):
        every = every.freqstr.partition("-")[0]
    elif isinstance(every, str) and (number := as_number(every.strip())) is not None:
        every = number
    if every is None:
        return None
    if not (isinstance(every, str | Real) and 0 < length_of(every) < np.inf):
        raise InputError(
            f"every is {every!r}; give a positive number, or a duration such as '15min' or '1 month'."
        )
    return every if isinstance(every, str) else float(every)


def consecutive(
    distances: np.ndarray, every: str | float | None, has_times: bool, pair: Callable[[int], str]
) -> tuple[np.ndarray, str | float]:
    """Flag the distances that are one step long, and give that length as a value of `every`.

    A distance is NaN between episodes. `pair(k)` names the two steps at the ends of distance k.
    """
    if every is None:
        length = _inferred(distances[~np.isnan(distances)], has_times)
        if np.isnan(length):
            closest = pair(int(np.nanargmin(distances)))
            raise InputError(
                f"the steps are unevenly spaced, the closest being {closest}; "
                "say with every= how far apart consecutive steps are."
            )
    elif isinstance(every, str) != has_times:
        numbers = "numbers, and no dates like 20240301; give a number"
        wanted = "times; give a duration such as '15min'" if has_times else numbers
        raise InputError(f"every is {every!r}, but the steps are {wanted}.")
    else:
        length = length_of(every)
    every = f"{length:.9f}s" if has_times else length
    if (is_close := distances <= (1 - TOLERANCE) * length).any():
        raise InputError(
            f"{pair(int(is_close.argmax()))} are closer than one step of {in_words(every)}; round the "
            "steps, keep only those at which the controller acts, or correct every=."
        )
    return distances < least_gap(every), every


def period_of_bursts(distances: np.ndarray, length: float, has_changed: np.ndarray) -> float | None:
    """Return the distance between regular bursts of steps, if each burst could be a single step.

    `has_changed` flags the distances across which the action changes.
    """
    known = np.sort(distances[~np.isnan(distances)])
    alike = np.searchsorted(known, known * (1 + 2 * TOLERANCE)) - np.arange(len(known))
    if not len(known) or (pause := known[(known * (alike - 1)).argmax()]) < 3 * length:
        return None
    is_short, pauses = distances < pause / 2, distances[distances >= pause / 2]
    bursts, usual = np.cumsum(~is_short), float(np.median(pauses))
    span = distances[is_short].sum() / bursts[-1]
    is_regular = 2 * (abs(pauses - usual) < TOLERANCE * usual).sum() > max(len(pauses), 4)
    changes = np.bincount(bursts[is_short & has_changed]).max(initial=0)
    # A brief burst may begin just before its step's action does.
    return usual + span if is_regular and changes <= (span < TOLERANCE * usual) else None


def least_gap(every: str | float) -> float:
    """Return the distance from which two steps no longer count as consecutive."""
    return (1 + TOLERANCE) * length_of(every)


def _inferred(distances: np.ndarray, has_times: bool) -> float:
    """Return the smallest distance if it is 1 or makes up half of them, and NaN otherwise."""
    if not len(distances) or (not has_times and distances.min() == 1 and not (distances % 1).any()):
        return 1.0
    least = distances[distances < distances.min() * (1 + TOLERANCE) / (1 - TOLERANCE)]
    return float(np.median(least)) if 2 * len(least) >= len(distances) else np.nan


def length_of(every: str | Real | float) -> float:
    if not isinstance(every, str):
        return float(every)
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)?\s*([A-Za-z]+)\s*", every)):
        return _duration(every)
    unit = _CALENDAR_CODES.get(match[2], match[2].lower().removesuffix("s"))
    one = _CALENDAR[unit] * DAY if unit in _CALENDAR else _duration(f"1{match[2]}")
    return float(match[1] or 1) * one


def _duration(text: str) -> float:
    # Versions of pandas differ in which spellings of these units they accept.
    text = re.sub(r"(?<=\d)T$", "min", text).lower()
    try:
        return pd.Timedelta(re.sub(r"(?<=[\d ])d\b", "D", text)).total_seconds()
    except (ValueError, OverflowError):
        return np.nan


def in_words(every: str | float) -> str:
    if not isinstance(every, str):
        return f"{every:.12g}"
    seconds = length_of(every)
    for unit, length in (("d", DAY), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds / length:.4g} {unit}"
    return f"{seconds:.4g} s"
