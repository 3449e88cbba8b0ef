"""Bringing the tree of an older file up to the current format."""

from collections.abc import Callable

from mf_scale.storage import Tree

# Entry k rewrites a tree of version k + 1 as one of version k + 2. The tree's "kind" says what it
# holds. To change the format, append a function here and run `python -m tests.saved.record`.
MIGRATIONS: list[Callable[[Tree], Tree]] = []

FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate(tree: Tree, version: int) -> Tree:
    for step in MIGRATIONS[version - 1 :]:
        tree = step(tree)
    return tree
