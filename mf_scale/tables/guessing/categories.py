"""Guesses whether a column of text holds categories, or numbers with mistakes among them."""

import re
from collections.abc import Callable

import numpy as np

from mf_scale.errors import InputError
from mf_scale.tables.guessing.labels import NO_NUMBER
from mf_scale.tables.guessing.numbers import is_fraction, is_number

OR_CATEGORICAL = ", or name the column in categorical="
_FEW_NUMBERS = 10  # A column with more distinct numbers than this is taken to hold measurements.
_CURRENCY = "$€£¥"
_QUANTITY = re.compile(
    rf"[+-]?([{_CURRENCY}]?)\s*([+-]?\d[\d.,]*)\s*([%‰{_CURRENCY}]|°\w?|[^\W\d][^\d\s]*|)"
)
_PLACEHOLDER = re.compile(r"[\W_]+|#.*[!?]|n\.?[ad]\.?", re.IGNORECASE)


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
        problem = f"is not a number; correct it or empty it{OR_CATEGORICAL}."
        raise word_error or error_at(min(words), problem)


def _are_quantities(words: list[str]) -> bool:
    """Return True for numbers with a unit, like 12% or 1.5 kW, but not for names like 4G and 5G."""
    matches = [match for word in words if (match := _QUANTITY.fullmatch(word))]
    units = {match[1] + match[3] for match in matches}
    if len(matches) < len(words) or len(units) != 1 or not (unit := units.pop()):
        return False
    has_fractions = any(re.search(r"[.,]\d", match[2]) for match in matches)
    return not unit[0].isalpha() or has_fractions or len(words) > _FEW_NUMBERS
