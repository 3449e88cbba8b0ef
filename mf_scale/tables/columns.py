"""Readers that turn a column's cells into numbers, and remember what the column held."""

import numpy as np

from mf_scale.data.schema import Column
from mf_scale.tables.cells import Cells

MAX_CATEGORIES = 100


class Vocabulary:
    """Numbers a column's labels as they turn up. A missing one is NaN."""

    def __init__(self, limit: float = np.inf, remedy: str = "") -> None:
        self._codes: dict[str, int] = {}
        self._limit, self._remedy = limit, remedy
        self.is_typed_text = False  # Then "1" is a name, where in a text file it is a number.

    @property
    def labels(self) -> list[str]:
        return list(self._codes)

    def __call__(self, cells: Cells) -> np.ndarray:
        self.is_typed_text |= cells.is_text and cells.piece.delimiter is None
        labels, places = cells.labels()
        codes = np.full(len(labels), np.nan)
        for place, label in enumerate(labels):
            if label is not None:
                codes[place] = self._codes.setdefault(label, len(self._codes))
            if len(self._codes) > self._limit:
                raise cells.error(
                    (places == place).argmax(),
                    f"takes the column past the limit of {self._limit} distinct values; "
                    f"{self._remedy}.",
                )
        return codes[places]

    def show(self, code: float) -> str:
        return self.labels[int(code)]


class Feature:
    """A state or context column. Unless its kind is given, most of its first cells decide."""

    def __init__(
        self, name: str, is_categorical: bool | None, limit: float = MAX_CATEGORIES
    ) -> None:
        self.name, self._is_categorical, self.missing = name, is_categorical, 0
        self._remedy = "" if is_categorical is False else ", or name the column in categorical="
        self._vocabulary = Vocabulary(
            limit,
            "leave out an identifier, which says nothing about an agent, or merge rare values",
        )

    @classmethod
    def like(cls, column: Column) -> "Feature":
        """For a column of a fitted model, which ignores new categories however many there are."""
        return cls(column.name, column.levels is not None, np.inf)

    def __call__(self, cells: Cells) -> np.ndarray:
        if self._is_categorical is None and cells.is_categorical:
            self._is_categorical = True
        values = None if self._is_categorical else self._numbers(cells)
        values = self._vocabulary(cells) if values is None else values
        self.missing += int(np.count_nonzero(np.isnan(values)))
        return values

    def _numbers(self, cells: Cells) -> np.ndarray | None:
        parsed = cells.parse()
        if self._is_categorical is None:
            words = 0 if parsed.is_word is None else np.count_nonzero(parsed.is_word)
            numbers = np.count_nonzero(~np.isnan(parsed.numbers))
            if words or numbers:
                self._is_categorical = bool(words > numbers)
        return None if self._is_categorical else cells.checked(parsed, self._remedy)

    def show(self, value: float) -> str | float:
        return self._vocabulary.show(value) if self._is_categorical else value

    def column(self, has_missing: bool) -> Column:
        """With its levels in the order of their codes."""
        levels = tuple(self._vocabulary.labels) if self._is_categorical else None
        return Column(self.name, levels, has_missing)
