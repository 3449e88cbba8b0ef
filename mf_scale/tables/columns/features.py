"""Readers that turn a column's cells into numbers, and remember what the column held."""

import re

import numpy as np

from mf_scale.data.schema import Column
from mf_scale.errors import InputError
from mf_scale.tables.columns.encoders import Levels, TooManyLabels, Vocabulary
from mf_scale.tables.columns.retry import Hindsight, Reread
from mf_scale.tables.formats.cells import Cells, NotANumber
from mf_scale.tables.guessing.labels import NO_NUMBER, NUMBER, is_fraction

MAX_CATEGORIES = 100
_FEW_NUMBERS = 10  # More distinct numbers than this are measurements, and not names.
_OR_CATEGORICAL = ", or name the column in categorical="
_CURRENCY = "$€£¥"
_QUANTITY = re.compile(
    rf"[+-]?([{_CURRENCY}]?)\s*([+-]?\d[\d.,]*)\s*([%‰{_CURRENCY}]|°\w?|[^\W\d][^\d\s]*|)"
)
_PLACEHOLDER = re.compile(r"[\W_]+|#.*[!?]|n\.?[ad]\.?", re.IGNORECASE)


class Numbers:
    """Finite numbers, with NaN where missing. True and false may stand only among 1 and 0."""

    def __init__(self, remedy: str = "") -> None:
        self._remedy, self._is_binary = remedy, True
        self._truth: Cells | None = None

    def __call__(self, cells: Cells) -> np.ndarray:
        parsed = cells.parse()
        if parsed.is_word is not None and parsed.is_truth is not None:
            if self._truth is None and parsed.is_truth.any():
                self._truth = cells.take(np.flatnonzero(parsed.is_truth)[:1])
            parsed = parsed._replace(is_word=parsed.is_word & ~parsed.is_truth)
        numbers = cells.checked(parsed, self._remedy)
        if self._is_binary:
            self._is_binary = bool(((numbers == 0) | (numbers == 1) | np.isnan(numbers)).all())
        if self._truth is not None and not self._is_binary:
            self._truth.checked(self._truth.parse(), self._remedy)
        return numbers


class Feature:
    """A state or context column. One word makes it text, and `settle` judges whether rightly."""

    def __init__(self, name: str, is_categorical: bool, hindsight: Hindsight) -> None:
        self.name, self._is_declared, self._hindsight = name, is_categorical, hindsight
        self.missing, self._has_read = 0, False
        self._numbers, self._counts = Numbers(_OR_CATEGORICAL), np.zeros(MAX_CATEGORIES)
        self._vocabulary = Vocabulary(
            name,
            hindsight,
            MAX_CATEGORIES,
            "leave out an identifier, which says nothing about an agent, or merge rare values",
        )

    @property
    def _is_text(self) -> bool:
        return self._is_declared or self.name in self._hindsight.text

    def __call__(self, cells: Cells) -> np.ndarray:
        if cells.is_categorical and not self._is_text:
            self._turn_to_text(None)
        self._is_declared |= cells.is_categorical
        try:
            values = self._codes(cells) if self._is_text else self._numbers(cells)
        except NotANumber as error:
            self._turn_to_text(error)
            values = self._codes(cells)
        self._has_read = True
        self.missing += int(np.count_nonzero(np.isnan(values)))
        return values

    def settle(self, values: np.ndarray | None = None) -> None:
        """Refuse text that is likelier spoilt numbers. A context column is judged by its `values`."""
        if self._is_text and not self._is_declared:
            self._require_categories(self._counts if values is None else _counted(values))

    def show(self, value: float) -> str | float:
        return self._vocabulary.show(value) if self._is_text else value

    def column(self, has_missing: bool) -> Column:
        """With its levels in the order of their codes."""
        levels = tuple(self._vocabulary.labels) if self._is_text else None
        return Column(self.name, levels, has_missing)

    def _turn_to_text(self, complaint: InputError | None) -> None:
        self._hindsight.text[self.name] = complaint
        if self._has_read:
            raise Reread

    def _codes(self, cells: Cells) -> np.ndarray:
        try:
            codes = self._vocabulary(cells)
        except TooManyLabels:
            if self._is_declared:
                raise
            labels, complaint = self._vocabulary.labels, self._hindsight.text[self.name]
            if complaint and 2 * sum(map(_is_number, labels)) > len(labels):
                raise complaint from None
            self._require_categories(np.ones(len(labels)))
            raise
        if not self._is_declared:
            self._counts += _counted(codes)
        return codes

    def _require_categories(self, counts: np.ndarray) -> None:
        labels = {
            code: label
            for code, label in enumerate(self._vocabulary.labels)
            if label.lower() not in NO_NUMBER
        }
        numbers = {code: label for code, label in labels.items() if _is_number(label)}
        words = {code: label for code, label in labels.items() if code not in numbers}
        real = {code: word for code, word in words.items() if not _PLACEHOLDER.fullmatch(word)}
        if _are_quantities([*real.values()]):
            raise self._vocabulary.error(
                next(iter(real)), f"is not a plain number; remove the unit{_OR_CATEGORICAL}."
            )
        are_measured = len(numbers) > max(_FEW_NUMBERS, len(words)) or (
            len(words) == 1 and sum(map(is_fraction, numbers.values())) > 1
        )
        if numbers and (
            not real or are_measured or counts[[*numbers]].sum() >= counts[[*words]].sum()
        ):
            complaint = f"is not a number; correct it or empty it{_OR_CATEGORICAL}."
            raise self._hindsight.text[self.name] or self._vocabulary.error(min(words), complaint)


class FittedFeature:
    """A column of a fitted model, which ignores new categories however many there are."""

    def __init__(self, fitted: Column) -> None:
        self.name, self.missing = fitted.name, 0
        self._levels = None if fitted.levels is None else Levels(fitted.levels)
        self._read = self._levels or Numbers()

    def __call__(self, cells: Cells) -> np.ndarray:
        values = self._read(cells)
        self.missing += int(np.count_nonzero(np.isnan(values)))
        return values

    def show(self, value: float) -> str | float:
        return value if self._levels is None else self._levels.labels[int(value)]

    def column(self, has_missing: bool) -> Column:
        levels = None if self._levels is None else tuple(self._levels.labels)
        return Column(self.name, levels, has_missing)


def _counted(codes: np.ndarray) -> np.ndarray:
    return np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=MAX_CATEGORIES)


def _is_number(label: str) -> bool:
    return any(pattern.match(label) for pattern in NUMBER.values())


def _are_quantities(words: list[str]) -> bool:
    """Like 12% or 1.5 kW, where a few whole ones like 4G and 5G are names."""
    matches = [match for word in words if (match := _QUANTITY.fullmatch(word))]
    units = {match[1] + match[3] for match in matches}
    if len(matches) < len(words) or len(units) != 1 or not (unit := units.pop()):
        return False
    has_fractions = any(re.search(r"[.,]\d", match[2]) for match in matches)
    return not unit[0].isalpha() or has_fractions or len(words) > _FEW_NUMBERS
