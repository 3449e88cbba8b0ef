"""Reads a long table of labelled sets, in which a column names each row's set."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mf_scale.data.arrays import to_numpy
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Layout, Schema
from mf_scale.errors import InputError
from mf_scale.runtime.text import folded
from mf_scale.tables.columns.encoders import LabelEncoder
from mf_scale.tables.columns.features import Feature
from mf_scale.tables.columns.numbers import NumberReader
from mf_scale.tables.columns.retry import ColumnTypes, with_retries
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.labels import as_values
from mf_scale.tables.names import listed, position_of, quoted
from mf_scale.tables.steps.index import StepIndex
from mf_scale.tables.steps.scan import Scan, fitted_state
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
    for name in named:
        position_of(name, source.header, source.name, source.header_location)
    # A Series is often taken from the table, and its column must not be used to predict it.
    taken = {folded(str(name)) for each in (y, weights) for name in _taken_from(each)}
    taken |= {"", *map(folded, named)}
    if not (state := tuple(each.strip() for each in source.header if folded(each) not in taken)):
        raise InputError(f"{source.name} has no column besides {listed(named)}; add some.")
    layout = Layout("", state, "", "", episode=(by,))
    tables = open_tables(table, None, layout, None)
    return with_retries(partial(_read, tables, table, y, weights, are_labels, memory))


def set_names(scan: Scan, table: Any) -> pd.Index | None:
    """Return the names of the sets that were scanned, in the type that the table has them in."""
    for by, values in scan.index.key_columns(scan.populated).items():
        has_type = isinstance(table, pd.DataFrame) and by in table
        return _cast(pd.Index(values, name=by), table[by].dtype if has_type else None)
    return None


def _read(
    tables: Tables,
    table: Any,
    y: Any,
    weights: Any,
    are_labels: bool,
    memory: Any,
    types: ColumnTypes,
) -> Sets:
    layout = tables.layout
    if types.widths:
        layout = replace(layout, widths=tuple(types.widths.get(name, 0) for name in layout.state))
    features = [Feature(name, layout, types) for name in layout.state_columns]
    scan = Scan(StepIndex(tables._replace(layout=layout), layout.keys, memory, types), features, [])
    remedy = "a set has one target and one weight, so write the same on all its rows"
    encoders = {name: LabelEncoder(name, types) for name in _named(y) if are_labels}
    columns = {
        name: StepColumn(name, tables.agents, each, remedy, each.show)
        if (each := encoders.get(name))
        else StepColumn(name, tables.agents, NumberReader(), remedy)
        for name in (*_named(y), *_named(weights))
    }
    scan.run(list(columns.values()))
    for feature in features:
        feature.check()
    scan.warn_of_empty_rows()

    def column(name: str) -> np.ndarray:
        values = columns[name].values[scan.populated]
        if (is_missing := np.isnan(values)).any():
            raise columns[name].error(
                scan.populated[is_missing.argmax()], "is missing; fill it in."
            )
        if (encoder := encoders.get(name)) is None:
            return values
        labels = encoder.labels if encoder.holds_names else as_values(encoder.labels)
        return np.array(labels)[values.astype(np.int64)]

    def per_set(argument: str, given: Any) -> Any:
        if isinstance(given, str):
            return column(given)
        if names := _named(given):
            return np.column_stack(list(map(column, names)))
        return None if given is None else _matched(argument, given, scan, table)

    found, state = fitted_state(scan)
    schema, context = Schema(layout, state, (), False), np.empty((len(scan.populated), 0))
    populations = scan.populations(found, schema, context)
    return Sets(populations, per_set("y", y), per_set("sample_weight", weights))


def _named(given: Any) -> list[str]:
    """Return the columns that it names."""
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, tuple) else []
    return names if all(isinstance(name, str) for name in names) else []


def _taken_from(given: Any) -> list[Any]:
    return [*getattr(given, "columns", [getattr(given, "name", "")])]


def _matched(argument: str, given: Any, scan: Scan, table: Any) -> np.ndarray:
    """Return one value for each set, from values that are keyed by set, or are one for each row."""
    names, (by,) = set_names(scan, table), scan.layout.episode
    assert names is not None
    given = pd.Series(given) if isinstance(given, Mapping) else given
    is_pandas = isinstance(given, pd.Series | pd.DataFrame)
    values = given if is_pandas else pd.DataFrame(to_numpy(given))
    if len(values) == len(scan.cells) + scan.empty_rows > len(names) and hasattr(table, "columns"):
        groups = values.groupby(np.asarray(table[by]))
        if (differs := pd.DataFrame(groups.nunique()).max(axis=1) > 1).any():
            raise InputError(
                f"{argument} differs within the set {quoted(differs.idxmax())}; give all its rows the same."
            )
        values = groups.first()
    elif isinstance(values.index, pd.RangeIndex) and len(values) == len(names):
        # Sorted order and the order of first appearance are both usual, so they must agree.
        if (np.diff(scan.populated) < 0).any():
            raise InputError(
                f"{argument} does not say which set each value belongs to; give a column's name, or "
                f"a Series or dict whose keys are the values of {by!r}."
            )
        return to_numpy(given)
    if (is_absent := ~(names := _cast(names, values.index.dtype)).isin(values.index)).any():
        raise InputError(
            f"{argument} has no value for the set {quoted(names[is_absent.argmax()])}; give a column's "
            "name, or one value for each row or each set."
        )
    return values.loc[names].to_numpy().reshape(len(names), *np.shape(given)[1:])


def _cast(names: pd.Index, dtype: Any) -> pd.Index:
    """The reader gives dates as text, and a name such as "7" as a number."""
    with suppress(TypeError, ValueError):
        return names.astype(getattr(getattr(dtype, "categories", None), "dtype", dtype))
    return names
