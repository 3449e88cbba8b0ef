"""Guesses a text file's delimiter and header, and which of its lines are no rows."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from mf_scale.runtime.text import folded

_DELIMITERS = "\t;,|"  # The tab is first so that a file of one column is not split at "1,5".
_NUMERIC = re.compile(r"[-+.]?\d")
_WORDS = re.compile(r"[^\W\d]{2}|^\D*$")


class Record(NamedTuple):
    """One row of a text file, which takes up `lines[start:stop]`."""

    cells: list[str]
    delimiter: str
    start: int
    stop: int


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
    names, rows = header.cells, _rows(header, lines)
    width = len(rows[0]) if rows else len(names)
    if any("".join(row[min(width, len(names)) :]).strip() for row in [names, *rows]):
        return names
    return (names + [""] * width)[:width]


def repeatable(header: Record, lines: list[str]) -> set[str]:
    """Return the header and the titles above it, unless a row could look like the header."""
    cells = (pair for row in _rows(header, lines) for pair in zip(header.cells, row, strict=False))
    if not any(_NUMERIC.match(cell) and not _NUMERIC.match(name) for name, cell in cells):
        return set()
    texts = *lines[: header.start], "".join(lines[header.start : header.stop])
    return {text.rstrip("\n") for text in texts if text.strip(f"{header.delimiter} \n")}


def is_note(line: str, delimiter: str, width: int, has_keys: bool) -> bool:
    """Return whether a line below the rows is blank or prose. A row that was cut short is neither."""
    if len(line) > csv.field_size_limit() or line.count('"') % 2:
        return False
    cells = next(csv.reader([line], delimiter=delimiter))
    first, *rest = [cell for cell in cells if cell.strip()] or [""]
    if len(cells) == width:  # Spreadsheets pad notes. Without keys, one cell could be an agent.
        is_prose = has_keys and (not rest or (first.endswith(":") and len(rest) == 1 < width - 1))
    else:
        is_prose = first.endswith(":") or all(cell[0] == " " for cell in rest)
    return not first or (is_prose and bool(_WORDS.search(first)))


def _rows(header: Record, lines: list[str]) -> list[list[str]]:
    rows = (_record(lines, k, header.delimiter).cells for k in range(header.stop, len(lines)))
    return [row for row in rows if "".join(row).strip()]


def _record(lines: list[str], start: int, delimiter: str) -> Record:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        return Record(next(reader, []), delimiter, start, start + reader.line_num)
    except csv.Error:
        return Record([], delimiter, start, start + 1)
