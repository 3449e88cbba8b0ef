"""Finds columns by name."""

import difflib
from collections.abc import Sequence

from mf_scale.errors import InputError
from mf_scale.runtime.text import folded, listed


class MissingColumn(InputError):
    name = ""


def find(name: str, header: Sequence[str], where: str) -> int | None:
    """Return the column's position, preferring an exact match. `where` names the table."""
    matches = [k for k, each in enumerate(header) if each.strip() == name.strip()]
    matches = matches or [k for k, each in enumerate(header) if folded(each) == folded(name)]
    if len(matches) > 1:
        raise InputError(
            f"{where} has {len(matches)} columns named {name!r}, at positions "
            f"{' and '.join(str(k + 1) for k in matches)}; rename all but one."
        )
    return matches[0] if matches else None


def position_of(name: str, header: Sequence[str], where: str, header_location: str = "") -> int:
    if (position := find(name, header, where)) is None:
        raise not_found(name, header, header_location or where)
    return position


def not_found(name: str, header: Sequence[str], where: str) -> InputError:
    spellings = {folded(each): each.strip() for each in header if each.strip()}
    if close := difflib.get_close_matches(folded(name), spellings, n=1):
        remedy = f"did you mean {spellings[close[0]]!r}?"
    else:
        remedy = f"add it, or name one of {listed([*spellings.values()])}."
    error = MissingColumn(f"{where} has no column {name!r}; {remedy}")
    error.name = name
    return error
