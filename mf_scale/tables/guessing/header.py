"""Guesses a text file's delimiter and header from its first lines."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mf_scale.runtime.text import folded

PADDING = ' \t\xa0\ufeff\x1a"'  # A cell that has nothing else is blank.
_DELIMITERS = "\t;,|"  # The tab is first so that a file of one column is not split at "1,5".
_NUMERIC = re.compile(r"[-+.]?\d")


class Header(NamedTuple):
    """The header takes up `lines[start:stop]`. A later row is skipped if it is one of `clutter`."""

    names: list[str]
    delimiter: str
    start: int
    stop: int
    clutter: set[tuple[str, ...]]


def guess_header(lines: list[str], expected: Sequence[str]) -> Header:
    """Choose the line and delimiter that give the most `expected` names, then the most cells."""
    wanted = set(map(folded, expected))

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        cells, _ = _first_row(lines[choice[0] :], choice[1])
        return len(wanted.intersection(map(folded, cells))), sum(bool(c.strip()) for c in cells)

    start, delimiter = max(((k, d) for k in range(len(lines)) for d in _DELIMITERS), key=score)
    names, length = _first_row(lines[start:], delimiter)
    cells = [_first_row([line], delimiter)[0] for line in lines]
    rows = [row for row in cells[start + length :] if bare(row)]
    # The header and its titles may be repeated, but among words a row could spell them by chance.
    pairs = (pair for row in rows for pair in zip(names, row, strict=False))
    has_numbers = any(_NUMERIC.match(cell) and not _NUMERIC.match(name) for name, cell in pairs)
    clutter = {(), *map(bare, [*cells[:start], names] if has_numbers else [])}
    # Either the header or the rows may end in a spare delimiter.
    width = len(rows[0]) if rows else len(names)
    if all(len(bare(row)) <= min(width, len(names)) for row in [names, *rows]):
        names = (names + [""] * width)[:width]
    return Header(names, delimiter, start, start + length, clutter)


def _first_row(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """Return its cells, and how many lines it takes up."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return next(reader, []), reader.line_num
    except csv.Error:
        return [], 1


def bare(row: Iterable[str]) -> tuple[str, ...]:
    """The cells without their padding, up to the last that is not blank."""
    cells = [cell.strip(PADDING) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)
