"""Gives the labels of episodes, actions and categories integer codes. A missing one becomes NaN."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mf_scale.errors import InputError
from mf_scale.runtime.text import quoted
from mf_scale.tables.columns.retry import ColumnTypes, ReadAgain
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.guessing.labels import MISSING, PADDED, as_seen, as_values, canonical, is_word
from mf_scale.tables.guessing.numbers import is_fraction


class TooManyLabels(InputError):
    """A column has more distinct labels than its limit."""


@dataclass
class _Entry:
    """A label's code and first cell, and its spellings in typed formats and in text files."""

    code: int
    first: Cells | None
    typed: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)


class LabelEncoder:
    """Numbers a column's labels in the order of their first appearance.

    Spellings of one value, such as 1 and 1.0, share a code until two prove to be different names.
    A text file with both 1.1 and 1.10 proves that if `may_be_names`, and is refused otherwise.
    """

    def __init__(
        self,
        name: str,
        types: ColumnTypes,
        limit: float = np.inf,
        remedy: str = "",
        may_be_names: bool = True,
    ) -> None:
        self._name, self._types, self._may_be_names = name, types, may_be_names
        self._limit, self._remedy = limit, remedy
        self._entries: dict[str, _Entry] = {}
        self._seen: dict[tuple[bool, bool], dict[str, float]] = {}
        self._is_verbatim = name in types.verbatim
        self.holds_names = self._is_verbatim  # If so, "1" must not become a number.

    @property
    def labels(self) -> list[str]:
        spellings = (text for entry in self._entries.values() for text in entry.written)
        has_words = any(map(is_word, self._entries)) or any(map(PADDED.match, spellings))

        def label(key: str, entry: _Entry) -> str:
            written = [text for text in entry.written if has_words or is_fraction(text)]
            own = [*entry.typed] or written
            return own[0] if len(own) == 1 else key

        return [label(*each) for each in self._entries.items()]

    @property
    def values(self) -> list[Any]:
        """The labels, as numbers or booleans if they all are and no cell was typed as text."""
        return self.labels if self.holds_names else as_values(self.labels)

    def __call__(self, cells: Cells) -> np.ndarray:
        self.holds_names |= cells.is_typed_text
        texts, rows = cells.distinct()
        texts = [*map(cells.with_point, texts)]
        seen = self._seen.setdefault((cells.is_text, cells.is_typed_text), {})
        for k, text in enumerate(texts):
            if text not in seen:
                is_given = text and (cells.is_typed_text or text.lower() not in MISSING)
                seen[text] = self._code(text, cells, rows, k) if is_given else np.nan
        return np.array([seen[text] for text in texts], np.float64).take(rows)

    def show(self, code: float) -> str:
        return self.labels[int(code)]

    def error(self, code: int, problem: str) -> InputError:
        """Point at the label's first cell. Only an encoder with a limit remembers that cell."""
        first = [*self._entries.values()][code].first
        assert first is not None
        return first.error(0, problem)

    def _code(self, text: str, cells: Cells, rows: np.ndarray, k: int) -> int:
        key = as_seen(text) if self._is_verbatim and cells.is_text else canonical(text)
        if (entry := self._entries.get(key)) is None:
            first = None if self._limit == np.inf else cells.take((rows == k).argmax()[None])
            entry = self._entries[key] = _Entry(len(self._entries), first)
            if first is not None and len(self._entries) > self._limit:
                problem = f"takes the column past the limit of {self._limit} distinct values"
                raise first.error(0, f"{problem}; {self._remedy}.", TooManyLabels)
        spellings = entry.typed if cells.is_typed_text else entry.written
        if cells.is_text and text not in spellings:
            spellings.add(text)
            fractions = set(filter(is_fraction, entry.typed | entry.written))
            if len(fractions) > 1 and not (self._may_be_names or entry.typed):
                raise cells.error(
                    (rows == k).argmax(),
                    f"is the same number as {quoted(min(fractions - {text}))}; write them alike, or "
                    "name the column in categorical= if they are two names.",
                )
            if len(fractions) > 1 or len(set(map(as_seen, entry.typed))) > 1:
                self._types.verbatim.add(self._name)
                raise ReadAgain
        return entry.code


class FittedLabelEncoder:
    """Numbers a column's labels, spelling them as a fitted model does if it knows them."""

    def __init__(self, known: Sequence[str]) -> None:
        self._known, self._codes = set(known), dict[str, int]()
        self._alike: dict[str, list[str]] = {}
        for level in known:
            self._alike.setdefault(canonical(level), []).append(level)

    @property
    def labels(self) -> list[str]:
        return list(self._codes)

    def __call__(self, cells: Cells) -> np.ndarray:
        texts, rows = cells.distinct()
        codes = np.full(len(texts), np.nan)
        for k, text in enumerate(texts):
            if text in self._known or text.lower() not in MISSING:
                text = text if text in self._known else cells.with_point(text)
                text = text if cells.is_text else canonical(text)
                label = self.fitted_label(text, cells.is_typed_text)
                codes[k] = self._codes.setdefault(label, len(self._codes))
        return codes[rows]

    def fitted_label(self, text: str, is_name: bool) -> str:
        alike = self._alike.get(canonical(text), [])
        is_own = text in self._known or len(alike) != 1 or (is_name and is_fraction(text))
        return text if is_own else alike[0]
