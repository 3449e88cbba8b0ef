"""Holds cells with their file and row, so that an error can point at one."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_scale.errors import InputError
from mf_scale.runtime.text import quoted
from mf_scale.tables.formats.part import TablePart
from mf_scale.tables.guessing.labels import MISSING
from mf_scale.tables.guessing.numbers import (
    as_number,
    depends_on_mark,
    guess_decimal_mark,
    is_number,
    to_floats,
    trimmed,
    with_point,
)


class DecimalMark:
    """A file's decimal mark, which is guessed only when a number depends on it."""

    def __init__(self, part: TablePart, columns: Sequence[int], given: str | None) -> None:
        self._part, self._columns, self._mark = part, columns, given

    def get(self, texts: pa.Array | None = None) -> str:
        if self._mark is None and (texts is None or depends_on_mark(texts)):
            part, names = self._part, [self._part.header[k] for k in self._columns]
            blocks = (
                (rows, [*map(_simplified, arrays)])
                for rows, arrays in part.read(self._columns, 2**12)
            )
            self._mark = guess_decimal_mark(blocks, names, part.delimiter, part.locate)
        return self._mark or "."


@dataclass(frozen=True, eq=False)
class Cells:
    """Some rows of one column. `rows + id_offset` identifies them among all the table's files."""

    values: pa.Array
    column: str
    rows: np.ndarray
    id_offset: int
    part: TablePart
    decimal_mark: DecimalMark
    is_categorical: bool = False
    is_typed_list: bool = False  # If so, the text has only bars between its items.

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.values.type)

    @property
    def is_typed_text(self) -> bool:
        """Whether the format has a type for text, so that "NA" and "1.0" are meant as written."""
        return self.is_text and self.part.delimiter is None

    def simplified(self) -> "Cells":
        """Convert to numbers, times or text, the only types that later code handles."""
        kind = self.values.type
        try:
            values = _simplified(self.values)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            where = f"column {self.column!r} of {self.part.name}"
            raise InputError(f"{where} holds {kind}; give numbers or text.") from None
        is_categorical = pa.types.is_dictionary(kind)
        return replace(
            self, values=values, is_categorical=is_categorical, is_typed_list=_is_list(kind)
        )

    def without(self, marks: Sequence[str]) -> "Cells":
        """Empty the cells that hold one of the `marks`. A number matches in any spelling."""
        values = self.values
        if not marks or pa.types.is_temporal(values.type):
            return self
        numbers = [as_number(with_point(mark)) for mark in marks]
        codes = np.array([number for number in numbers if number is not None], float)
        if self.is_text:
            texts = trimmed(values)
            words = pa.array([mark.lower() for mark in marks])
            is_marked = np.asarray(pc.is_in(pc.utf8_lower(texts), words))
            if len(codes):
                is_marked = is_marked | np.isin(
                    to_floats(texts, self.decimal_mark.get(texts)), codes
                )
        else:
            found = np.asarray(values)
            is_marked = np.isin(
                found, codes.astype(found.dtype if found.dtype.kind == "f" else float)
            )
        return replace(self, values=pc.if_else(is_marked, None, values))

    def is_given(self) -> np.ndarray:
        words = pc.utf8_lower(pc.utf8_trim_whitespace(self.values.cast(pa.string()).fill_null("")))
        return ~np.asarray(pc.is_in(words, pa.array(MISSING)))

    def take(self, indices: np.ndarray) -> "Cells":
        return replace(self, values=self.values.take(indices), rows=self.rows[indices])

    def error(
        self, index: int | np.integer, problem: str, kind: type[InputError] = InputError
    ) -> InputError:
        cell = self.values[int(index)].as_py()
        shown = "an empty cell" if cell in (None, "") else quoted(cell)
        row = self.part.locate(self.rows[index])
        return kind(f"{row}, column {self.column!r}: {shown} {problem}")

    def changes(self) -> np.ndarray:
        """Flag each row after the first that may differ from the row before it."""
        values = self.values
        if pa.types.is_floating(values.type):
            bits = np.asarray(values).view(f"i{values.type.byte_width}")
            return bits[1:] != bits[:-1]
        if pa.types.is_integer(values.type) and not values.null_count:
            return values.to_numpy()[1:] != values.to_numpy()[:-1]
        differs = pc.not_equal(values[1:], values[:-1])
        if values.null_count:
            differs = pc.coalesce(differs, pc.xor(values[1:].is_null(), values[:-1].is_null()))
        return np.asarray(differs)

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct cells as text, and each row's index among them."""
        encoded = pc.dictionary_encode(self.values, null_encoding="encode")
        texts = encoded.dictionary.cast(pa.string()).to_pylist()
        texts = [(text or "").rstrip("\0").strip() for text in texts]
        if not self.is_typed_text:  # Some systems write an accent apart from its letter.
            texts = [unicodedata.normalize("NFC", text) for text in texts]
        return texts, encoded.indices.to_numpy()

    def with_point(self, text: str) -> str:
        """Rewrite one of these cells if it is a number with a decimal comma."""
        has_comma = "," in text and not self.is_typed_text and is_number(text)
        return with_point(text) if has_comma and self.decimal_mark.get() == "," else text


Block = dict[str, Cells]


def row_count(block: Block) -> int:
    return len(next(iter(block.values())).rows)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _simplified(values: pa.Array) -> pa.Array:
    types = pa.types
    if types.is_dictionary(values.type):
        return _simplified(values.dictionary).take(values.indices)
    if isinstance(values.type, pa.BaseExtensionType):
        if "uuid" not in values.type.extension_name:
            raise pa.ArrowInvalid
        return pa.array([cell and str(cell) for cell in values.to_pylist()], pa.string())
    kind = values.type
    if _is_list(kind):
        items = _simplified(values.flatten()).cast(pa.string()).fill_null("null")
        offsets = np.append(0, np.cumsum(pc.list_value_length(values).fill_null(0)))
        lists = pa.ListArray.from_arrays(offsets, items, mask=values.is_null())
        return pc.binary_join_element_wise("[", pc.binary_join(lists, "|"), "]", "")
    if types.is_decimal(kind):
        return values.cast(pa.string()).cast(pa.float64())
    if types.is_float16(kind) or types.is_null(kind):
        return values.cast(pa.float32())
    return values if types.is_primitive(kind) else values.cast(pa.string())
