"""The column names of DataFrames, by which one frame's columns are matched to another's."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.schema import Schema
from mf_scale.errors import InputError
from mf_scale.runtime.text import folded
from mf_scale.storage.records import stored

Names = tuple[str, ...] | None  # An array has none.
_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|")


@stored()
class ColumnNames(NamedTuple):
    state: Names = None
    context: Names = None
    allowed: Names = None

    def arranged(
        self, wanted: "ColumnNames", where: str, context: Any, allowed: Any
    ) -> tuple["ColumnNames", Any, Any]:
        """The context and masks that have these names, in the `wanted` order, and their new names."""
        if order := order_of(self.context, wanted.context, f"the context of {where}"):
            context = None if context is None else context[:, order]
        order = order_of(*spelt_alike(self.allowed, wanted.allowed), f"allowed of {where}")
        if len(self.allowed or ()) != len(wanted.allowed or ()):  # Another chunk may log the rest.
            wanted = wanted._replace(allowed=None)
        elif order and allowed is not None:
            allowed = allowed[:, order]
        names = (own and (other or own) for own, other in zip(self, wanted, strict=True))
        return ColumnNames(*names), context, allowed

    def with_actions(self, labels: np.ndarray | None) -> "ColumnNames":
        return self._replace(allowed=None if labels is None else tuple(map(str, labels.tolist())))


UNNAMED = ColumnNames()


def names_of(table: Any) -> Names:
    """The columns of a pandas, Polars or Arrow table."""
    columns = getattr(table, "column_names" if hasattr(table, "num_rows") else "columns", ())
    return tuple(map(str, columns)) or None


def saved_indexes(names: Sequence[str]) -> list[bool]:
    """Flag the columns that hold the index of a DataFrame that was saved and read again."""
    flags: list[bool] = []
    for k, name in enumerate(names):
        flags.append(bool(_SAVED_INDEX.fullmatch(name)) or (name == f"Unnamed: {k}" and all(flags)))
    return flags


def without_index(table: Any, fitted: Names = None) -> Any:
    """The table without a saved index, unless that is all it has or is among the `fitted` columns."""
    names = names_of(table) or ()
    pairs = enumerate(saved_indexes(names))
    kept = [k for k, is_index in pairs if not is_index or names[k] in (fitted or ())]
    return table if len(kept) in (0, len(names)) else _selected(table, kept)


def with_columns(table: Any, wanted: Names, where: str) -> Any:
    """Only the `wanted` columns of a table, if both have names."""
    if not (found := names_of(table)) or not wanted or are_default(found) or are_default(wanted):
        return table
    if lacking := [name for name in wanted if folded(name) not in map(folded, found)]:
        raise InputError(f"{where} has no column {lacking[0]!r}, which the fit had; add it.")
    return _selected(table, order) if (order := order_of(found, wanted, where)) else table


def _selected(table: Any, places: list[int]) -> Any:
    names = names_of(table) or ()
    if hasattr(table, "iloc"):
        return table.iloc[:, places]
    return table.select([names[k] for k in places])


def first_names(several: Iterable[Names]) -> Names:
    """The first real names, or else the first default ones."""
    return min(filter(None, several), key=are_default, default=None)


def are_default(names: tuple[str, ...]) -> bool:
    """Whether these are the numbers that pandas gives to columns without names."""
    return names == tuple(map(str, range(len(names))))


def column_names(
    schema: Schema | None, names: ColumnNames, widths: tuple[int, int]
) -> tuple[list[str], list[str]]:
    """Of the state and the context. An array's columns are named by position."""
    if schema is not None:
        return schema.state_features, schema.context_features

    def named(names: Names, kind: str, count: int) -> list[str]:
        if names is None or are_default(names):
            return [f"{kind} {k}" for k in range(count)]
        return list(names)

    return named(names.state, "column", widths[0]), named(names.context, "context", widths[1])


def order_of(found: Names, wanted: Names, where: str) -> list[int] | None:
    """The positions in `found` of the `wanted` columns, or None to keep them as they are."""
    if found is None or wanted is None or found == wanted:
        return None
    if (are_default(found) or are_default(wanted)) and sorted(found) != sorted(wanted):
        return None
    for key in (str, folded):
        have, want = [*map(key, found)], [*map(key, wanted)]
        counts = Counter(have)
        if len(set(want)) == len(want) and all(counts[name] == 1 for name in want):
            return [have.index(name) for name in want]
    if len(found) != len(wanted):
        return None  # That is refused where arrays are checked too.
    raise InputError(
        f"{where} has the columns {list(found)}, where {list(wanted)} are expected; give them the "
        "same names, or give an array, whose columns are matched by position."
    )


def spelt_alike(columns: Names, actions: Names) -> tuple[Names, Names]:
    """Both, spelt alike if the columns put the same text around every action, as in can_heat."""
    if columns is None or actions is None or set(actions) <= set(columns):
        return columns, actions
    have, want = (tuple(folded(k).removesuffix(".0") for k in each) for each in (columns, actions))
    for before, found, after in (name.rpartition(want[0] or " ") for name in have):
        if found and set(spelt := tuple(before + name + after for name in want)) <= set(have):
            return have, spelt
    return (None, None) if are_default(want) else (columns, actions)
