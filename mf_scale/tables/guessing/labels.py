"""The ways in which formats write one number, truth or date."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from mf_scale.tables.guessing.numbers import OTHER, number_pattern

MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat")
NO_NUMBER = (*MISSING, "none", "-nan")  # As a label, "none" is often an action.
# Spreadsheets write these in their own language.
TRUTHS = {"true": True, "wahr": True, "vrai": True, "false": False, "falsch": False, "faux": False}
FLAGS = dict.fromkeys(("yes", "y", "t", "true", "1"), 1) | dict.fromkeys(
    ("no", "n", "f", "false", "0"), 0
)
NUMBER = {mark: re.compile(number_pattern(mark), re.ASCII) for mark in OTHER}
ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d.*)?)?$")
DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_WHOLE_SECONDS = re.compile(r"(\d\d:\d\d:\d\d)\.0+")


def spelling(text: str) -> str:
    """One spelling for a label, so that 1 and 1.0, or a date and its midnight, are the same."""
    word = text.lower()
    if word in TRUTHS:
        return str(TRUTHS[word])
    # Identifiers such as 007 and 1e5 keep their form.
    if ("." in text or "e-" in word or "e+" in word) and NUMBER["."].match(text):
        number = float(re.sub(r"[^\d.e+-]", "", word))
        return str(int(number)) if number.is_integer() else repr(number)
    if ISO_DATE.match(text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text + "-01" * (len(text) == len("2024-03")))
            return str(time.astimezone(UTC) if time.tzinfo else time).removesuffix(" 00:00:00")
    if match := _WHOLE_SECONDS.fullmatch(text):
        return match[1]
    return "0" if text == "-0" else unicodedata.normalize("NFC", text)


def with_point(text: str, mark: str) -> str:
    """A number of a file whose decimal mark is `mark`, with the same digits. Other text stays."""
    if mark == "," and "," in text and NUMBER[","].match(text):
        return re.sub(r"[^\d,eE+-]", "", text).replace(",", ".")
    return text


def is_fraction(text: str) -> bool:
    """Such labels may be names, as 1.1 and 1.10 are of versions."""
    return bool(re.fullmatch(r"[+-]?\d+\.\d*[1-9]0*", text))


def as_number(label: str) -> int | float | None:
    if not NUMBER["."].match(label) or not re.fullmatch(r"[\d.eE+-]{1,400}", label):
        return None
    if label.lstrip("+-").isdigit():
        return int(label) if abs(int(label)) < 2**63 else None
    return float(label) if np.isfinite(float(label)) else None
