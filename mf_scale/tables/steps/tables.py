"""Opens the agents' table together with the optional table that has one row per step."""

from typing import Any, NamedTuple

import pandas as pd

from mf_scale.data.schema import Layout
from mf_scale.runtime.options import one_of
from mf_scale.tables.formats.source import Source
from mf_scale.tables.names import not_found

MESA_AGENT = "AgentID"  # A table with this column is taken to come from Mesa's data collector.
_NAMES = ("the table", "steps")  # Messages use these for tables that are not files.


class Tables(NamedTuple):
    agents: Source
    steps: Source | None
    layout: Layout

    def with_column(self, name: str) -> Source:
        """Return the table that has this column, preferring the table of steps."""
        agents, steps, _ = self
        if steps is not None and steps.has(name):
            return steps
        if agents.has(name):
            return agents
        if steps is None:
            raise not_found(name, agents.header, agents.header_location)
        raise not_found(name, steps.header + agents.header, f"{agents.name}, like {steps.name},")


def open_tables(
    agents: Any, steps: Any, layout: Layout, decimal: str | None, names: tuple[str, str] = _NAMES
) -> Tables:
    if decimal is not None:
        one_of("decimal", decimal, (".", ","))
    agents = Source.of(agents, names[0], layout, decimal)
    if (
        isinstance(steps, pd.DataFrame)
        and agents.has(MESA_AGENT)
        and layout.step not in [*steps.columns, *steps.index.names]
        and not steps.index.has_duplicates
    ):
        steps = steps.sort_index()  # Mesa's index gives the order of the rows.
    steps = None if steps is None else Source.of(steps, names[1], layout, decimal)
    return Tables(agents, steps, layout)
