"""Comparing and showing users' labels."""

import unicodedata
from collections.abc import Sequence

import numpy as np

_MOST_LISTED = 12


def folded(name: str) -> str:
    """The name without differences of letter case, spacing or Unicode form."""
    return " ".join(
        unicodedata.normalize("NFKC", name).strip('\ufeff\u200b" \t').split()
    ).casefold()


def on_one_line(label: object) -> str:
    """The label as text, with line breaks and other unprintable characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(label))


def printable(text: object) -> str:
    """Lines of text, with nothing in them that a terminal would take for a command."""
    return "\n".join(map(on_one_line, str(text).split("\n")))


def listed(items: Sequence[object]) -> str:
    shown = ", ".join(map(quoted, items[:_MOST_LISTED])) or "none"
    return f"{shown} and {len(items) - _MOST_LISTED:,} more" if items[_MOST_LISTED:] else shown


def quoted(cell: object) -> str:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return repr(cell[:57] + "..." if isinstance(cell, str) and len(cell) > 60 else cell)
