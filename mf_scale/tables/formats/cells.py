"""A block of one column, read as numbers, flags or labels. It knows where each cell came from."""

import unicodedata
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_scale.errors import InputError
from mf_scale.tables.formats.part import Piece
from mf_scale.tables.guessing.labels import (
    FLAGS,
    MISSING,
    NO_NUMBER,
    NUMBER,
    TRUTHS,
    spelling,
    with_point,
)
from mf_scale.tables.guessing.numbers import Decimals, is_text, number_pattern, trimmed, with_points
from mf_scale.tables.names import quoted


class NotANumber(InputError):
    """A cell holds a word."""


class Parsed(NamedTuple):
    """`numbers` has NaN for a cell that is missing, and for a word unless it `is_truth`."""

    numbers: np.ndarray
    is_word: np.ndarray | None = None
    is_truth: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Cells:
    """`is_categorical` says that the column's own type does."""

    values: pa.Array
    column: str
    rows: np.ndarray
    piece: Piece
    decimals: Decimals
    is_categorical: bool

    @classmethod
    def of(
        cls, values: pa.Array, column: str, rows: np.ndarray, piece: Piece, decimals: Decimals
    ) -> "Cells":
        is_categorical = pa.types.is_dictionary(values.type)
        try:
            values = _plain(values)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise InputError(
                f"column {column!r} of {piece.name} holds {values.type}; give numbers or text."
            ) from None
        return cls(values, column, rows, piece, decimals, is_categorical)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_text(self) -> bool:
        return is_text(self.values.type)

    @property
    def is_typed_text(self) -> bool:
        """Then "NA" and "1.0" are what someone meant, and not how a file writes a value."""
        return self.is_text and self.piece.delimiter is None

    def is_given(self) -> np.ndarray:
        texts, _, places = self.distinct()
        return np.array([text.lower() not in MISSING for text in texts], dtype=bool)[places]

    def take(self, indices: np.ndarray) -> "Cells":
        return replace(self, values=self.values.take(indices), rows=self.rows[indices])

    def error(self, index: int | np.integer, complaint: str) -> InputError:
        """`complaint` follows the cell's place and content."""
        cell = self.values[int(index)].as_py()
        shown = "an empty cell" if cell in (None, "") else quoted(cell)
        place = f"{self.piece.place(self.rows[index])}, column {self.column!r}"
        return InputError(f"{place}: {shown} {complaint}")

    def changes(self) -> np.ndarray:
        """For each row after the first, False only if it repeats the row before."""
        values = self.values
        if pa.types.is_floating(values.type):
            bits = values.to_numpy(zero_copy_only=False).view(f"i{values.type.byte_width}")
            return bits[1:] != bits[:-1]
        if pa.types.is_integer(values.type) and not values.null_count:
            return values.to_numpy()[1:] != values.to_numpy()[:-1]
        differs = pc.not_equal(values[1:], values[:-1])
        if values.null_count:
            differs = pc.coalesce(differs, pc.xor(values[1:].is_null(), values[:-1].is_null()))
        return differs.to_numpy(zero_copy_only=False)

    def parse(self) -> Parsed:
        values = self.values
        if self.is_text:
            return self._parse_text()
        if pa.types.is_temporal(values.type):
            raise InputError(
                f"column {self.column!r} of {self.piece.name} holds {values.type}; turn it into "
                "numbers, such as the hour of the day."
            )
        if not pa.types.is_floating(values.type):
            values = values.cast(pa.float64(), safe=False)
        return Parsed(values.to_numpy(zero_copy_only=False))

    def checked(self, parsed: Parsed, remedy: str = "") -> np.ndarray:
        """Finite numbers, with NaN where they are missing."""
        numbers, is_word, _ = parsed
        if is_word is not None and is_word.any():
            word = self.values[int(is_word.argmax())].as_py().strip()
            if any(pattern.match(word) for pattern in NUMBER.values()):
                remedy = f". Other cells mark decimals with {self.decimals.mark!r}"
            complaint = f"is not a number; correct it or empty it{remedy}."
            raise NotANumber(*self.error(is_word.argmax(), complaint).args)
        if (is_infinite := np.isinf(numbers)).any():
            raise self.error(is_infinite.argmax(), "is infinite; correct it or empty it.")
        return numbers

    def flags(self) -> np.ndarray:
        """1, 0, or NaN where missing."""
        texts, mark, codes = self.distinct()
        words = [spelling(with_point(text, mark)).lower() for text in texts]
        answers = np.array([np.nan if w in NO_NUMBER else FLAGS.get(w, -1) for w in words])
        if (is_wrong := (answers < 0)[codes]).any():
            raise self.error(is_wrong.argmax(), "is no flag; write true or false, or 1 or 0.")
        return answers[codes].astype(np.float64)

    def distinct(self) -> tuple[list[str], str, np.ndarray]:
        """Distinct cells as trimmed text, their decimal mark, and each row's place among them."""
        encoded = pc.dictionary_encode(self.values, null_encoding="encode")
        texts = encoded.dictionary.cast(pa.string())
        mark = self.decimals.mark_for(texts) if self.is_text and not self.is_typed_text else "."
        stripped = [(text or "").rstrip("\0").strip() for text in texts.to_pylist()]
        if not self.is_typed_text:  # Some systems write an accent apart from its letter.
            stripped = [unicodedata.normalize("NFC", text) for text in stripped]
        return stripped, mark, encoded.indices.to_numpy()

    def _parse_text(self) -> Parsed:
        mark = self.decimals.mark_for(self.values)
        if mark == ".":
            try:
                self.values[:64].cast(pa.float64())  # A failing cast is slow, so fail early.
                numbers = self.values.cast(pa.float64()).to_numpy(zero_copy_only=False)
                if not np.isinf(numbers).any():  # "inf" may be a category.
                    return Parsed(numbers)
            except pa.ArrowInvalid:
                pass
        texts = trimmed(self.values.fill_null(""))
        is_number = pc.match_substring_regex(texts, number_pattern(mark))
        plain = with_points(pc.if_else(is_number, texts, None), mark)
        numbers = plain.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        others = np.flatnonzero(np.isnan(numbers))
        words, is_word = pc.utf8_lower(texts.take(others)), np.zeros(len(numbers), dtype=bool)
        is_word[others], is_truth = ~_is_in(words, NO_NUMBER), np.zeros_like(is_word)
        is_truth[others] = _is_in(words, tuple(TRUTHS))
        truths = tuple(word for word, truth in TRUTHS.items() if truth)
        numbers[is_truth] = _is_in(words, truths)[is_truth[others]]
        return Parsed(numbers, is_word, is_truth)


def _plain(values: pa.Array) -> pa.Array:
    """One of the few types that the rest of this package handles."""
    types = pa.types
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values.type, pa.BaseExtensionType):
        if "uuid" not in values.type.extension_name:
            raise pa.ArrowInvalid
        return pa.array([cell and str(cell) for cell in values.to_pylist()], pa.string())
    kind = values.type
    if types.is_list(kind) or types.is_large_list(kind):
        joined = pc.binary_join(values.cast(pa.list_(pa.string())), "|")
        return pc.binary_join_element_wise("[", joined, "]", "")
    if types.is_decimal(kind):
        return values.cast(pa.string()).cast(pa.float64())
    if types.is_float16(kind) or types.is_null(kind):
        return values.cast(pa.float32())
    return values if types.is_primitive(kind) else values.cast(pa.string())


def _is_in(words: pa.Array, choices: tuple[str, ...]) -> np.ndarray:
    return pc.is_in(words, pa.array(choices)).to_numpy(zero_copy_only=False)
