"""Saved files: their format, its migrations, and checkpoints."""

from typing import Any

# What a file holds: nested dicts and lists of JSON values, tensors and arrays.
Tree = dict[str, Any]


def first_difference(left: Tree, right: Tree) -> str | None:
    """In words for a message, or None if the trees are equal."""
    for name in left | right:
        if left.get(name) != right.get(name):
            return f"{name} ({left.get(name)} against {right.get(name)})"
    return None
