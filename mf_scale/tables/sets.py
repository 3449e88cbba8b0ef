"""Reads a long table of labelled sets, in which a column names each row's set."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mf_scale.data.arrays import to_numpy
from mf_scale.data.names import names_of, saved_indexes
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Layout, Schema
from mf_scale.errors import InputError
from mf_scale.runtime.text import listed, quoted
from mf_scale.tables.columns.encoders import LabelEncoder
from mf_scale.tables.columns.numbers import NumberReader
from mf_scale.tables.columns.retry import ColumnTypes, with_retries
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.labels import canonical
from mf_scale.tables.names import position_of
from mf_scale.tables.steps.scan import Scan
from mf_scale.tables.steps.tables import Tables, open_tables
from mf_scale.tables.steps.values import StepColumn


class Sets(NamedTuple):
    """The sets in the order of their sorted names, with one entry of `y` and `weights` for each."""

    populations: Populations
    y: Any
    weights: Any


def read_sets(table: Any, by: str, y: Any, weights: Any, are_labels: bool, memory: Any) -> Sets:
    """Every column describes the rows, except for `by` and those that `y` and `weights` are from.

    Each of those two is a column's name, a value for each row, or a value for each set.
    """
    if not isinstance(by, str):
        raise InputError(f"by is {by!r}; give the name of the column that names each row's set.")
    if isinstance(y, list | tuple):  # Text is labels to a classifier, and column names otherwise.
        y = list(y) if are_labels else tuple(y)
    named = [by, *_named(y), *_named(weights)]
    source = Source(table, "the table", named)
    taken = {
        position_of(name, source.header, source.name, source.header_location) for name in named
    }
    taken |= set(np.flatnonzero(saved_indexes(source.header)).tolist())
    labels = {str(name) for each in (y, weights) for name in _labels_in(each, table, by)}
    others = (each.strip() for k, each in enumerate(source.header) if k not in taken)
    if not (state := tuple(name for name in others if name and name not in labels)):
        raise InputError(f"{source.name} has no column besides {listed(named)}; add some.")
    layout = Layout(step="", state=state, action="", reward="", episode=(by,))
    tables = open_tables(table, None, layout, None)
    return with_retries(partial(_read, tables, table, y, weights, are_labels, memory))


def set_names(scan: Scan, table: Any) -> pd.Index:
    """Return the names of the sets that were scanned, as the table itself has them."""
    (by,), found = scan.layout.episode, scan.index.key_columns(scan.populated)
    if not found:
        raise InputError(f"the table has no column {by!r}; add it, or give a single set in a list.")
    keys = _keys(table, by)
    return pd.Index(found[by] if keys is None else _spelled_as(found[by], keys.unique()), name=by)


def _read(
    tables: Tables,
    table: Any,
    y: Any,
    weights: Any,
    are_labels: bool,
    memory: Any,
    types: ColumnTypes,
) -> Sets:
    scan = Scan(tables, tables.layout.keys, memory, types)
    remedy = "a set has one target and one weight, so write the same on all its rows"
    encoders = {name: LabelEncoder(name, types) for name in _named(y) if are_labels}
    columns = {
        name: StepColumn(name, tables.agents, each, remedy, each.show)
        if (each := encoders.get(name))
        else StepColumn(name, tables.agents, NumberReader(), remedy)
        for name in (*_named(y), *_named(weights))
    }
    scan.run(list(columns.values()))
    schema = Schema(scan.layout, scan.fitted_state(), ())

    def column(name: str) -> np.ndarray:
        values = columns[name].values[scan.populated]
        if (is_missing := np.isnan(values)).any():
            raise columns[name].error(
                scan.populated[is_missing.argmax()], "is missing; fill it in."
            )
        return np.array(encoders[name].values)[values.astype(int)] if name in encoders else values

    def per_set(argument: str, given: Any) -> Any:
        if isinstance(given, str):
            return column(given)
        if names := _named(given):
            return np.column_stack(list(map(column, names)))
        return None if given is None else _matched(argument, given, scan, table)

    populations = scan.populations(schema, np.empty((len(scan.populated), 0)))
    populations.locate = scan.describe
    return Sets(populations, per_set("y", y), per_set("sample_weight", weights))


def _named(given: Any) -> list[str]:
    """Return the columns that it names."""
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, tuple) else []
    return names if all(isinstance(name, str) for name in names) else []


def _keys(table: Any, by: str) -> Any:
    """Return a Series of each row's set, or None if the table is not in memory."""
    if isinstance(table, pd.DataFrame) and by in table.index.names:
        return table.index.get_level_values(by).to_series(table.index)
    return pd.Series(table[by]) if by in (names_of(table) or ()) else None


def _labels_in(given: Any, table: Any, by: str) -> list[Any]:
    """Return the table's columns that a Series or DataFrame seems to be taken from.

    They would give the answer away. One that varies within a set only shares its name.
    """
    names = [*getattr(given, "columns", [getattr(given, "name", None)])]
    if (keys := _keys(table, by)) is None:
        return names
    own = (name for name in names if name in list(table.columns))
    return [
        name for name in own if pd.Series(table[name]).groupby(keys.to_numpy()).nunique().max() <= 1
    ]


def _matched(argument: str, given: Any, scan: Scan, table: Any) -> np.ndarray:
    """Return one value for each set, from values that are keyed by set, or are one for each row."""
    names, (by,) = set_names(scan, table), scan.layout.episode
    given = pd.Series(given).rename_axis(by) if isinstance(given, Mapping) else given
    values = pd.DataFrame(given if isinstance(given, pd.Series | pd.DataFrame) else to_numpy(given))
    is_unkeyed = values.index.equals(pd.RangeIndex(len(values))) and values.index.name != by
    keys = _keys(table, by)
    # With one row in each set, only the index can tell the two forms apart.
    is_by_row = keys is not None and len(values) == len(keys)
    if is_by_row and (len(values) > len(names) or is_unkeyed or values.index.identical(keys.index)):
        groups = values.groupby(keys.to_numpy())
        if (differs := groups.nunique().max(axis=1) > 1).any():
            raise InputError(
                f"{argument} differs within the set {quoted(differs.idxmax())}; give its rows one value."
            )
        values, is_unkeyed = groups.first(), False
    if is_unkeyed and len(values) == len(names):
        # Sorted order and the order of first appearance are both usual, so they must agree.
        if (np.diff(scan.populated) < 0).any():
            raise InputError(
                f"{argument} does not say which set each value belongs to; give a column's name, a "
                f"dict, or a Series whose index is named {by!r}."
            )
        return to_numpy(given)
    names = pd.Index(_spelled_as(names, values.index))
    if (is_absent := ~names.isin(values.index)).any():
        raise InputError(
            f"{argument} has no value for the set {quoted(names[is_absent.argmax()])}; give a column's "
            "name, or one value for each row or each set."
        )
    return values.loc[names].to_numpy().reshape(len(names), *np.shape(given)[1:])


def _spelled_as(names: Iterable[Any], keys: Iterable[Any]) -> list[Any]:
    """The reader gives dates as text, and a name such as "7" as a number."""
    exact = {str(key).strip(): key for key in keys}
    alike = {canonical(text): key for text, key in exact.items()}
    return [exact.get(str(name), alike.get(canonical(str(name)), name)) for name in names]
