"""Guesses a text file's encoding, delimiter and header line."""

import codecs
import csv
from collections.abc import Sequence
from typing import NamedTuple

from mf_scale.runtime.text import folded

_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_BYTEWISE = "latin-1"  # This keeps every byte, so that `as_utf8` can decide line by line.
_DELIMITERS = "\t;,|"  # The tab is first so that a file of one column is not split at "1,5".


class Record(NamedTuple):
    """One row of a text file, which takes up `lines[start:stop]`."""

    cells: list[str]
    delimiter: str
    start: int
    stop: int


def guess_encoding(start: bytes) -> str:
    for marks, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(marks):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return _BYTEWISE


def as_utf8(text: str, encoding: str) -> bytes:
    """Encode text that was read in the guessed encoding. Invalid lines are read as Windows-1252."""
    if encoding != _BYTEWISE:
        return text.encode()
    if _is_utf8(raw := text.encode(_BYTEWISE)):
        return raw
    return b"".join(
        line if _is_utf8(line) else line.decode("cp1252", "backslashreplace").encode()
        for line in raw.splitlines(keepends=True)
    )


def guess_header(lines: list[str], expected: Sequence[str]) -> Record:
    """Choose the line and delimiter that give the most `expected` names, then the most cells."""
    wanted = set(map(folded, expected))
    return max(
        (_record(lines, start, each) for start in range(len(lines)) for each in _DELIMITERS),
        key=lambda record: (
            len(wanted.intersection(map(folded, record.cells))),
            sum(bool(cell.strip()) for cell in record.cells),
        ),
    )


def column_names(header: Record, lines: list[str]) -> list[str]:
    """Return the header's names, allowing for a trailing delimiter in only the header or the rows."""
    names, below = header.cells, range(header.stop, len(lines))
    rows = [_record(lines, line, header.delimiter).cells for line in below]
    rows = [row for row in rows if "".join(row).strip()]
    width = len(rows[0]) if rows else len(names)
    if any("".join(row[min(width, len(names)) :]).strip() for row in [names, *rows]):
        return names
    return (names + [""] * width)[:width]


def _is_utf8(raw: bytes) -> bool:
    try:
        return raw.isascii() or bool(raw.decode())
    except UnicodeDecodeError:
        return False


def _record(lines: list[str], start: int, delimiter: str) -> Record:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        return Record(next(reader, []), delimiter, start, start + reader.line_num)
    except csv.Error:
        return Record([], delimiter, start, start + 1)
