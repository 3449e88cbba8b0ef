"""Reads a table's rows into one population per step, sorted by episode and time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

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
from mf_scale.tables.formats.cells import Block, Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.steps.index import StepIndex
from mf_scale.tables.steps.join import RowCursor, StepTableJoin
from mf_scale.tables.steps.masks import TablePopulations
from mf_scale.tables.steps.spill import SpillArray, sort_by_step
from mf_scale.tables.steps.totals import require_no_totals
from mf_scale.tables.steps.values import StepColumn, values_at

_MEDIAN_SAMPLE = 2**16


class Scan:
    """Reads the features and any other step columns in one pass. `run` sets the attributes.

    Attributes:
        order: the index's steps, sorted. This includes steps that have no agents.
        populated: the steps of `order` that have agents.
        cells: the agents' state columns, sorted by step.
        carried: likewise, the columns that `carries` reads, if there are any.
        missing: the number of missing cells in each state column, among the agents.
        empty_rows: the number of rows whose state cells are all missing. They are not agents.
    """

    is_paired_by_order = False
    shared_by: tuple[str, ...] = ()
    empty_rows, _first_empty = 0, ""

    def __init__(
        self, index: StepIndex, state: Features, context: Features, keeps_empty_rows: bool = False
    ) -> None:
        self.index, self.state, self.context = index, state, context
        self._keeps_empty_rows = keeps_empty_rows
        self.carries: dict[str, Callable[[Cells], np.ndarray]] = {}
        self.agents, _, self.layout = tables = index.tables
        self.context_columns = [context_column(c, tables.with_column(c.name)) for c in context]

    def run(self, others: list[StepColumn], cursor: RowCursor | None = None) -> None:
        self.index.columns = self.context_columns + others
        index, budget, weight = self.index, self.index.budget / 8, self.layout.weight
        cells, weights, groups = SpillArray(budget), SpillArray(budget / 2), SpillArray(budget / 2)
        carried = SpillArray(budget / 2)
        is_grouped, last, numbers = True, 0, NumberReader()
        self.missing = np.zeros(len(self.state), np.int64)
        for block in self._blocks():
            columns = [each.read(block[each.name]) for each in self.state]
            is_agent = self._are_agents(columns, block[self.state[0].name])
            shares = None if weight is None else _weights(block[weight], numbers, is_agent)
            steps, lengths = index.record(self.agents, block, shares)
            if not is_agent.all():
                lengths = np.add.reduceat(is_agent, np.cumsum(lengths) - lengths, dtype=np.int64)
                columns = [column[is_agent] for column in columns]
                shares = None if shares is None else shares[is_agent]
            np.add.at(index.sizes, steps, lengths)
            # Steps are numbered as they appear, so a number falls only if a step's rows are apart.
            is_grouped &= bool((np.diff(steps, prepend=last) >= 0).all())
            last = steps[-1]
            self.missing += [np.count_nonzero(np.isnan(column)) for column in columns]
            cells.append_columns(columns)
            groups.append(steps.astype(np.int32).repeat(lengths))
            if shares is not None:
                weights.append(shares)
            if self.carries:
                carried.append_columns(
                    [read(block[k])[is_agent] for k, read in self.carries.items()]
                )
        if not index.sizes.any():
            lack = "no rows with a state" if len(index) else "no rows"
            raise InputError(f"{self.agents.name} has {lack}; give one per agent and step.")
        index.reconcile_clocks()
        if index.tables.steps is not None:
            join = StepTableJoin(index, index.tables.steps)
            join.run(cursor)
            self.is_paired_by_order, self.shared_by = join.is_by_order, join.shared_by
        index.require_dates_alike()
        self.order = index.order()
        self.populated = self.order[index.sizes[self.order] > 0]
        tables = [cells.finish()] + ([] if weight is None else [weights.finish()])
        tables += [carried.finish()] if self.carries else []
        if not (is_grouped and np.array_equal(self.populated, np.arange(len(self.populated)))):
            sizes = index.sizes[self.order]
            tables = sort_by_step(tables, groups.finish(), np.argsort(self.order), sizes, budget)
        self.cells, self.weights = tables[0], None if weight is None else tables[1]
        self.carried = tables[-1] if self.carries else np.empty((0, 0))
        self.offsets = np.concatenate([[0], np.cumsum(index.sizes[self.populated])])
        measured = {k: each.name for k, each in enumerate(self.state) if each.levels is None}
        require_no_totals(index, self.populated, self.cells, measured)
        if weight is not None and not (totals := total_weights(tables[1], self.offsets)).all():
            raise InputError(
                f"in {self.agents.name}, column {weight!r} is zero for every agent of "
                f"{index.describe(self.populated[totals.argmin()])}; give one a positive weight."
            )

    def drop_idle_steps(self) -> bool:
        """Drop the steps without agents that add no action, reward or flag. Return whether any were."""
        values = values_at(self.index.columns[len(self.context_columns) :], self.order)
        is_old = np.isnan(values) | (values == np.roll(values, 1, axis=0))
        is_idle = (self.index.sizes[self.order] == 0) & is_old.all(axis=1)
        self.order = self.order[~is_idle]
        return bool(is_idle.any())

    def _blocks(self) -> Iterator[Block]:
        layout = self.layout
        wanted = [*layout.state, *filter(None, [layout.weight]), *self.carries]
        for block in self.index.blocks(self.agents, self.index.names, wanted):
            yield as_columns(
                as_agents(block, layout) if layout.lists == "agents" else block, layout
            )

    def _are_agents(self, columns: list[np.ndarray], cells: Cells) -> np.ndarray:
        is_empty = np.isnan(columns[0]) & (not self._keeps_empty_rows)
        for column in columns[1:] if is_empty.any() else ():
            is_empty &= np.isnan(column)
        if count := int(is_empty.sum()):
            self.empty_rows += count
            self._first_empty = self._first_empty or cells.part.locate(
                cells.rows[is_empty.argmax()]
            )
        return ~is_empty

    def warn_of_empty_rows(self) -> None:
        if self.empty_rows:
            warn(
                f"Rows without a state are not counted as agents: {self.empty_rows:,} of them, such as "
                f"{self._first_empty}. If they are agents, add a state column that is never empty.",
                DataWarning,
            )

    def populations(self, found: Columns, schema: Schema, context: np.ndarray) -> TablePopulations:
        """Return the populations. `context` must already be encoded as the schema says."""
        values = Coded(self.cells, found, schema.state)
        populations = TablePopulations(values, self.offsets, self.weights, schema)
        populations.context = with_size(context, populations, schema.layout)
        return populations


def fitted_state(scan: Scan) -> tuple[Columns, Columns]:
    """Return the state columns as they were found, and as a model keeps them."""
    found = columns_of(scan.state, scan.missing)
    return found, tuple(map(partial(fitted_column, weights=scan.weights), found, scan.cells.T))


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
