"""The populations that a fitted model is asked about, matched to its columns by name."""

import os
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mf_scale.data.arrays import to_numpy
from mf_scale.data.coded import Coded, Columns
from mf_scale.data.populations import Populations, as_populations
from mf_scale.data.schema import Column, Schema
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.tables import names
from mf_scale.tables.columns import Feature
from mf_scale.tables.masks import Masks
from mf_scale.tables.scan import Scan, open_tables, with_size
from mf_scale.tables.source import Source


class Query(NamedTuple):
    """`scan.ledger` knows each population's episode and step."""

    populations: Populations
    scan: Scan


def is_table(given: Any) -> bool:
    kinds = str | os.PathLike | pd.DataFrame | Mapping
    return isinstance(given, kinds) or (
        hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns")
    )


def matched(
    given: Any,
    schema: Schema,
    context: Any,
    memory: str | float,
    labels: np.ndarray | None = None,
) -> list[Populations]:
    """`given` as the model's features. With `labels`, tables are searched for masks too."""
    if isinstance(given, list | tuple) and given and all(map(is_table, given)):
        tables = {f"populations[{number}]": each for number, each in enumerate(given)}
    elif is_table(given):
        tables = {"populations": given}
    else:
        return [_from_arrays(as_populations("populations", given), schema, context)]
    steps = context if _has_steps(context, schema) and len(tables) == 1 else None
    is_apart = context is not None and steps is None
    within = schema.of_agents() if is_apart else schema
    batches = [
        read_query(table, steps, within, memory, labels, argument=name).populations
        for name, table in tables.items()
    ]
    if is_apart:
        rows, first = _context_rows(context, schema, sum(map(len, batches))), 0
        for batch in batches:
            batch.context = with_size(
                rows[first : (first := first + len(batch))], batch, schema.layout
            )
    return batches


def read_query(
    table: Any,
    steps: Any,
    schema: Schema,
    memory: str | float,
    labels: np.ndarray | None,
    decimal: str | None = None,
    argument: str = "the table",
) -> Query:
    """One population for each episode and step, as far as the table has those columns."""
    layout = schema.layout
    agents, steps = open_tables(table, steps, layout, decimal, argument)
    step = layout.step if agents.has(layout.step) else None
    scan = Scan(agents, steps, [name for name in layout.episode if agents.has(name)], step, memory)
    state, context = ([*map(Feature.like, each)] for each in (schema.state, schema.context))
    facts = [scan.ask_context(feature) for feature in context]
    masks = None if labels is None else Masks(scan, layout)
    scan.run(state, layout.weight)
    cells = np.reshape([fact.values[scan.populated] for fact in facts], (-1, len(scan.populated))).T
    found = _compared(tuple(each.column(each.missing > 0) for each in state), schema.state)
    populations = scan.populations(found, schema, _expanded(cells, context, schema.context))
    if masks is not None and labels is not None:
        populations.allowed = masks.table(scan.populated, labels)
    return Query(populations, scan)


def _has_steps(context: Any, schema: Schema) -> bool:
    """Whether `context` is a table of steps, and not just one row per population."""
    step = schema.layout.step
    is_keyed = is_table(context) and Source(context, "context", schema.layout.names).has(step)
    return is_keyed and step not in schema.layout.context


def _context_rows(context: Any, schema: Schema, populations: int) -> np.ndarray:
    """From a table or an array, with one row for each population or one for all."""
    wanted = [column.name for column in schema.context]
    if not wanted:
        raise InputError("context is given, but the model was fitted without; leave it out.")
    if not is_table(context):
        array = to_numpy(context)
        array = (
            array.reshape(populations, -1)
            if array.ndim < 2 and array.size % populations == 0
            else array
        )
        if array.ndim != 2 or array.shape[1] != len(wanted):
            raise InputError(
                f"context has shape {array.shape}; give one row per population, with the columns "
                f"{names.listed(wanted)}."
            )
        context = pd.DataFrame(array, columns=wanted)
    readers = [*map(Feature.like, schema.context)]
    blocks = [
        np.column_stack([read(block[read.name]) for read in readers])
        for _, block in Source(context, "context", wanted).blocks(wanted, 2**16)
    ]
    if (rows := sum(map(len, blocks))) not in (1, populations):
        raise InputError(
            f"context has {rows:,} rows, but there are {populations:,} populations; give one row "
            "for each, or one for all."
        )
    expanded = _expanded(np.concatenate(blocks, dtype=np.float64), readers, schema.context)
    return expanded.repeat(populations // rows, axis=0)


def _expanded(cells: np.ndarray, readers: Sequence[Feature], fitted: Columns) -> np.ndarray:
    found = tuple(map(Feature.column, readers, np.isnan(cells).any(axis=0).tolist()))
    return Coded(cells, _compared(found, fitted), fitted)[:]


def _from_arrays(populations: Populations, schema: Schema, context: Any) -> Populations:
    """Populations from another table are matched by name; bare arrays by position."""
    own, result, count = populations._schema, copy(populations), len(populations)
    if own is not None:
        if own.state != schema.state:
            result.values = _recoded(populations.values, own.state, schema.state)
        if context is None:
            given = np.empty((count, 0)) if populations.context is None else populations.context
            rows = _recoded(given, own.context, schema.context)[:]
            result.context = with_size(rows, result, schema.layout)
            return result
    elif populations.width != len(schema.state_features):
        if populations.width != len(schema.state) or any(c.levels for c in schema.state):
            raise InputError(
                f"populations has {populations.width} columns; give a table with "
                f"{names.listed(schema.layout.state)}, or arrays with "
                f"{names.listed(schema.state_features)}."
            )
        result.values = Coded(to_numpy(populations.values), schema.state, schema.state)
    if context is None and schema.context:
        context = populations.context
    if context is None and schema.context:
        raise InputError(
            f"context is missing; give the columns {names.listed(schema.layout.context)}."
        )
    rows = np.empty((count, 0)) if context is None else _context_rows(context, schema, count)
    result.context = with_size(rows, result, schema.layout)
    return result


def _recoded(values: Any, own: Columns, fitted: Columns) -> Coded:
    header, positions = [column.name for column in own], []
    for column in fitted:
        if (position := names.find(column.name, header, "populations")) is None:
            raise names.not_found(column.name, header, "populations")
        if (own[position].levels is None) != (column.levels is None):
            raise InputError(
                f"column {column.name!r} holds categories in one table and numbers in the other; "
                "name it in categorical= for both."
            )
        positions.append(position)
    _compared(tuple(own[position] for position in positions), fitted)
    coded = values if isinstance(values, Coded) else Coded.undoing(values, own)
    return coded.into(fitted, positions)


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
