"""From a table's rows to populations, one per step, in the order of episode and time."""

from collections.abc import Iterable, Sequence
from functools import reduce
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
from mf_scale.tables.agents import Pile, regrouped
from mf_scale.tables.cells import Cells
from mf_scale.tables.columns import Feature
from mf_scale.tables.facts import Fact
from mf_scale.tables.ledger import Block, Ledger
from mf_scale.tables.source import Source

_MOST_ROWS_AT_ONCE = 2**18
_MESA_AGENT = "AgentID"


class Scan:
    """Reads the agents' table and any table of steps. Ask for facts first, and then `run`.

    Attributes:
        order: the ledger's steps, in order. Those that only the table of steps has are among them.
        populated: those of `order` that have agents.
        cells: the agents' state columns, as `Feature` reads them.
    """

    def __init__(
        self,
        agents: Source,
        steps: Source | None,
        episode: Sequence[str],
        step: str | None,
        memory: str | float,
    ) -> None:
        self.agents, self.steps, self._step, self._budget = (
            agents,
            steps,
            step,
            Budget.parse(memory, CPU),
        )
        # Mesa's frame of model variables has a row per step, but does not say which.
        self._is_by_position = bool(
            steps and step and not steps.has(step) and agents.has(_MESA_AGENT)
        )
        timed = [agents] if steps is None or self._is_by_position else [agents, steps]
        self.ledger = Ledger(episode, step, timed)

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

    def ask_context(self, feature: Feature) -> Fact:
        remedy = (
            "context belongs to the step, so name a column that differs between agents in state="
        )
        return self.ask(Fact(feature.name, self.home(feature.name), feature, remedy, feature.show))

    def run(self, state: Sequence[Feature], weight: str | None) -> None:
        room = self._budget.size / 8
        cells, weights, groups = Pile(room), Pile(room / 2), Pile(room / 2)
        ledger, runs = self.ledger, _Runs()
        wanted = [feature.name for feature in state] + [weight] * (weight is not None)
        for origin, block in self._blocks(self.agents, ledger.names, wanted):
            shares = None if weight is None else _weights(block[weight])
            steps, lengths = ledger.enter(self.agents, origin, block, shares)
            np.add.at(ledger.sizes, steps, lengths)
            runs.follow(steps)
            cells.append_columns([feature(block[feature.name]) for feature in state])
            groups.append(steps.astype(np.int32).repeat(lengths))
            if shares is not None:
                weights.append(shares)
        if not len(ledger):
            raise InputError(f"{self.agents.name} has no rows; give one per agent and step.")
        self._read_steps()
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

    def populations(self, found: Columns, schema: Schema, context: np.ndarray) -> Populations:
        """`context` is already expanded."""
        values = Coded(self.cells, found, schema.state)
        populations = Populations._of_table(values, self.offsets, self.weights, schema)
        populations.context = with_size(context, populations, schema.layout)
        return populations

    def _read_steps(self) -> None:
        ledger, steps = self.ledger, self.steps
        if steps is None:
            return
        if self._is_by_position:
            ledger.enter_in_order(steps, list(self._blocks(steps, ledger.names[:-1], [])))
            return
        agents_steps = len(ledger)
        is_shared = False
        for origin, block in self._blocks(steps, ledger.names, []):
            is_shared |= bool(ledger.enter(steps, origin, block)[0].min() < agents_steps)
        if not is_shared:
            raise InputError(
                f"{steps.name} shares no step with {self.agents.name}, which has "
                f"{ledger.describe(0)}; write episodes and steps alike in both."
            )

    def _blocks(
        self, source: Source, keys: Sequence[str], others: Sequence[Any]
    ) -> Iterable[tuple[int, Block]]:
        wanted = [*keys, *others, *(fact.name for fact in self.ledger.facts_in(source))]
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
    agents: Any, steps: Any, layout: Layout, decimal: str | None, argument: str
) -> tuple[Source, Source | None]:
    if decimal is not None:
        one_of("decimal", decimal, (".", ","))
    if isinstance(steps, pd.DataFrame) and layout.step not in [*steps.columns, *steps.index.names]:
        steps = steps if steps.index.has_duplicates else steps.sort_index()
    return (
        Source(agents, argument, layout.names, decimal),
        None if steps is None else Source(steps, "steps", layout.names, decimal),
    )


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


def _weights(cells: Cells) -> np.ndarray:
    weights = cells.numbers().astype(np.float64)
    if (is_wrong := ~(weights >= 0)).any():
        raise cells.error(is_wrong.argmax(), "is no weight; give every agent zero or more.")
    return weights
