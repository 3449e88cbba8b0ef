"""Joins a second table, with one row per step, to the steps of the agents' table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mf_scale.errors import InputError
from mf_scale.runtime.text import folded
from mf_scale.tables.columns.numbers import read_flags
from mf_scale.tables.columns.times import TimeParser
from mf_scale.tables.formats.cells import Block, row_count
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.names import contradicts_row_order
from mf_scale.tables.names import not_found
from mf_scale.tables.steps.index import StepIndex
from mf_scale.tables.steps.tables import MESA_AGENT
from mf_scale.tables.steps.values import StepColumn


def join_by_keys(index: StepIndex, table: Source, is_query: bool) -> bool:
    """Record the table's columns at the index's steps. Return whether they were paired by order."""
    keys, known = [name for name in index.names if table.has(name)], len(index)
    is_mesa = index.step is not None and index.tables.agents.has(MESA_AGENT)
    absent = [name for name in index.names if name not in keys]
    lacking = [name for name in absent if not (is_mesa and name == index.step)]
    for name in lacking:
        table.require_no_near_miss(name)
    if not absent:
        firsts = [index.record(table, block)[0].min() for block in index.blocks(table, keys, [])]
        if min(firsts, default=known) >= known:
            raise _nothing_shared(index, table)
        return False
    if index.step in absent and lacking and not is_query:
        raise not_found(lacking[-1], table.header, table.header_location)

    terminal = [*filter(table.has, filter(None, [index.tables.layout.terminal]))]
    blocks = list(index.blocks(table, keys, terminal))
    rows = np.concatenate([np.empty((0, len(keys))), *(index.keys_of(b, keys) for b in blocks)])
    flags = [read_flags(block[name]) == 1 for block in blocks for name in terminal]
    is_terminal = np.concatenate(flags) if flags else np.zeros(len(rows), bool)
    places = [index.names.index(name) for name in keys]
    is_per_episode = is_query and len(np.unique(rows, axis=0)) == len(rows)
    is_by_order = absent == [index.step] and not is_per_episode
    if is_by_order:
        pairs = _paired_by_order(index, table, rows, is_terminal)
    else:
        if index.step in keys and is_terminal.any():
            _add_terminal_states(index, rows, places[:-1], is_terminal)
        pairs = _paired_by_keys(rows, index.keys[:, places])
    if not len(pairs[0]):
        raise _nothing_shared(index, table)
    _record(blocks, index.columns_in(table), *pairs)
    return is_by_order


def join_by_position(table: Source, parts: Sequence[tuple[list[StepColumn], np.ndarray]]) -> int:
    """Give each step of the parts the next row, or all of them the only row. Count the rows."""
    blocks = list(table.blocks([column.name for column in parts[0][0]] or table.header[:1]))
    rows, count, first = sum(map(row_count, blocks)), sum(len(steps) for _, steps in parts), 0
    if rows not in (1, count):
        raise InputError(
            f"{table.name} has {rows:,} rows, but there are {count:,} populations; give one row for "
            "each, or one for all."
        )
    for columns, steps in parts:
        _record(blocks, columns, np.arange(first, first := first + len(steps)) % rows, steps)
    return rows


def require_in_order(index: StepIndex, table: Source, episodes: np.ndarray) -> None:
    """Refuse to pair rows by order if one of their columns shows another order."""
    layout = index.tables.layout
    outcomes = layout.action, *layout.levers, layout.reward, layout.terminal, layout.propensity
    known = {folded(name) for name in (*layout.episode, *outcomes) if name}
    for name in (name for name in table.header if folded(name) not in known):
        read = TimeParser(name, [table], None)
        try:
            values = np.concatenate([read(block[name]) for block in table.blocks([name])])
        except InputError:
            continue
        if len(values) == len(episodes) and contradicts_row_order(
            name, values, layout.step, episodes
        ):
            raise InputError(
                f"{table.name} has no column {layout.step!r}, so its rows would be paired with the "
                f"steps in order, but column {name!r} counts them otherwise; rename it to "
                f"{layout.step!r} if it holds the steps, or else add that column."
            )


def _paired_by_keys(rows: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each row to every step that has the same keys."""
    own, theirs = (pd.DataFrame(keys).reset_index() for keys in (rows, steps))
    pairs = own.merge(theirs, on=[*range(rows.shape[1])]).sort_values("index_x", kind="stable")
    return pairs.index_x.to_numpy(), pairs.index_y.to_numpy()


def _add_terminal_states(
    index: StepIndex, rows: np.ndarray, shared: list[int], is_terminal: np.ndarray
) -> None:
    """Add a step without agents if the row after an episode's last agents is terminal."""
    order = index.order()
    for last in index.keys[order[np.diff(index.episodes(order), append=-1) != 0]]:
        is_later = (rows[:, :-1] == last[shared]).all(axis=1) & (rows[:, -1] > last[-1])
        time = rows[is_later, -1].min(initial=np.inf)
        if is_terminal[is_later & (rows[:, -1] == time)].any():
            index.add(np.append(last[:-1], time)[None])


def _paired_by_order(
    index: StepIndex, table: Source, rows: np.ndarray, is_terminal: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each episode's rows with its steps, as Mesa's model variables have no step column."""
    order, steps = index.order(), np.full(len(rows), -1)
    keys = np.concatenate([rows, index.keys[order, :-1]])
    episodes = np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)
    for members in pd.Series(episodes).groupby(episodes).indices.values():
        own, known = members[members < len(rows)], order[members[members >= len(rows)] - len(rows)]
        if (count := len(known)) != len(own):
            times = index.times(known)
            # Otherwise the spare rows may be the first ones, from before there were agents.
            is_from_start = count > 0 and times[0] == 0 and not np.diff(times, 2).any()
            if not (
                is_from_start and count < len(own) and is_terminal[own[count - 1 : count + 1]].any()
            ):
                raise InputError(
                    f"{table.name} has no column {index.step!r}, and its {len(own):,} rows do not pair "
                    f"off with the agents' {count:,} steps of that episode; add a model reporter for the "
                    "step. If the agents die out, flag that step in terminal=, and log from step 0."
                )
            after = times[-1] + (times[1] if count > 1 else 1)
            known = np.append(known, index.add(np.append(index.keys[known[-1], :-1], after)[None]))
        steps[own[: len(known)]] = known
    require_in_order(index, table, episodes[: len(rows)])
    return np.flatnonzero(steps >= 0), steps[steps >= 0]


def _record(
    blocks: list[Block], columns: list[StepColumn], rows: np.ndarray, steps: np.ndarray
) -> None:
    """Record each row at its step. `rows` are sorted, and count across all the blocks."""
    first = 0
    for block in blocks:
        own = slice(*np.searchsorted(rows, [first, first + row_count(block)]))
        for column in columns if own.stop > own.start else ():
            column.record(block[column.name].take(rows[own] - first), steps[own])
        first += row_count(block)


def _nothing_shared(index: StepIndex, table: Source) -> InputError:
    return InputError(
        f"{table.name} shares no step with {index.tables.agents.name}, which has "
        f"{index.describe(0)}; write episodes and steps alike in both."
    )
