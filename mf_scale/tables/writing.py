"""Writes results as CSV that is safe to open in a spreadsheet."""

import csv
from collections.abc import Sequence
from typing import TextIO

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def write_csv(
    file: TextIO, columns: Sequence[tuple[str, Sequence[object]]], delimiter: str = ","
) -> None:
    # All text is quoted, so that no other delimiter can split a formula off it.
    writer = csv.writer(
        file, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
    )
    writer.writerow(_as_text(name) for name, _ in columns)
    writer.writerows(
        map(_as_text, row) for row in zip(*(cells for _, cells in columns), strict=True)
    )


def _as_text(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running the cell."""
    is_risky = isinstance(cell, str) and (
        cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r"))
    )
    return f"'{cell}" if is_risky else cell
