"""Reads a table's rows into one population per step, sorted by episode and time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mf_scale.data.coded import Coded, Columns
from mf_scale.data.schema import Layout, Schema
from mf_scale.data.weights import total_weights
from mf_scale.errors import InputError
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import one_of
from mf_scale.tables.columns.features import Feature, Features, FittedFeature
from mf_scale.tables.columns.numbers import NumberReader
from mf_scale.tables.columns.retry import ColumnTypes
from mf_scale.tables.formats.cells import Block, Cells, row_count
from mf_scale.tables.formats.source import Source
from mf_scale.tables.names import not_found
from mf_scale.tables.steps.index import StepIndex
from mf_scale.tables.steps.join import MESA_AGENT, RowCursor, StepTableJoin
from mf_scale.tables.steps.masks import MaskColumns
from mf_scale.tables.steps.populations import TablePopulations, with_size
from mf_scale.tables.steps.spill import SpillArray, sort_by_step
from mf_scale.tables.steps.values import StepColumn


class Scan:
    """One pass over the agents' table and any table of steps. Add its columns, then call `run`.

    Attributes:
        order: the index's steps, sorted. This includes steps that have no agents.
        populated: the steps of `order` that have agents.
        cells: the agents' state columns, sorted by step.
        missing: the number of missing cells in each state column.
    """

    is_paired_by_order = False
    shared_by: tuple[str, ...] = ()

    def __init__(
        self,
        agents: Source,
        steps: Source | None,
        layout: Layout,
        memory: str | float,
        types: ColumnTypes,
        keys: Sequence[str],
    ) -> None:
        """`keys` are the layout's episode and step columns, or those that a query's table has."""
        self.agents, self._steps, self.layout, self._types = agents, steps, layout, types
        self._budget = Budget.parse(memory, CPU).size
        episode = [name for name in layout.episode if name in keys]
        timed = [agents, steps] if steps is not None and steps.has(layout.step) else [agents]
        self.index = StepIndex(episode, layout.step if layout.step in keys else None, timed, types)

    def table_with(self, name: str) -> Source:
        """Return the table that has this column, preferring the table of steps."""
        agents, steps = self.agents, self._steps
        if steps is not None and steps.has(name):
            return steps
        if agents.has(name):
            return agents
        if steps is None:
            raise not_found(name, agents.header, agents.header_location)
        raise not_found(name, steps.header + agents.header, f"{agents.name}, like {steps.name},")

    def add_features(self, state: Features, context: Features) -> None:
        self.state, self.context = state, context
        self.context_columns = [
            context_column(each, self.table_with(each.name)) for each in context
        ]
        self.index.columns += self.context_columns

    def add_masks(self) -> MaskColumns:
        masks = MaskColumns(self.layout, self.table_with, self._types)
        self.index.columns += masks.columns
        return masks

    def run(self, cursor: RowCursor | None = None) -> None:
        index, budget, weight = self.index, self._budget / 8, self.layout.weight
        cells, weights, groups = SpillArray(budget), SpillArray(budget / 2), SpillArray(budget / 2)
        is_grouped, last, numbers = True, 0, NumberReader()
        self.missing = np.zeros(len(self.state), np.int64)
        wanted = [each.name for each in self.state] + ([] if weight is None else [weight])
        for block in self._blocks(self.agents, index.names, wanted):
            shares = None if weight is None else _weights(block[weight], numbers)
            steps, lengths = index.record(self.agents, block, shares)
            np.add.at(index.sizes, steps, lengths)
            # Steps are numbered as they appear, so a number falls only if a step's rows are apart.
            is_grouped &= bool((np.diff(steps, prepend=last) >= 0).all())
            last = steps[-1]
            columns = [each.read(block[each.name]) for each in self.state]
            self.missing += [np.count_nonzero(np.isnan(column)) for column in columns]
            cells.append_columns(columns)
            groups.append(steps.astype(np.int32).repeat(lengths))
            if shares is not None:
                weights.append(shares)
        if not len(index):
            raise InputError(f"{self.agents.name} has no rows; give one per agent and step.")
        if self._steps is not None:
            blocks = partial(self._blocks, self._steps)
            join = StepTableJoin(index, self.agents, self._steps, self.layout, blocks)
            join.run(cursor)
            self.is_paired_by_order, self.shared_by = join.is_by_order, join.shared_by
        index.require_dates_alike()
        self.order = index.order()
        self.populated = self.order[index.sizes[self.order] > 0]
        tables = [cells.finish()] + ([] if weight is None else [weights.finish()])
        if not (is_grouped and np.array_equal(self.populated, np.arange(len(self.populated)))):
            sizes = index.sizes[self.order]
            tables = sort_by_step(tables, groups.finish(), np.argsort(self.order), sizes, budget)
        self.cells, self.weights = tables[0], None if weight is None else tables[1]
        self.offsets = np.concatenate([[0], np.cumsum(index.sizes[self.populated])])
        if weight is not None and not (totals := total_weights(tables[1], self.offsets)).all():
            raise InputError(
                f"in {self.agents.name}, column {weight!r} is zero for every agent of "
                f"{index.describe(self.populated[totals.argmin()])}; give one a positive weight."
            )

    def populations(self, found: Columns, schema: Schema, context: np.ndarray) -> TablePopulations:
        """Return the populations. `context` must already be encoded as the schema says."""
        values = Coded(self.cells, found, schema.state)
        populations = TablePopulations(values, self.offsets, self.weights, schema)
        assert isinstance(populations, TablePopulations)
        populations.context = with_size(context, populations, schema.layout)
        return populations

    def _blocks(self, source: Source, keys: list[str], others: list[str]) -> Iterator[Block]:
        wanted = [*keys, *others, *(each.name for each in self.index.columns_in(source))]
        wanted = wanted or source.header[:1]  # One column is needed to count the rows.
        rows = int(np.clip(self._budget / 16 / (64 * len(wanted) + 64), 2**8, 2**18))
        for block in source.blocks(wanted, rows):
            if row_count(block := _without_empty_rows(block, keys)):
                yield block


def open_tables(
    agents: Any,
    steps: Any,
    layout: Layout,
    decimal: str | None,
    argument: str = "the table",
    steps_argument: str = "steps",
) -> tuple[Source, Source | None]:
    if decimal is not None:
        one_of("decimal", decimal, (".", ","))
    agents = Source(agents, argument, layout.names, decimal)
    if (
        isinstance(steps, pd.DataFrame)
        and agents.has(MESA_AGENT)
        and layout.step not in [*steps.columns, *steps.index.names]
        and not steps.index.has_duplicates
    ):
        steps = steps.sort_index()  # Mesa's index gives the order of the rows.
    return agents, None if steps is None else Source(steps, steps_argument, layout.names, decimal)


def context_column(feature: Feature | FittedFeature, table: Source) -> StepColumn:
    def show(value: float) -> str | float:
        return value if feature.levels is None else feature.levels[int(value)]

    remedy = "context belongs to the step, so name a column that differs between agents in state="
    return StepColumn(feature.name, table, feature.read, remedy, show)


def _without_empty_rows(block: Block, keys: Sequence[str]) -> Block:
    """Drop rows with no values at all, which a spreadsheet often leaves in a DataFrame."""
    if not keys or not block[keys[-1]].values.null_count:
        return block
    is_kept = np.any([each.values.is_valid().to_numpy(False) for each in block.values()], axis=0)
    return {name: cells.take(np.flatnonzero(is_kept)) for name, cells in block.items()}


def _weights(cells: Cells, numbers: NumberReader) -> np.ndarray:
    weights = numbers(cells).astype(np.float64)
    if (is_wrong := ~(weights >= 0)).any():
        raise cells.error(is_wrong.argmax(), "is no weight; give every agent zero or more.")
    return weights
