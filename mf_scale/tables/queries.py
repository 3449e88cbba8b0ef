"""Matches the populations that a fitted model is asked about to the columns it was fitted on."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.actions import ActionSet
from mf_scale.data.arrays import to_numpy
from mf_scale.data.coded import Coded, Columns, warn_of_unseen
from mf_scale.data.names import ColumnNames
from mf_scale.data.populations import Populations, as_populations
from mf_scale.data.schema import Layout, Schema
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.text import listed
from mf_scale.tables.columns.encoders import FittedLabelEncoder
from mf_scale.tables.columns.features import Features, FittedFeature, columns_of
from mf_scale.tables.columns.retry import ColumnTypes, with_retries
from mf_scale.tables.context import are_tables, as_table, is_array, is_table, unnamed_index
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.frames import Frame, with_records_joined
from mf_scale.tables.formats.source import Source
from mf_scale.tables.names import position_of
from mf_scale.tables.steps.history import HistoryColumns, places_of
from mf_scale.tables.steps.join import join_by_position, require_in_order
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
    table = None if context is None else as_table(context, layout)
    if are_tables(given) and is_table(joined := with_records_joined(given, layout)):
        # Without a step column, nothing says that a list of dicts is not one population each.
        is_one = layout.is_trial or Source.of(joined, "populations", layout).has(layout.keys[-1])
        given = joined if is_one else given
    if is_table(given) or (are_tables(given) and len(given) == 1):
        tables = [open_tables(given, table, layout, None, ("populations", "context"))]
    elif are_tables(given):
        agents = [Source.of(each, f"populations[{k}]", layout) for k, each in enumerate(given)]
        steps = None if table is None else Source.of(table, "context", layout)
        tables = [Tables(each, steps, layout) for each in agents]
    else:
        return [_from_arrays(given, schema, table, labels)]
    queries = _read(tables, schema, memory, labels, actions, None if is_array(context) else table)
    return [query.populations for query in queries]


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
    return _read([tables], schema, memory, labels, actions, steps)[0]


def _read(
    tables: list[Tables],
    schema: Schema,
    memory: str | float,
    labels: np.ndarray | None,
    actions: ActionSet | None,
    named: Any,
) -> list[Query]:
    """The tables share any context. `named` is that as it was given, unless it was an array."""
    present, context = [_keys_in(each.agents, schema.layout) for each in tables], tables[0].steps
    keys = [] if named is None else [k for k in present[0] if all(k in own for own in present)]
    has_keys = context is not None and any(map(context.has, keys))
    agent = schema.layout.agent

    def read(types: ColumnTypes) -> list[Query]:
        parts = []
        for each, own in zip(tables, present, strict=True):
            scan = Scan(each, own, memory, types, schema)
            masks = None if labels is None else MaskColumns(each, types)
            names = AgentNames(scan) if agent and each.agents.has(agent) else None
            if schema.layout.is_per_agent and not names:
                scan.carries["row"] = schema.layout.state[0], _row_counter()
            taken = None if actions is None else HistoryColumns(scan, actions)
            scan.run([c for part in (masks, taken) if part for c in part.columns], joins=has_keys)
            parts.append((scan, masks, names, taken))
        if context is not None and not has_keys:
            _join_by_position([scan for scan, *_ in parts], context, keys, unnamed_index(named))
        return [query(*part) for part in parts]

    def query(
        scan: Scan,
        masks: MaskColumns | None,
        names: AgentNames | None,
        taken: HistoryColumns | None,
    ) -> Query:
        cells = values_at(scan.context_columns, scan.populated)
        warn_of_unseen(columns_of(scan.state, scan.missing), schema.state)
        populations = scan.populations(schema, _encoded(cells, scan.context, schema.context))
        populations.agents = names.columns() if names else None
        populations.rows = scan.carried["row"].astype(int) if "row" in scan.carried else None
        every = schema.every or schema.layout.every
        populations.history = taken.history(every) if taken else None
        populations.places = partial(places_of, scan, every, taken)
        if masks is not None and labels is not None:
            populations.set_masks(masks.at(scan.populated, labels), labels)
        return Query(populations, scan)

    return with_retries(read)


def _row_counter() -> Callable[[Cells], np.ndarray]:
    """Reads each row's place in its DataFrame, or else among the table's rows that are not blank."""
    seen = 0

    def read(cells: Cells) -> np.ndarray:
        nonlocal seen
        places = np.arange(seen, seen := seen + len(cells.rows))
        return cells.rows if isinstance(cells.part, Frame) else places

    return read


def _join_by_position(
    scans: list[Scan], context: Source, keys: list[str], frame_index: np.ndarray | None
) -> None:
    """Refuse a context that seems to have the `keys` under another name, or as its index."""
    for name in keys:
        context.require_no_near_miss(name)
    parts = [(scan.index.columns_in(context), scan.order) for scan in scans]
    if join_by_position(context, parts) == 1 or (step := scans[0].index.step) not in keys:
        return
    times = np.concatenate([scan.index.times(scan.order) for scan in scans])
    if (
        frame_index is not None
        and np.isin(times, frame_index).all()
        and (frame_index != times).any()
    ):
        raise InputError(
            f"the index of {context.name} holds the steps in another order; name it {step!r} to "
            "match by it, or reset it to match by position."
        )
    if len(scans) == 1:
        require_in_order(scans[0].index, context, scans[0].index.episodes(scans[0].order))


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
    warn_of_unseen(found, fitted)
    return Coded(cells, found, fitted)[:]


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
    return _encoded(values_at(columns, _fill(columns, table, count)), features, schema.context)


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
        named = masks.at(_fill(masks.columns, table, len(populations)), labels)
        return None if named is None else named.of(labels, allowed)

    return with_retries(read)


def _fill(columns: list[StepColumn], table: Source, populations: int) -> np.ndarray:
    """Give each population a row of the table, and return their numbers."""
    for column in columns:
        column.grow(populations)
    join_by_position(table, [(columns, numbers := np.arange(populations))])
    return numbers


def _recoded(values: Any, own: Columns, fitted: Columns) -> Coded:
    """Encode the features of another table as the fitted ones."""
    coded = values if isinstance(values, Coded) else Coded.undoing(values, own)
    header = [column.name for column in coded.found]
    positions, found = [position_of(column.name, header, "populations") for column in fitted], []
    for position, column in zip(positions, fitted, strict=True):
        if ((theirs := coded.found[position]).levels is None) != (column.levels is None):
            raise InputError(
                f"column {column.name!r} holds categories in one table and numbers in the other; "
                "name it in categorical= for both."
            )
        spell = partial(FittedLabelEncoder(column.levels or ()).fitted_label, is_name=True)
        found.append(replace(theirs, levels=theirs.levels and tuple(map(spell, theirs.levels))))
    warn_of_unseen(tuple(found), fitted)
    return Coded(coded.cells, tuple(found), fitted, [coded.positions[k] for k in positions])
