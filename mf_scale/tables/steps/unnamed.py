"""Notices a table with steps that is read without `step`, as if each row were a person of its own."""

import re

import pandas as pd

from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.text import folded
from mf_scale.tables.steps.tables import Tables

_TIME = re.compile(
    r"t|tick|step|(date)?time(step|stamp)?|date|period|round|hour|day|week|month|year"
)
_FEWEST_REPEATS = 20  # With fewer, rows may agree or differ by chance.


def require_no_steps(tables: Tables) -> None:
    """Look at the first rows of any column that is not read and is named like a time."""
    source, layout = tables.agents, tables.layout
    used = set(map(folded, layout.names))
    others = [name for name in source.header if name.strip() and folded(name) not in used]
    if not (times := [name for name in others if _is_time(name)]):
        return
    try:
        block = next(source.blocks([*others, *layout.episode, layout.action, layout.reward]))
    except InputError:  # A column that is not read may hold anything.
        return
    rows = pd.DataFrame({name: cells.distinct()[1] for name, cells in block.items()})

    def repeats(*names: str) -> int:
        return int(rows.duplicated([*layout.episode, *names]).sum())

    for time in times:
        if (shared := repeats(time)) < _FEWEST_REPEATS or rows[time].nunique() == 1:
            continue
        if repeats(time, layout.action, layout.reward) == shared:
            raise InputError(
                f"in {source.name}, all rows of one {time!r} share their action and reward; give "
                f"step={time!r}. If each row is a decision of its own, give cluster={time!r}."
            )
        for name in others:
            if not repeats(time, name) and 2 * repeats(name) >= len(rows):
                warn(
                    f"{source.name} has one row for each {name!r} and {time!r}, and each counts as "
                    f"a person of its own. To follow agents over time, give step={time!r} and "
                    f"agent={name!r}; otherwise say in cluster= which rows belong together.",
                    DataWarning,
                )
                return


def _is_time(name: str) -> bool:
    return any(map(_TIME.fullmatch, re.findall(r"[a-z]+", name.lower())))
