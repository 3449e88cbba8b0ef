"""The labels of episodes, actions and categories, matched between formats but never merged."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mf_scale.errors import InputError
from mf_scale.tables.columns.retry import Hindsight, Reread
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.guessing.labels import (
    ISO_DATE,
    MISSING,
    as_number,
    is_fraction,
    spelling,
    with_point,
)
from mf_scale.tables.names import quoted


class TooManyLabels(InputError):
    """A column went past its limit."""


@dataclass
class _Entry:
    """One label, as it was spelt in `typed` text and as it was `written` in text files."""

    code: int
    first: Cells | None
    typed: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)


class Vocabulary:
    """Numbers a column's labels as they turn up. A missing one is NaN.

    Spellings of one value share a number, until two of them prove to be different names.
    `may_be_names` says that 1.1 and 1.10 in a text file are such proof, and not a reason to ask.
    """

    def __init__(
        self,
        name: str,
        hindsight: Hindsight,
        limit: float = np.inf,
        remedy: str = "",
        may_be_names: bool = True,
    ) -> None:
        self._name, self._hindsight, self._may_be_names = name, hindsight, may_be_names
        self._limit, self._remedy = limit, remedy
        self._entries: dict[str, _Entry] = {}
        self._is_verbatim = name in hindsight.verbatim
        self.holds_names = self._is_verbatim  # Then "1" is a name, and no number.

    @property
    def labels(self) -> list[str]:
        has_words = any(map(_is_word, self._entries))

        def label(key: str, entry: _Entry) -> str:
            written = [text for text in entry.written if has_words or is_fraction(text)]
            own = [*entry.typed] or written
            return own[0] if len(own) == 1 else key

        return [label(*each) for each in self._entries.items()]

    def __call__(self, cells: Cells) -> np.ndarray:
        self.holds_names |= cells.is_typed_text
        texts, mark, places = cells.distinct()
        codes = np.full(len(texts), np.nan)
        for place, text in enumerate(texts):
            if text and (cells.is_typed_text or text.lower() not in MISSING):
                codes[place] = self._code(with_point(text, mark), cells, places, place)
        return codes[places]

    def show(self, code: float) -> str:
        return self.labels[int(code)]

    def error(self, code: int, complaint: str) -> InputError:
        """At the label's first cell, which only a column with a limit remembers."""
        first = [*self._entries.values()][code].first
        assert first is not None
        return first.error(0, complaint)

    def _code(self, text: str, cells: Cells, places: np.ndarray, place: int) -> int:
        key = text if self._is_verbatim and cells.is_text else spelling(text)
        if (entry := self._entries.get(key)) is None:
            first = None if self._limit == np.inf else cells.take((places == place).argmax()[None])
            entry = self._entries[key] = _Entry(len(self._entries), first)
            if len(self._entries) > self._limit:
                complaint = f"takes the column past the limit of {self._limit} distinct values"
                raise TooManyLabels(*self.error(entry.code, f"{complaint}; {self._remedy}.").args)
        spellings = entry.typed if cells.is_typed_text else entry.written
        if cells.is_text and text not in spellings:
            spellings.add(text)
            fractions = set(filter(is_fraction, entry.typed | entry.written))
            if len(fractions) > 1 and not (self._may_be_names or entry.typed):
                raise cells.error(
                    (places == place).argmax(),
                    f"is the same number as {quoted(min(fractions - {text}))}; write them alike, or "
                    "name the column in categorical= if they are two names.",
                )
            if len(fractions) > 1 or len(entry.typed) > 1:
                self._hindsight.verbatim.add(self._name)
                raise Reread
        return entry.code


class Levels:
    """Reads a column whose categories a fit has `known`. It numbers any others too."""

    def __init__(self, known: Sequence[str]) -> None:
        self._known, self._codes = set(known), dict[str, int]()
        self._alike: dict[str, list[str]] = {}
        for level in known:
            self._alike.setdefault(spelling(level), []).append(level)

    @property
    def labels(self) -> list[str]:
        return list(self._codes)

    def __call__(self, cells: Cells) -> np.ndarray:
        texts, mark, places = cells.distinct()
        codes = np.full(len(texts), np.nan)
        for place, text in enumerate(texts):
            if text in self._known or text.lower() not in MISSING:
                text = text if text in self._known else with_point(text, mark)
                label = self.known_as(
                    text if cells.is_text else spelling(text), cells.is_typed_text
                )
                codes[place] = self._codes.setdefault(label, len(self._codes))
        return codes[places]

    def known_as(self, text: str, is_name: bool) -> str:
        """The fit's spelling of a label, if it has one."""
        alike = self._alike.get(spelling(text), [])
        is_own = text in self._known or len(alike) != 1 or (is_name and is_fraction(text))
        return text if is_own else alike[0]


def _is_word(key: str) -> bool:
    return key not in ("True", "False") and as_number(key) is None and not ISO_DATE.match(key)
