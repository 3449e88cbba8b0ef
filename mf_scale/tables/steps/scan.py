"""Reads a table's rows into one population per step, sorted by episode and time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from mf_scale.data.coded import Coded, Columns
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Column, Layout, Schema
from mf_scale.data.weights import total_weights
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.mapped import gather
from mf_scale.tables.columns.features import Feature, Features, FittedFeature, columns_of
from mf_scale.tables.columns.lists import as_agents, as_columns
from mf_scale.tables.columns.median import median
from mf_scale.tables.columns.numbers import NumberReader
from mf_scale.tables.columns.retry import ColumnTypes
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.steps.index import StepIndex
from mf_scale.tables.steps.join import join_by_keys
from mf_scale.tables.steps.masks import TablePopulations
from mf_scale.tables.steps.spill import SpillArray, sort_by_step
from mf_scale.tables.steps.tables import Tables
from mf_scale.tables.steps.totals import require_no_totals
from mf_scale.tables.steps.values import StepColumn, values_at

_MEDIAN_SAMPLE = 2**16


class Scan:
    """Reads the features and any other step columns in one pass. `run` sets the attributes.

    For a query, `fitted` is the model's schema, and `keys` are the key columns that the table has.

    Attributes:
        order: the index's steps, sorted. This includes steps that have no agents.
        populated: the steps of `order` that have agents.
        cells: the agents' state columns, sorted by step.
        carried: likewise, the columns that `carries` names and reads, by their roles.
        missing: the number of missing cells in each state column, among the agents.
        empty_rows: the number of rows whose state cells are all missing. They are not agents.
    """

    state: Features
    context: Features
    is_paired_by_order = False
    empty_rows, _first_empty = 0, ""

    def __init__(
        self,
        tables: Tables,
        keys: list[str],
        memory: str | float,
        types: ColumnTypes,
        fitted: Schema | None = None,
    ) -> None:
        layout, self._fitted, self.types = tables.layout, fitted, types
        if types.widths:
            layout = replace(layout, widths=tuple(types.widths.get(k, 0) for k in layout.state))
        self.agents, _, self.layout = self.tables = tables._replace(layout=layout)
        self.index = StepIndex(self.tables, keys, memory, types)
        if fitted is None:
            self.state = [Feature(name, layout, types) for name in layout.state_columns]
            self.context = [Feature(name, layout, types) for name in layout.context]
        else:
            self.state = [*map(FittedFeature, fitted.state)]
            self.context = [*map(FittedFeature, fitted.context)]
        self.context_columns = [context_column(c, tables.with_column(c.name)) for c in self.context]
        self.carries: dict[str, tuple[str, Callable[[Cells], np.ndarray]]] = {}
        self.keeps_empty_rows = fitted.keeps_empty_rows if fitted else layout.is_trial

    def run(self, others: list[StepColumn], joins: bool = True) -> None:
        """Without `joins`, the columns in the table of steps are left for the caller to fill."""
        index, fitted = self.index, self._fitted
        index.columns = self.context_columns + others
        groups, tables, is_grouped = self._read_agents()
        logged = fitted.every if fitted and isinstance(fitted.every, str) else None
        index.reconcile_clocks(self.layout.every or logged)
        if joins and self.tables.steps is not None:
            self.is_paired_by_order = join_by_keys(index, self.tables.steps, fitted is not None)
        index.require_dates_alike()
        self.order = index.order()
        self.populated = self.order[index.sizes[self.order] > 0]
        self.offsets = np.concatenate([[0], np.cumsum(index.sizes[self.populated])])
        if not (is_grouped and np.array_equal(self.populated, np.arange(len(self.populated)))):
            ranks, sizes = np.argsort(self.order), index.sizes[self.order]
            tables = sort_by_step(tables, groups.finish(), ranks, sizes, index.budget / 8)
        self.cells, self.weights = tables[0], tables[1] if self.layout.weight else None
        self.carried = {role: tables[-1][:, k] for k, role in enumerate(self.carries)}
        measured = {k: each.name for k, each in enumerate(self.state) if each.levels is None}
        require_no_totals(index, self.populated, self.cells, measured)
        if self.layout.weight and not (totals := total_weights(tables[1], self.offsets)).all():
            raise InputError(
                f"in {self.agents.name}, column {self.layout.weight!r} is zero for every agent of "
                f"{self.describe(totals.argmin())}; give one a positive weight."
            )

    def describe(self, population: int | np.integer) -> str:
        return self.index.describe(self.populated[population])

    def keys_of_rows(self) -> dict[str, np.ndarray]:
        """Each agent's episode and step."""
        keys, sizes = self.index.key_columns(self.populated), np.diff(self.offsets)
        return {name: np.array(each, object).repeat(sizes) for name, each in keys.items()}

    def fitted_state(self) -> Columns:
        """Check the state columns, and return them as a model keeps them."""
        for feature in self.state:
            feature.check()
        found = columns_of(self.state, self.missing)
        return tuple(map(partial(fitted_column, weights=self.weights), found, self.cells.T))

    def populations(self, schema: Schema, context: np.ndarray) -> TablePopulations:
        """Return the populations. `context` must already be encoded as the schema says."""
        if self.empty_rows:
            warn(
                f"Rows without a state are not counted as agents: {self.empty_rows:,} of them, such as "
                f"{self._first_empty}. If they are agents, add a state column that is never empty.",
                DataWarning,
            )
        values = Coded(self.cells, columns_of(self.state, self.missing), schema.state)
        populations = TablePopulations(values, self.offsets, self.weights, schema)
        populations.context = with_size(context, populations, schema.layout)
        return populations

    def drop_idle_steps(self) -> bool:
        """Drop the steps without agents that add no action, reward or flag. Return whether any were."""
        values = values_at(self.index.columns[len(self.context_columns) :], self.order)
        is_old = np.isnan(values) | (values == np.roll(values, 1, axis=0))
        is_idle = (self.index.sizes[self.order] == 0) & is_old.all(axis=1)
        self.order = self.order[~is_idle]
        return bool(is_idle.any())

    def _read_agents(self) -> tuple[SpillArray, list[np.ndarray], bool]:
        """Return each agent's step, its cells, weight and carried cells, and whether steps are whole."""
        index, layout = self.index, self.layout
        cells = SpillArray(index.budget / 8)
        groups, weights, carried = (SpillArray(index.budget / 16) for _ in range(3))
        is_grouped, last, numbers = True, 0, NumberReader()
        self.missing = np.zeros(len(self.state), np.int64)
        wanted = [*layout.state, *filter(None, [layout.weight])]
        wanted += [name for name, _ in self.carries.values()]
        for block in index.blocks(self.agents, index.names, wanted):
            block = as_columns(
                as_agents(block, layout) if layout.lists == "agents" else block, layout
            )
            columns = [each.read(block[each.name]) for each in self.state]
            is_agent = self._are_agents(columns, block[self.state[0].name])
            shares = _weights(block[layout.weight], numbers, is_agent) if layout.weight else None
            steps, lengths = index.record(self.agents, block, shares)
            if not is_agent.all():
                lengths = np.add.reduceat(is_agent, np.cumsum(lengths) - lengths, dtype=np.int64)
                columns = [column[is_agent] for column in columns]
            np.add.at(index.sizes, steps, lengths)
            # Steps are numbered as they appear, so a number falls only if a step's rows are apart.
            is_grouped &= bool((np.diff(steps, prepend=last) >= 0).all())
            last = steps[-1]
            self.missing += [np.count_nonzero(np.isnan(column)) for column in columns]
            cells.append_columns(columns)
            groups.append(steps.astype(np.int32).repeat(lengths))
            if shares is not None:
                weights.append(shares[is_agent])
            if self.carries:
                carried.append_columns(
                    [read(block[k])[is_agent] for k, read in self.carries.values()]
                )
        if not index.sizes.any():
            lack = "no rows with a state" if len(index) else "no rows"
            raise InputError(f"{self.agents.name} has {lack}; give one per agent and step.")
        used = compress([cells, weights, carried], [True, layout.weight, self.carries])
        return groups, [each.finish() for each in used], is_grouped

    def _are_agents(self, columns: list[np.ndarray], cells: Cells) -> np.ndarray:
        is_empty = np.full(len(cells.rows), not self.keeps_empty_rows)
        for column in columns:
            if is_empty.any():
                is_empty &= np.isnan(column)
        if is_empty.any() and not self.empty_rows:
            self._first_empty = cells.part.locate(cells.rows[is_empty.argmax()])
        self.empty_rows += int(np.count_nonzero(is_empty))
        return ~is_empty


def fitted_column(found: Column, cells: np.ndarray, weights: np.ndarray | None = None) -> Column:
    """Sort the column's categories, or find the median that replaces its missing numbers."""
    if found.levels is not None:
        return replace(found, levels=tuple(sorted(found.levels)))
    # Without missing cells, only later tables need the median, so a sample will do.
    if not found.has_missing and len(cells) > _MEDIAN_SAMPLE:
        rows = np.linspace(0, len(cells) - 1, _MEDIAN_SAMPLE).astype(np.int64)
        cells, weights = gather(cells, rows), None if weights is None else gather(weights, rows)
    return replace(found, fill=median(cells, weights))


def context_column(feature: Feature | FittedFeature, table: Source) -> StepColumn:
    def show(value: float) -> str | float:
        return value if feature.levels is None else feature.levels[int(value)]

    remedy = "context belongs to the step, so name a column that differs between agents in state="
    return StepColumn(feature.name, table, feature.read, remedy, show)


def with_size(context: np.ndarray, populations: Populations, layout: Layout) -> np.ndarray | None:
    """Append the log of each population's size if asked to. Return None if there is no context."""
    if layout.size:
        weights, offsets = populations.weights, populations.offsets
        sizes = populations.sizes if weights is None else total_weights(weights, offsets)
        context = np.column_stack([context, np.log(sizes)])
    return context if context.size else None


def _weights(cells: Cells, numbers: NumberReader, is_agent: np.ndarray) -> np.ndarray:
    weights = numbers(cells).astype(np.float64)
    weights[~is_agent & np.isnan(weights)] = 0
    if (is_wrong := ~(weights >= 0)).any():
        raise cells.error(is_wrong.argmax(), "is no weight; give every agent zero or more.")
    return weights
