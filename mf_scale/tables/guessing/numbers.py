"""Whether a file writes one and a half as 1.5 or as 1,5."""

import re
from collections.abc import Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from mf_scale.errors import InputError
from mf_scale.tables.formats.part import Piece

OTHER = {".": ",", ",": "."}
_SPACERS = " '\u2019\xa0\u202f"  # Between thousands, beside either decimal mark.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_ROWS_AT_ONCE = 2**14


def number_pattern(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{OTHER[mark]}{_SPACERS}]\d{{3}})+"
    point = re.escape(mark)
    return rf"^[+-]?(({grouped}|\d+)({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


def with_points(numbers: pa.Array, mark: str) -> pa.Array:
    """Texts that match `number_pattern`, as Arrow can parse them."""
    ungrouped = pc.replace_substring_regex(numbers, f"[{OTHER[mark]}{_SPACERS}]", "")
    return pc.replace_substring(ungrouped, mark, ".")


def trimmed(texts: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_trim_whitespace(texts), "\u2212", "-")


class Decimals:
    """The decimal mark of one piece, looked for in `columns` when a number first depends on it."""

    def __init__(self, piece: Piece, columns: Sequence[int], given: str | None) -> None:
        self._piece, self._columns = piece, columns
        if given is not None:
            self.mark = given

    def mark_for(self, texts: pa.Array) -> str:
        if "mark" in vars(self):
            return self.mark
        matters = pc.match_substring_regex(
            texts, rf"^\s*[+\x{{2212}}-]?[\d{_SPACERS}]*[.,][\d.,]*([eE][+-]?\d+)?\s*$"
        )
        return self.mark if pc.any(matters).as_py() else "."

    @cached_property
    def mark(self) -> str:
        """What most cells say in the first block that can tell, or else what custom says."""
        doubts: dict[str, tuple[int, int, str]] = {}
        for rows, arrays in self._piece.read(self._columns, _ROWS_AT_ONCE):
            votes = dict.fromkeys(OTHER, 0)
            for column, array in zip(self._columns, arrays, strict=True):
                array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
                if not is_text(array.type):
                    continue
                texts = trimmed(array.cast(pa.string()))
                fits = {m: pc.match_substring_regex(texts, number_pattern(m)) for m in OTHER}
                is_ambiguous = pc.match_substring_regex(texts, _AMBIGUOUS)
                for mark, other in OTHER.items():
                    votes[mark] += pc.sum(pc.and_not(fits[mark], fits[other])).as_py() or 0
                    has_mark = pc.and_(is_ambiguous, pc.match_substring(texts, mark))
                    if (index := pc.index(has_mark, True).as_py()) >= 0:
                        doubts.setdefault(mark, (rows[index], column, texts[index].as_py()))
            if any(votes.values()):
                return max(votes, key=votes.__getitem__)
        customary = "," if self._piece.delimiter == ";" else "."
        if doubt := doubts.get(OTHER[customary]):
            row, column, text = doubt
            raise InputError(
                f"{self._piece.place(row)}, column {self._piece.header[column]!r}: {text!r} is "
                f"ambiguous, as no cell shows whether {OTHER[customary]!r} marks decimals or "
                "thousands; give decimal='.' or decimal=','."
            )
        return customary


def is_text(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)
