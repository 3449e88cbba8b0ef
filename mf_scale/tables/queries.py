"""The populations that a fitted model is asked about, matched to its columns by name."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.coded import Coded, Columns
from mf_scale.data.populations import Populations, as_populations
from mf_scale.data.schema import Column, Layout, Schema
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.tables import names
from mf_scale.tables.columns.encoders import Levels
from mf_scale.tables.columns.features import FittedFeature
from mf_scale.tables.columns.retry import Hindsight, with_hindsight
from mf_scale.tables.context import are_tables, as_table, is_array, is_table, unnamed_index
from mf_scale.tables.formats.source import Source
from mf_scale.tables.permissions import TablePopulations
from mf_scale.tables.steps.join import Queue, wrong_row_count
from mf_scale.tables.steps.masks import Masks
from mf_scale.tables.steps.scan import Scan, open_tables, with_size
from mf_scale.tables.steps.values import Fact


class Query(NamedTuple):
    populations: Populations
    scan: Scan

    def keys(self) -> dict[str, list[object]]:
        """The episode and step columns, with one entry for each population."""
        return self.scan.ledger.key_columns(self.scan.populated)


def matched(
    given: Any,
    schema: Schema,
    context: Any,
    memory: str | float,
    labels: np.ndarray | None = None,
) -> list[Populations]:
    """`given` as the model's features. With `labels`, tables are searched for masks too."""
    layout = schema.layout
    may_have_keys = not is_array(context)
    context = None if context is None else as_table(context, layout)
    if is_table(given) or (are_tables(given) and len(given) == 1):
        agents, steps = open_tables(given, context, layout, None, "populations", "context")
        tables = [agents]
    elif are_tables(given):
        tables = [Source(each, f"populations[{k}]", layout.names) for k, each in enumerate(given)]
        steps = None if context is None else Source(context, "context", layout.names)
    else:
        return [_from_arrays(as_populations("populations", given), schema, context, labels)]
    queue = Queue(len(tables), unnamed_index(context), may_have_keys)
    return [query.populations for query in _read(tables, steps, schema, memory, labels, queue)]


def read_query(
    table: Any,
    steps: Any,
    schema: Schema,
    memory: str | float,
    labels: np.ndarray | None,
    decimal: str | None = None,
) -> Query:
    """One population for each episode and step, as far as the table has those columns."""
    agents, steps = open_tables(table, steps, schema.layout, decimal)
    return _read([agents], steps, schema, memory, labels, Queue(1))[0]


def _read(
    tables: list[Source],
    steps: Source | None,
    schema: Schema,
    memory: str | float,
    labels: np.ndarray | None,
    queue: Queue,
) -> list[Query]:
    present = [_keys_in(agents, schema.layout) for agents in tables]

    def read(hindsight: Hindsight) -> list[Query]:
        turns = copy(queue)
        scans = [
            Scan(agents, steps, schema.layout, memory, hindsight, keys, turns)
            for agents, keys in zip(tables, present, strict=True)
        ]
        readings = [_Reading(scan, schema, labels, hindsight) for scan in scans]
        turns.require_used_up(steps.name if steps else "")
        return [reading.result() for reading in readings]

    return with_hindsight(read)


def _keys_in(agents: Source, layout: Layout) -> list[str]:
    """The episode and step columns that the table has."""
    keys = [*layout.episode, layout.step]
    absent = [name for name in keys if not agents.has(name)]
    for name in absent:
        agents.require_no_near_miss(name, layout.names)
    present = [name for name in keys if name not in absent]
    if absent and present:
        warn(
            f"{agents.name} has no column {names.listed(absent)}, so all rows with the same "
            f"{names.listed(present)} count as one population.",
            DataWarning,
        )
    return present


class _Reading:
    def __init__(
        self, scan: Scan, schema: Schema, labels: np.ndarray | None, hindsight: Hindsight
    ) -> None:
        self._scan, self._schema, self._labels = scan, schema, labels
        self._state = [*map(FittedFeature, schema.state)]
        self._context = [*map(FittedFeature, schema.context)]
        self._facts = [scan.ask_context(feature) for feature in self._context]
        self._masks = None if labels is None else Masks(schema.layout, scan.home, hindsight)
        for fact in self._masks.facts if self._masks else ():
            scan.ask(fact)
        scan.run(self._state)

    def result(self) -> Query:
        scan, schema, steps = self._scan, self._schema, self._scan.populated
        cells = np.reshape([fact.values[steps] for fact in self._facts], (-1, len(steps))).T
        found = tuple(each.column(each.missing > 0) for each in self._state)
        context = _expanded(cells, self._context, schema.context)
        populations = scan.populations(_compared(found, schema.state), schema, context)
        if self._masks is not None and self._labels is not None:
            self._masks.warn_of_unknown(self._labels)
            populations.permit(self._masks.permissions(steps, self._labels), self._labels)
        return Query(populations, scan)


def _expanded(cells: np.ndarray, readers: Sequence[FittedFeature], fitted: Columns) -> np.ndarray:
    found = tuple(map(FittedFeature.column, readers, np.isnan(cells).any(axis=0).tolist()))
    return Coded(cells, _compared(found, fitted), fitted)[:]


def _from_arrays(
    populations: Populations, schema: Schema, context: Any, labels: np.ndarray | None
) -> Populations:
    """Populations from another table are matched by name; bare arrays by position."""
    own, result, layout = populations.schema, copy(populations), schema.layout
    if own is not None:
        if own.state != schema.state:
            result.values = _recoded(populations.values, own.state, schema.state)
    elif populations.width != len(schema.state_features):
        if populations.width != len(schema.state) or any(c.levels for c in schema.state):
            raise InputError(
                f"populations has {populations.width} columns; give a table with "
                f"{names.listed(layout.state)}, or arrays with {names.listed(schema.state_features)}."
            )
        result.values = Coded(to_numpy(populations.values), schema.state, schema.state)
    table = None if context is None else Source(context, "context", layout.names)
    result.context = with_size(_context_of(populations, schema, table), result, layout)
    if labels is not None:
        result.allowed = _masks_of(populations, layout, table, labels)
    return result


def _context_of(populations: Populations, schema: Schema, table: Source | None) -> np.ndarray:
    """From the table if it has any, and else the populations' own."""
    own, layout, count = populations.schema, schema.layout, len(populations)
    if not schema.context:
        return np.empty((count, 0))
    if table is None or not any(map(table.has, layout.context)):
        given = np.empty((count, 0)) if populations.context is None else populations.context
        if own is not None:
            return _recoded(given, own.context, schema.context)[:]
        if not given.size:
            raise InputError(
                f"context is missing; give the columns {names.listed(layout.context)}."
            )
        table = Source(as_table(given, layout), "context", ())
    readers = [*map(FittedFeature, schema.context)]
    facts = [Fact(read.name, table, read, "") for read in readers]
    rows = _record_rows(table, facts, count)
    cells = np.column_stack([fact.values[rows] for fact in facts])
    return _expanded(cells, readers, schema.context)


def _masks_of(
    populations: Populations, layout: Layout, table: Source | None, labels: np.ndarray
) -> np.ndarray | None:
    """The populations' own, except where the table has mask columns."""
    allowed, is_named = populations.allowed, populations.schema is not None
    if isinstance(populations, TablePopulations):
        allowed = populations.allowed_of(labels)
    given = [name for name in layout.mask_columns if table is not None and table.has(name)]
    if is_named and allowed is None and len(given) < len(layout.mask_columns):
        raise InputError(
            f"populations were read without the masks in {names.listed(layout.mask_columns)}; give "
            "allowed= to read_table, or here."
        )
    if table is None or not given:
        return allowed
    if not isinstance(layout.allowed, str):
        about = dict(zip(layout.allowed, layout.allowed_for, strict=True))
        layout = replace(
            layout, allowed=tuple(given), allowed_for=tuple(map(about.__getitem__, given))
        )

    def read(hindsight: Hindsight) -> np.ndarray | None:
        masks = Masks(layout, lambda _: table, hindsight)
        permissions = masks.permissions(_record_rows(table, masks.facts, len(populations)), labels)
        masks.warn_of_unknown(labels)
        return None if permissions is None else permissions.of(labels, allowed)

    return with_hindsight(read)


def _record_rows(table: Source, facts: list[Fact], populations: int) -> np.ndarray:
    """Returns each population's row, of one for each or one for all."""
    rows = 0
    for origin, block in table.blocks([fact.name for fact in facts], 2**16):
        own = np.arange(rows, rows := rows + len(block[facts[0].name]))
        for fact in facts:
            fact.grow(rows)
            fact.record(block[fact.name], origin, own, np.ones(len(own)))
    if rows not in (1, populations):
        raise wrong_row_count(table.name, rows, populations)
    return np.arange(populations) % rows


def _recoded(values: Any, own: Columns, fitted: Columns) -> Coded:
    header, positions, renamings, found = [column.name for column in own], [], [], []
    for column in fitted:
        if (position := names.find(column.name, header, "populations")) is None:
            raise names.not_found(column.name, header, "populations")
        if ((levels := own[position].levels) is None) != (column.levels is None):
            raise InputError(
                f"column {column.name!r} holds categories in one table and numbers in the other; "
                "name it in categorical= for both."
            )
        known = Levels(column.levels or ())
        renamed = {level: known.known_as(level, is_name=True) for level in levels or ()}
        positions.append(position)
        renamings.append(renamed)
        found.append(replace(own[position], levels=levels and tuple(renamed.values())))
    _compared(tuple(found), fitted)
    coded = values if isinstance(values, Coded) else Coded.undoing(values, own)
    return coded.into(fitted, positions, renamings)


def _compared(found: Columns, fitted: Columns) -> Columns:
    """Warn of what the fit never saw."""
    for new, old in zip(found, fitted, strict=True):
        if unseen := sorted(set(new.levels or ()) - set(old.levels or ())):
            warn(
                f"column {old.name!r} has categories that the fit never saw: {names.listed(unseen)}. "
                "They count as none of the known ones.",
                DataWarning,
            )
        if new.has_missing and not old.has_missing:
            warn(
                f"column {old.name!r} has missing cells, which the fit never saw. They count as "
                f"{_stand_in(old)}.",
                DataWarning,
            )
    return found


def _stand_in(column: Column) -> str:
    return f"{column.fill:.6g}, a typical value" if column.levels is None else "no known category"
