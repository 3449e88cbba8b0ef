"""Guesses what a cell's text is: a missing value, a flag, a category or a mistyped number."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from mf_scale.errors import InputError
from mf_scale.tables.guessing.dates import ISO_DATE
from mf_scale.tables.guessing.numbers import NUMBER, as_number, is_fraction, is_number

MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat")
NO_NUMBER = (*MISSING, "none", "-nan")  # "none" is not in MISSING because it is a common action.
# Spreadsheets write true and false in the user's language.
TRUTHS = {"true": True, "wahr": True, "vrai": True, "false": False, "falsch": False, "faux": False}
FLAGS = dict.fromkeys(("yes", "y", "t", "true", "1"), 1)
FLAGS |= dict.fromkeys(("no", "n", "f", "false", "0"), 0)
PADDED = re.compile(r"0\d+(\.\d*)?$")  # Such as 01, which is a code and not the number 1.
_SPACES = dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], " ")
_INVISIBLE = dict.fromkeys([0xAD, 0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF], "")
_LOOKALIKES = _SPACES | _INVISIBLE
_WHOLE_SECONDS = re.compile(r"(\d\d:\d\d:\d\d)\.0+")
NOT_A_NUMBER = "is not a number; correct it, empty it or name it in missing="
OR_CATEGORICAL = ", or name the column in categorical="
_FEW_NUMBERS = 10  # A column with more distinct numbers than this is taken to hold measurements.
_CURRENCY = "$€£¥"
_QUANTITY = re.compile(
    rf"[+-]?([{_CURRENCY}]?)\s*([+-]?\d[\d.,]*)\s*([%‰{_CURRENCY}]|°\w?|[^\W\d][^\d\s]*|)"
)
_PLACEHOLDER = re.compile(r"[\W_]+|#.*[!?]|n\.?[ad]\.?", re.IGNORECASE)


def as_seen(text: str) -> str:
    """Return the text with ordinary spaces, and without the characters that do not show."""
    return text if text.isascii() else text.translate(_LOOKALIKES).strip()


def canonical(text: str) -> str:
    """Return one spelling for equal values, such as 1 and 1.0, or a date and its midnight."""
    word = (text := as_seen(text)).lower()
    if word in TRUTHS:
        return str(TRUTHS[word])
    # Identifiers such as 007 and 1e5 keep their form.
    if ("." in text or "e-" in word or "e+" in word) and NUMBER["."].match(text):
        number = float(re.sub(r"[^\d.e+-]", "", word))
        return str(int(number)) if number.is_integer() else repr(number)
    if ISO_DATE.match(text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(f"{text}-01" if len(text) == len("2024-03") else text)
            return str(time.astimezone(UTC) if time.tzinfo else time).removesuffix(" 00:00:00")
    if match := _WHOLE_SECONDS.fullmatch(text):
        return match[1]
    return "0" if text == "-0" else unicodedata.normalize("NFC", text)


def is_word(label: str) -> bool:
    return label not in ("True", "False") and as_number(label) is None and not ISO_DATE.match(label)


def require_categories(
    labels: list[str],
    counts: np.ndarray,
    error_at: Callable[[int, str], InputError],
    word_error: InputError | None,
) -> None:
    """Refuse labels that are probably numbers. `word_error` points at a word among them, if known."""
    given = {code: label for code, label in enumerate(labels) if label.lower() not in NO_NUMBER}
    numbers = {code: label for code, label in given.items() if is_number(label)}
    words = {code: label for code, label in given.items() if code not in numbers}
    real = {code: word for code, word in words.items() if not _PLACEHOLDER.fullmatch(word)}
    if _are_quantities([*real.values()]):
        raise error_at(min(real), f"is not a plain number; remove the unit{OR_CATEGORICAL}.")
    are_measured = len(numbers) > max(_FEW_NUMBERS, len(words)) or (
        len(words) == 1 and sum(map(is_fraction, numbers.values())) > 1
    )
    if numbers and (not real or are_measured or counts[[*numbers]].sum() >= counts[[*words]].sum()):
        problem = f"{NOT_A_NUMBER}{OR_CATEGORICAL}."
        raise word_error or error_at(min(words), problem)


def _are_quantities(words: list[str]) -> bool:
    """Return True for numbers with a unit, like 12% or 1.5 kW, but not for names like 4G and 5G."""
    matches = [match for word in words if (match := _QUANTITY.fullmatch(word))]
    units = {match[1] + match[3] for match in matches}
    if len(matches) < len(words) or len(units) != 1 or not (unit := units.pop()):
        return False
    has_fractions = any(re.search(r"[.,]\d", match[2]) for match in matches)
    return not unit[0].isalpha() or has_fractions or len(words) > _FEW_NUMBERS


def as_values(labels: list[str]) -> list[Any]:
    """Return the labels as booleans or as numbers if all of them are, and otherwise as they are."""
    plain = list(map(canonical, labels))
    if set(plain) <= {"True", "False"}:
        return [label == "True" for label in plain]
    numbers = list(map(as_number, plain))
    return labels if None in numbers or any(map(PADDED.match, labels)) else numbers
