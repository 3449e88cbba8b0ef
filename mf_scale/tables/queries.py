"""Matches the populations that a fitted model is asked about to the columns it was fitted on."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.actions import ActionSet
from mf_scale.data.arrays import to_numpy
from mf_scale.data.coded import Coded, Columns
from mf_scale.data.names import ColumnNames
from mf_scale.data.populations import Populations, as_populations
from mf_scale.data.schema import Layout, Schema
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.tables.columns.encoders import FittedLabelEncoder
from mf_scale.tables.columns.features import Features, FittedFeature, columns_of
from mf_scale.tables.columns.retry import ColumnTypes, with_retries
from mf_scale.tables.context import are_tables, as_table, is_array, is_table, unnamed_index
from mf_scale.tables.formats.cells import row_count
from mf_scale.tables.formats.frames import with_records_joined
from mf_scale.tables.formats.source import Source
from mf_scale.tables.names import listed, position_of
from mf_scale.tables.steps.history import HistoryColumns, places_of
from mf_scale.tables.steps.index import StepIndex
from mf_scale.tables.steps.join import RowCursor, wrong_row_count
from mf_scale.tables.steps.masks import MaskColumns, TablePopulations
from mf_scale.tables.steps.pairing import AgentNames
from mf_scale.tables.steps.scan import Scan, context_column, with_size
from mf_scale.tables.steps.tables import Tables, open_tables
from mf_scale.tables.steps.values import StepColumn, values_at


class Query(NamedTuple):
    populations: Populations
    scan: Scan

    def keys(self) -> dict[str, list[object]]:
        """Return the episode and step columns, with one entry for each population."""
        return self.scan.index.key_columns(self.scan.populated)


_Scanned = tuple[Scan, MaskColumns | None, AgentNames | None, HistoryColumns | None]


def matched(
    given: Any,
    schema: Schema,
    context: Any,
    memory: str | float,
    labels: np.ndarray | None = None,
    actions: ActionSet | None = None,
) -> list[Populations]:
    """Encode `given` as the model's features.

    With the masks' `labels`, read those too. With the model's `actions`, read a table's history.
    """
    layout = schema.layout
    may_have_keys = not is_array(context)
    context = None if context is None else as_table(context, layout)
    if are_tables(given) and is_table(joined := with_records_joined(given, layout)):
        # Without a step column, nothing says that a list of dicts is not one population each.
        given = joined if Source.of(joined, "populations", layout).has(layout.keys[-1]) else given
    if is_table(given) or (are_tables(given) and len(given) == 1):
        tables = [open_tables(given, context, layout, None, ("populations", "context"))]
    elif are_tables(given):
        agents = [Source.of(each, f"populations[{k}]", layout) for k, each in enumerate(given)]
        steps = None if context is None else Source.of(context, "context", layout)
        tables = [Tables(each, steps, layout) for each in agents]
    else:
        return [_from_arrays(given, schema, context, labels)]
    cursor = RowCursor(len(tables), unnamed_index(context), may_have_keys)
    return [query.populations for query in _read(tables, schema, memory, labels, actions, cursor)]


def read_query(
    table: Any,
    steps: Any,
    schema: Schema,
    memory: str | float,
    labels: np.ndarray | None,
    decimal: str | None = None,
    actions: ActionSet | None = None,
) -> Query:
    """Read one population for each episode and step, using whichever of those columns exist."""
    tables = open_tables(table, steps, schema.layout, decimal)
    return _read([tables], schema, memory, labels, actions, RowCursor(1))[0]


def _read(
    tables: list[Tables],
    schema: Schema,
    memory: str | float,
    labels: np.ndarray | None,
    actions: ActionSet | None,
    start: RowCursor,
) -> list[Query]:
    present = [_keys_in(each.agents, schema.layout) for each in tables]

    def scan_all(types: ColumnTypes) -> list[_Scanned]:
        cursor, scans = copy(start), []
        for each, keys in zip(tables, present, strict=True):
            state, context = (
                [*map(FittedFeature, part)] for part in (schema.state, schema.context)
            )
            index = StepIndex(each, keys, memory, types)
            index.every = index.every or (schema.every if isinstance(schema.every, str) else None)
            scan = Scan(index, state, context, schema.keeps_empty_rows)
            masks = None if labels is None else MaskColumns(each, types)
            names = AgentNames(scan, types) if schema.layout.agent else None
            taken = None if actions is None else HistoryColumns(scan, actions)
            scan.run([column for part in (masks, taken) if part for column in part.columns], cursor)
            scans.append((scan, masks, names, taken))
        if (steps := tables[0].steps) and cursor.rows != cursor.taken:
            raise wrong_row_count(steps.name, cursor.rows, cursor.taken)
        return scans

    queries = []
    for scan, masks, names, taken in with_retries(scan_all):
        scan.warn_of_empty_rows()
        cells = values_at(scan.context_columns, scan.populated)
        context = _encoded(cells, scan.context, schema.context)
        found = _warn_of_unseen(columns_of(scan.state, scan.missing), schema.state)
        populations = scan.populations(found, schema, context)
        populations.agents = names.columns() if names else None
        every = schema.every or schema.layout.every
        populations.history = taken.history(every) if taken else None
        populations.places = partial(places_of, scan, every, taken)
        if masks is not None and labels is not None:
            populations.set_masks(masks.at(scan.populated, labels), labels)
        queries.append(Query(populations, scan))
    return queries


def _keys_in(agents: Source, layout: Layout) -> list[str]:
    keys = layout.keys
    absent = [name for name in keys if not agents.has(name)]
    for name in absent:
        agents.require_no_near_miss(name)
    present = [name for name in keys if name not in absent]
    if absent and present:
        warn(
            f"{agents.name} has no column {listed(absent)}, so all rows with the same "
            f"{listed(present)} count as one population.",
            DataWarning,
        )
    return present


def _encoded(cells: np.ndarray, features: Features, fitted: Columns) -> np.ndarray:
    found = columns_of(features, np.isnan(cells).sum(axis=0))
    return Coded(cells, _warn_of_unseen(found, fitted), fitted)[:]


def _from_arrays(
    given: Any, schema: Schema, context: Any, labels: np.ndarray | None
) -> Populations:
    """Match populations from another table by name, and plain arrays by position."""
    result = as_populations("populations", given)
    own, layout = result.schema, schema.layout
    if own is None:
        is_expanded = result.width == len(schema.state_features)
        state = schema.state_features if is_expanded else layout.state_columns
        wanted = ColumnNames(tuple(state), layout.context or None).with_actions(labels)
        result = result.aligned(wanted, "populations")
    if own is not None:
        if own.state != schema.state:
            result.values = _recoded(result.values, own.state, schema.state)
    elif result.width != len(schema.state_features):
        if result.width != len(schema.state) or any(c.levels for c in schema.state):
            raise InputError(
                f"populations has {result.width} columns; give a table with "
                f"{listed(layout.state)}, or arrays with {listed(schema.state_features)}."
            )
        result.values = Coded(to_numpy(result.values), schema.state, schema.state)
    table = None if context is None else Source.of(context, "context", layout)
    result.context = with_size(_context_of(result, schema, table), result, layout)
    if labels is not None:
        result.allowed = _masks_of(result, layout, table, labels)
    return result


def _context_of(populations: Populations, schema: Schema, table: Source | None) -> np.ndarray:
    """Take the context from the table if it has any, and from the populations otherwise."""
    own, layout, count = populations.schema, schema.layout, len(populations)
    if not schema.context:
        return np.empty((count, 0))
    if table is None or not any(map(table.has, layout.context)):
        given = np.empty((count, 0)) if populations.context is None else populations.context
        if own is not None:
            return _recoded(given, own.context, schema.context)[:]
        if not given.size:
            raise InputError(f"context is missing; give the columns {listed(layout.context)}.")
        table = Source.of(as_table(given, layout), "context", layout)
    features = [*map(FittedFeature, schema.context)]
    columns = [context_column(each, table) for each in features]
    rows = _record_rows(table, columns, count)
    return _encoded(values_at(columns, rows), features, schema.context)


def _masks_of(
    populations: Populations, layout: Layout, table: Source | None, labels: np.ndarray
) -> np.ndarray | None:
    """Return the populations' own masks, overridden by any mask columns in the table."""
    allowed, is_named = populations.allowed, populations.schema is not None
    if isinstance(populations, TablePopulations):
        allowed = populations.allowed_of(labels)
    given = [name for name in layout.mask_columns if table is not None and table.has(name)]
    if is_named and allowed is None and len(given) < len(layout.mask_columns):
        raise InputError(
            f"populations were read without the masks in {listed(layout.mask_columns)}; give "
            "allowed= to read_table, or here."
        )
    if table is None or not given:
        return allowed
    if not isinstance(layout.allowed, str):
        about = dict(zip(layout.allowed, layout.allowed_for, strict=True))
        layout = replace(layout, allowed=tuple(given), allowed_for=tuple(about[n] for n in given))

    def read(types: ColumnTypes) -> np.ndarray | None:
        masks = MaskColumns(Tables(table, None, layout), types)
        named = masks.at(_record_rows(table, masks.columns, len(populations)), labels)
        return None if named is None else named.of(labels, allowed)

    return with_retries(read)


def _record_rows(table: Source, columns: list[StepColumn], populations: int) -> np.ndarray:
    """Read a table with one row per population, or one for all. Return each population's row."""
    rows = 0
    for block in table.blocks([column.name for column in columns]):
        own = np.arange(rows, rows := rows + row_count(block))
        for column in columns:
            column.grow(rows)
            column.record(block[column.name], own)
    if rows not in (1, populations):
        raise wrong_row_count(table.name, rows, populations)
    return np.arange(populations) % rows


def _recoded(values: Any, own: Columns, fitted: Columns) -> Coded:
    header, positions, renamings, found = [column.name for column in own], [], [], []
    for column in fitted:
        position = position_of(column.name, header, "populations")
        if ((levels := own[position].levels) is None) != (column.levels is None):
            raise InputError(
                f"column {column.name!r} holds categories in one table and numbers in the other; "
                "name it in categorical= for both."
            )
        known = FittedLabelEncoder(column.levels or ())
        renamed = {level: known.fitted_label(level, is_name=True) for level in levels or ()}
        positions.append(position)
        renamings.append(renamed)
        found.append(replace(own[position], levels=levels and tuple(renamed.values())))
    _warn_of_unseen(tuple(found), fitted)
    coded = values if isinstance(values, Coded) else Coded.undoing(values, own)
    return coded.into(fitted, positions, renamings)


def _warn_of_unseen(found: Columns, fitted: Columns) -> Columns:
    for new, old in zip(found, fitted, strict=True):
        if unseen := sorted(set(new.levels or ()) - set(old.levels or ())):
            warn(
                f"column {old.name!r} has categories that the fit never saw: {listed(unseen)}. "
                "They count as none of the known ones.",
                DataWarning,
            )
        if new.has_missing and not old.has_missing:
            fill = f"{old.fill:.6g}, a typical value" if old.levels is None else "no known category"
            warn(
                f"column {old.name!r} has missing cells, which the fit never saw. They count as {fill}.",
                DataWarning,
            )
    return found
