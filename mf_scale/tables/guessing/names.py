"""Finding the action that a piece of text, or a column's name, stands for."""

import re
from collections.abc import Sequence

from mf_scale.tables.guessing.labels import as_number, spelling
from mf_scale.tables.names import folded

# Words, also those of camelCase, and numbers with a sign that is no hyphen.
_TOKEN = re.compile(r"(?:(?<![^\W_])-)?\d+(?:\.\d+)?|[^\W\d_]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def place_of(text: str, actions: Sequence[str]) -> int | None:
    """An exact match, or else the only one up to letter case and the spelling of a number."""
    if text in actions:
        return actions.index(text)
    places = [place for place, action in enumerate(actions) if _key(action) == _key(text)]
    return places[0] if len(places) == 1 else None


def named_in(column: str, actions: Sequence[str]) -> str | None:
    """The action in a name like `can_heat`, `heat_ok` or `allowHeat`, if that leaves no doubt."""
    if (place := place_of(column, actions)) is not None:
        return actions[place]
    words = {action: _words(action) for action in actions}
    found = [
        action for action in actions if words[action].strip() and words[action] in _words(column)
    ]
    if (
        not found
    ):  # As in `canheat`. A number is never part of a longer one, nor a letter of a word.
        words = {
            each: folded(each) for each in actions if as_number(each) is None and len(each) > 2
        }
        found = [action for action, word in words.items() if word in folded(column)]
    longest = [each for each in found if all(words[other] in words[each] for other in found)]
    return longest[0] if len(longest) == 1 else None


def listed_in(text: str, actions: Sequence[str]) -> list[str]:
    """The items of text such as `heat|cool` or `['heat', 'cool']`."""
    if place_of(text, actions) is not None:
        return [text]
    items = []
    for part in re.split("[|;,]", text.strip("[](){}")):
        item, words = part.strip("'\" "), [word.strip("'\"") for word in part.split()]
        are_known = all(place_of(word, actions) is not None for word in words)
        items += words if are_known and place_of(item, actions) is None else [item]
    return items


def _key(text: str) -> str:
    text = spelling(text.strip())
    return folded(text) if (number := as_number(text)) is None else f"{number:.15g}"


def _words(text: str) -> str:
    return f" {' '.join(map(_key, _TOKEN.findall(_HUMP.sub(' ', text))))} "
