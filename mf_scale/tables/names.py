"""Finding columns by name, whatever their letter case and the spaces around them."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from mf_scale.errors import InputError

_MOST_LISTED = 12
_AFFIXES = "(s|id|no|nr|num|number|idx|index|count|name)?"


def folded(name: str) -> str:
    return " ".join(
        unicodedata.normalize("NFKC", name).strip('\ufeff\u200b" \t').split()
    ).casefold()


def find(name: str, header: Sequence[str], where: str) -> int | None:
    """The column's position. An exact match wins over a loose one."""
    places = [place for place, each in enumerate(header) if each.strip() == name.strip()]
    places = places or [place for place, each in enumerate(header) if folded(each) == folded(name)]
    if len(places) > 1:
        raise InputError(
            f"{where} has {len(places)} columns named {name!r}, at positions "
            f"{' and '.join(str(place + 1) for place in places)}; rename all but one."
        )
    return places[0] if places else None


def not_found(name: str, header: Sequence[str], where: str) -> InputError:
    spellings = {folded(each): each.strip() for each in header if each.strip()}
    if close := difflib.get_close_matches(folded(name), spellings, n=1):
        return InputError(f"{where} has no column {name!r}; did you mean {spellings[close[0]]!r}?")
    return InputError(
        f"{where} has no column {name!r}; add it, or name one of {listed([*spellings.values()])}."
    )


def is_near_miss(found: str, name: str) -> bool:
    """Whether `found` is `name` with a slip of one letter, or in a form like `run_id`."""
    found, name = (re.sub(r"[\W_]", "", folded(each)) for each in (found, name))
    if not (found and name):
        return False
    for long, short in ((found, name), (name, found)):
        if re.fullmatch(f"(n|num|id|time)?{re.escape(short)}{_AFFIXES}", long):
            return True
    if found.rstrip("0123456789") == name.rstrip("0123456789") != name:  # Numbered siblings.
        return False
    shortened = [{each[:k] + each[k + 1 :] for k in range(len(each) + 1)} for each in (found, name)]
    return (found[0] == name[0] or len(name) > 4) and bool(shortened[0] & shortened[1])


def listed(items: Sequence[object]) -> str:
    shown = ", ".join(map(quoted, items[:_MOST_LISTED])) or "none"
    return shown + f" and {len(items) - _MOST_LISTED:,} more" * (len(items) > _MOST_LISTED)


def quoted(cell: object) -> str:
    """Users' text for a message: on one line, and short."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return repr(cell[:57] + "..." if isinstance(cell, str) and len(cell) > 60 else cell)
