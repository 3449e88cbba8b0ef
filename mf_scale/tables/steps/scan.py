"""From a table's rows to populations, one per step, in the order of episode and time."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from mf_scale.data.coded import Coded, Columns
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Layout, Schema
from mf_scale.data.weights import total_weights
from mf_scale.errors import InputError
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import one_of
from mf_scale.tables import names
from mf_scale.tables.columns.features import Feature, FittedFeature, Numbers
from mf_scale.tables.columns.retry import Hindsight
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.permissions import TablePopulations
from mf_scale.tables.steps.index import Block, Ledger
from mf_scale.tables.steps.join import MESA_AGENT, Pairing, Queue
from mf_scale.tables.steps.spill import Pile, regrouped
from mf_scale.tables.steps.values import Fact

_MOST_ROWS_AT_ONCE = 2**18


class Scan:
    """Reads the agents' table and any table of steps. Ask for facts first, and then `run`.

    Attributes:
        order: the ledger's steps, in order. Those that only the table of steps has are among them.
        populated: those of `order` that have agents.
        cells: the agents' state columns, as `Feature` reads them.
        pairing: how the table of steps was joined, if there is one.
    """

    def __init__(
        self,
        agents: Source,
        steps: Source | None,
        layout: Layout,
        memory: str | float,
        hindsight: Hindsight,
        keys: Sequence[str] | None = None,
        queue: Queue | None = None,
    ) -> None:
        """A prediction gives the `keys` that its table has, and a `queue`."""
        self.agents, self.steps, self._layout, self._queue = agents, steps, layout, queue
        self._budget = Budget.parse(memory, CPU)
        episode = [name for name in layout.episode if keys is None or name in keys]
        step = layout.step if keys is None or layout.step in keys else None
        timed = [agents, steps] if steps is not None and steps.has(layout.step) else [agents]
        self.ledger = Ledger(episode, step, timed, hindsight)
        self.pairing: Pairing | None = None

    def home(self, name: str) -> Source:
        """The table from which a step's own column is read."""
        sources = [self.agents] if self.steps is None else [self.steps, self.agents]
        if (found := next((each for each in sources if each.has(name)), None)) is None:
            header = [column for each in sources for column in each.header]
            where = self.agents.header_place
            if self.steps is not None:
                where = f"{self.agents.name}, like {self.steps.name},"
            raise names.not_found(name, header, where)
        return found

    def ask(self, fact: Fact) -> Fact:
        self.ledger.facts.append(fact)
        return fact

    def ask_context(self, feature: Feature | FittedFeature) -> Fact:
        remedy = (
            "context belongs to the step, so name a column that differs between agents in state="
        )
        return self.ask(Fact(feature.name, self.home(feature.name), feature, remedy, feature.show))

    def run(self, state: Sequence[Feature | FittedFeature]) -> None:
        room, weight, numbers = self._budget.size / 8, self._layout.weight, Numbers()
        cells, weights, groups = Pile(room), Pile(room / 2), Pile(room / 2)
        ledger, runs = self.ledger, _Runs()
        wanted = [feature.name for feature in state] + [weight] * (weight is not None)
        for origin, block in self._blocks(self.agents, ledger.names, wanted):
            shares = None if weight is None else _weights(block[weight], numbers)
            steps, lengths = ledger.enter(self.agents, origin, block, shares)
            np.add.at(ledger.sizes, steps, lengths)
            runs.follow(steps)
            cells.append_columns([feature(block[feature.name]) for feature in state])
            groups.append(steps.astype(np.int32).repeat(lengths))
            if shares is not None:
                weights.append(shares)
        if not len(ledger):
            raise InputError(f"{self.agents.name} has no rows; give one per agent and step.")
        if self.steps is not None:
            blocks = partial(self._blocks, self.steps)
            self.pairing = Pairing(ledger, self.agents, self.steps, self._layout, blocks)
            self.pairing.enter(self._queue)
        ledger.require_dates_alike()
        self.order = ledger.order()
        self.populated = self.order[ledger.sizes[self.order] > 0]
        tables = [cells.finish()] + ([] if weight is None else [weights.finish()])
        if not (runs.are_whole and np.array_equal(self.populated, np.arange(len(self.populated)))):
            sizes = ledger.sizes[self.order]
            tables = regrouped(tables, groups.finish(), np.argsort(self.order), sizes, room)
        self.cells, self.weights = tables[0], None if weight is None else tables[1]
        self.offsets = np.concatenate([[0], np.cumsum(ledger.sizes[self.populated])])
        if (
            self.weights is not None
            and not (totals := total_weights(self.weights, self.offsets)).all()
        ):
            raise InputError(
                f"in {self.agents.name}, column {weight!r} is zero for every agent of "
                f"{ledger.describe(self.populated[totals.argmin()])}; give one a positive weight."
            )

    def populations(self, found: Columns, schema: Schema, context: np.ndarray) -> TablePopulations:
        """`context` is already expanded."""
        values = Coded(self.cells, found, schema.state)
        populations = TablePopulations(values, self.offsets, self.weights, schema)
        assert isinstance(populations, TablePopulations)
        populations.context = with_size(context, populations, schema.layout)
        return populations

    def _blocks(
        self, source: Source, keys: Sequence[str], others: Sequence[Any]
    ) -> Iterable[tuple[int, Block]]:
        wanted = [*keys, *others, *(fact.name for fact in self.ledger.facts_in(source))]
        wanted = wanted or source.header[:1]  # Only to count the rows.
        rows = int(
            np.clip(self._budget.size / 16 / (64 * len(wanted) + 64), 2**8, _MOST_ROWS_AT_ONCE)
        )
        for origin, block in source.blocks(wanted, rows):
            block = _without_empty_rows(block, keys)
            if len(block[wanted[0]]):
                yield origin, block


class _Runs:
    """Watches whether each step's rows lie together. Steps are numbered as they turn up."""

    def __init__(self) -> None:
        self.are_whole, self._last = True, 0

    def follow(self, steps: np.ndarray) -> None:
        self.are_whole = self.are_whole and bool((np.diff(steps, prepend=self._last) >= 0).all())
        self._last = steps[-1]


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
        steps = steps.sort_index()  # Mesa's index counts the rows.
    return agents, None if steps is None else Source(steps, steps_argument, layout.names, decimal)


def with_size(context: np.ndarray, populations: Populations, layout: Layout) -> np.ndarray | None:
    """The context that a model sees, or None if that is nothing."""
    if layout.size:
        weights, offsets = populations.weights, populations.offsets
        sizes = populations.sizes if weights is None else total_weights(weights, offsets)
        context = np.column_stack([context, np.log(sizes)])
    return context if context.size else None


def _without_empty_rows(block: Block, keys: Sequence[str]) -> Block:
    """Those that a spreadsheet leaves in a frame. They show as nulls in a key column."""
    if not keys or not block[keys[-1]].values.null_count:
        return block
    is_kept = reduce(
        np.logical_or, (each.values.is_valid().to_numpy(False) for each in block.values())
    )
    return {name: cells.take(np.flatnonzero(is_kept)) for name, cells in block.items()}


def _weights(cells: Cells, numbers: Numbers) -> np.ndarray:
    weights = numbers(cells).astype(np.float64)
    if (is_wrong := ~(weights >= 0)).any():
        raise cells.error(is_wrong.argmax(), "is no weight; give every agent zero or more.")
    return weights
