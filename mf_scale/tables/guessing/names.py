"""Guesses what a column or an action stands for when its name is not an exact match."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mf_scale.runtime.text import folded
from mf_scale.tables.guessing.labels import canonical
from mf_scale.tables.guessing.numbers import as_number

_AFFIXES = "(s|id|no|nr|num|number|idx|index|count|name)?"
# A token is a word or a number. A minus sign belongs to the number unless it is a hyphen.
_TOKEN = re.compile(r"(?:(?<![^\W_])-)?\d+(?:\.\d+)?|[^\W\d_]+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_TIME_WORDS = re.compile(
    r"step|tick|time|date|period|round|turn|iter|cycle|generation|index|unnamed|level_"
    r"|hour|day|week|month|year|^t?$"
)
_FEWEST_ROWS = 5  # Fewer rows may hold evenly spaced numbers by chance.


def is_near_miss(found: str, name: str) -> bool:
    """Return whether `found` is `name` with one wrong letter, or in a form like `run_id`."""
    found, name = (re.sub(r"[\W_]", "", folded(each)) for each in (found, name))
    if not (found and name):
        return False
    for long, short in ((found, name), (name, found)):
        if re.fullmatch(f"(n|num|id|time)?{re.escape(short)}{_AFFIXES}", long):
            return True
    if found.rstrip("0123456789") == name.rstrip("0123456789") != name:  # x1 is no typo for x2.
        return False
    shortened = [{each[:k] + each[k + 1 :] for k in range(len(each) + 1)} for each in (found, name)]
    return (found[0] == name[0] or len(name) > 4) and bool(shortened[0] & shortened[1])


def find_action(text: str, actions: Sequence[str]) -> int | None:
    """Return the position of the action, ignoring letter case and number format if need be."""
    if text in actions:
        return actions.index(text)
    matches = [k for k, action in enumerate(actions) if _key(action) == _key(text)]
    return matches[0] if len(matches) == 1 else None


def action_in_name(column: str, actions: Sequence[str]) -> str | None:
    """Return the action in a name like `can_heat` or `allowHeat`, or None if that is unclear."""
    if (position := find_action(column, actions)) is not None:
        return actions[position]
    words = {action: _words(action) for action in actions}
    found = [action for action, word in words.items() if word.strip() and word in _words(column)]
    if not found:
        # Look inside words, as in `canheat`. Numbers and short names would match by chance.
        words = {a: folded(a) for a in actions if as_number(a) is None and len(a) > 2}
        found = [action for action, word in words.items() if word in folded(column)]
    longest = [each for each in found if all(words[other] in words[each] for other in found)]
    return longest[0] if len(longest) == 1 else None


def split_actions(text: str, actions: Sequence[str]) -> list[str]:
    """Split text such as `heat|cool` or `['heat', 'cool']` into its items."""
    if find_action(text, actions) is not None:
        return [text]
    items = []
    for part in re.split("[|;,]", text.strip("[](){}")):
        item, words = part.strip("'\" "), [word.strip("'\"") for word in part.split()]
        are_known = all(find_action(word, actions) is not None for word in words)
        items += words if are_known and find_action(item, actions) is None else [item]
    return items


def _key(text: str) -> str:
    text = canonical(text.strip())
    return folded(text) if (number := as_number(text)) is None else f"{number:.15g}"


def _words(text: str) -> str:
    return f" {' '.join(map(_key, _TOKEN.findall(_CAMEL_CASE.sub(' ', text))))} "


def contradicts_row_order(name: str, values: np.ndarray, step: str, episodes: np.ndarray) -> bool:
    """Return whether the column counts steps, but not in the order of the rows."""
    rows = pd.DataFrame({"episode": episodes, "value": values})
    moves = rows.groupby("episode").value.diff().dropna()
    spacing = rows.sort_values("value").groupby("episode").value.diff().dropna()
    if spacing.empty or not 0 < 0.85 * spacing.max() < spacing.min():  # Months differ in length.
        return False
    if is_near_miss(name, step) or _TIME_WORDS.search(folded(name)):
        return (moves < 0).any()
    # A column that only falls may be counting the agents that are left.
    return len(rows) >= _FEWEST_ROWS and moves.min() < 0 < moves.max()
