"""Joins a second table, with one row per step, to the steps of the agents' table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.text import folded
from mf_scale.tables.columns.numbers import parse_numbers, read_flags, require_numbers
from mf_scale.tables.formats.cells import row_count
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.dates import EPOCH, ISO_DATE
from mf_scale.tables.guessing.names import contradicts_row_order
from mf_scale.tables.names import not_found
from mf_scale.tables.steps.index import StepIndex
from mf_scale.tables.steps.tables import MESA_AGENT


@dataclass
class RowCursor:
    """Hands out context rows without keys, in order, to the populations of one or more `tables`.

    `frame_index` is the context's unnamed index, which the user may have meant as the steps.
    """

    tables: int
    frame_index: np.ndarray | None = None
    may_have_keys: bool = True
    rows: int = 0
    taken: int = 0


def wrong_row_count(name: str, rows: int, populations: int) -> InputError:
    return InputError(
        f"{name} has {rows:,} rows, but there are {populations:,} populations; give one row for "
        "each, or one for all."
    )


class StepTableJoin:
    """Records the columns of `steps` in an index that already holds the agents' steps."""

    def __init__(self, index: StepIndex, steps: Source) -> None:
        self._index, self._steps = index, steps
        self._agents, _, self._layout = index.tables
        self._keys = [name for name in index.names if steps.has(name)]
        # The table lacks these episode columns, so all their episodes share its rows.
        self.shared_by = tuple(
            n for n in self._layout.episode if n in index.names and not steps.has(n)
        )
        self.is_by_order = False

    def run(self, cursor: RowCursor | None) -> None:
        """Join by as many key columns as the table has. Only a prediction passes a `cursor`."""
        if cursor and not cursor.may_have_keys:
            self._keys = []
        index, steps, keys = self._index, self._steps, self._keys
        is_mesa = index.step is not None and self._agents.has(MESA_AGENT)
        for name in index.names:
            if name not in keys and not (is_mesa and name == index.step):
                steps.require_no_near_miss(name)
        if keys and keys == index.names:
            return self._by_all_keys()
        if cursor is None and index.step not in keys and (self.shared_by or not is_mesa):
            absent = self.shared_by[0] if is_mesa else str(index.step)
            raise not_found(absent, steps.header, steps.header_location)
        outcomes = [name for name in (self._layout.terminal, self._layout.action) if name]
        self._table = list(index.blocks(steps, keys, [*filter(steps.has, outcomes)]))
        found = [index.keys_of(block, keys) for block in self._table]
        rows = np.concatenate([np.empty((0, len(keys))), *found])
        if index.step in keys or (cursor and len(np.unique(rows, axis=0)) == len(rows)):
            return self._by_some_keys(rows)
        if cursor and not keys and (self.shared_by or cursor.tables > 1 or not is_mesa):
            return self._by_position(len(rows), cursor)
        if self.shared_by or not index.step:
            return self._by_some_keys(rows)
        return self._by_order(rows)

    def _by_all_keys(self) -> None:
        index, known, is_shared = self._index, len(self._index), False
        for block in index.blocks(self._steps, self._keys, []):
            is_shared |= bool(index.record(self._steps, block)[0].min() < known)
        if not is_shared:
            raise self._nothing_shared()

    def _by_some_keys(self, rows: np.ndarray) -> None:
        """Give each row to every step that has the same keys."""
        if self._index.step in self._keys:
            self._add_terminal_states(rows)
        known = self._index.keys[:, [self._index.names.index(name) for name in self._keys]]
        groups = _groups(np.concatenate([rows, known]))
        pairs = pd.merge(
            pd.DataFrame({"group": groups[: len(rows)], "row": np.arange(len(rows))}),
            pd.DataFrame({"group": groups[len(rows) :], "step": np.arange(len(known))}),
        ).sort_values("row", kind="stable")
        if pairs.empty:
            raise self._nothing_shared()
        self._record(pairs.row.to_numpy(), pairs.step.to_numpy())

    def _add_terminal_states(self, rows: np.ndarray) -> None:
        """Add a step without agents if the row after an episode's last agents is terminal."""
        index, is_flagged = self._index, self._terminal_flags(len(rows))
        if not is_flagged.any():
            return
        order = index.order()
        shared = [index.names.index(name) for name in self._keys[:-1]]
        for last in index.keys[order[np.diff(index.episodes(order), append=-1) != 0]]:
            is_later = (rows[:, :-1] == last[shared]).all(axis=1) & (rows[:, -1] > last[-1])
            time = rows[is_later, -1].min(initial=np.inf)
            if is_flagged[is_later & (rows[:, -1] == time)].any():
                index.add(np.append(last[:-1], time)[None])

    def _by_position(self, rows: int, cursor: RowCursor) -> None:
        index, order = self._index, self._index.order()
        own = np.arange(cursor.taken, cursor.taken + len(order))
        cursor.rows, cursor.taken = rows, cursor.taken + len(order)
        if cursor.taken > rows:
            return  # The caller reports this once it has counted all the populations.
        if index.step is not None:
            times, labels = index.times(order), cursor.frame_index
            if labels is not None and np.isin(times, labels).all() and (labels[own] != times).any():
                raise InputError(
                    f"the index of {self._steps.name} holds the steps in another order; name it "
                    f"{index.step!r} to match by it, or reset it to match by position."
                )
            if cursor.tables == 1 and cursor.may_have_keys:
                self._require_in_order(index.episodes(order), np.full(rows, np.nan))
        self._record(own, order)

    def _by_order(self, rows: np.ndarray) -> None:
        """Pair rows with steps in order, because Mesa's model variables have no step column."""
        index, order = self._index, self._index.order()
        groups = _groups(np.concatenate([rows, index.keys[order, :-1]]))
        episodes, count = groups[: len(rows)], groups.max() + 1
        is_flagged, steps = self._terminal_flags(len(rows)), np.full(len(rows), -1)
        own_rows, own_steps = _members(episodes, count), _members(groups[len(rows) :], count)
        is_unsure = False
        for own, members in zip(own_rows, own_steps, strict=True):
            known, times = order[members], index.times(order[members])
            if len(own) != len(known):
                every = self._require_died_out(own, times, is_flagged)
                after = np.append(index.keys[known[-1], :-1], times[-1] + every)
                known = np.append(known, index.add(after[None]))
                is_unsure |= times[0] != 0
            steps[own[: len(known)]] = known
        times = np.where(steps >= 0, index.times(steps), np.nan)
        self._require_in_order(episodes, times)
        if is_unsure:
            warn(
                f"{self._steps.name} has more rows than the agents have steps, so they are taken to "
                "have died out at the terminal flag. If instead the model began without agents, add "
                f"a model reporter named {index.step!r}.",
                DataWarning,
            )
        self.is_by_order = True
        self._record(np.flatnonzero(steps >= 0), steps[steps >= 0])

    def _require_in_order(self, episodes: np.ndarray, times: np.ndarray) -> None:
        """Refuse to pair rows by order if one of their columns shows another order."""
        table, layout = self._steps, self._layout
        known = (*layout.episode, layout.action, *layout.levers, layout.reward)
        known += (layout.terminal or layout.step, layout.propensity or layout.step)
        for name in table.header:
            values = None if folded(name) in map(folded, known) else _numbers_or_times(table, name)
            if values is None or len(values) != len(episodes):
                continue
            if contradicts_row_order(name, values, layout.step, episodes, times):
                raise InputError(
                    f"{table.name} has no column {layout.step!r}, so its rows would be paired with the "
                    f"steps in order, but column {name!r} counts them otherwise; rename it to "
                    f"{layout.step!r} if it holds the steps, or else add that column."
                )

    def _require_died_out(self, own: np.ndarray, times: np.ndarray, flags: np.ndarray) -> float:
        """Accept extra rows only if they follow the agents' last step. Return the step length."""
        distances = np.diff(times) if len(times) > 1 else np.ones(1)
        every = float(distances[0])
        if (
            0 < len(times) < len(own)
            and flags[own[len(times) - 1 : len(times) + 1]].any()
            and (distances == every).all()
            # A first row without an action was collected before the first step.
            and (times[0] == 0 or (times[0] == every and self._has_action()[own[0]]))
        ):
            return every
        hint = " If the agents die out, flag that step in terminal=." * (len(own) > len(times))
        raise InputError(
            f"{self._steps.name} has no column {self._index.step!r}, and its {len(own):,} rows do not "
            f"pair off with the agents' {len(times):,} steps of that episode; add a model reporter for "
            f"the step.{hint}"
        )

    def _terminal_flags(self, rows: int) -> np.ndarray:
        name = self._layout.terminal
        if name is None or not self._steps.has(name) or not rows:
            return np.zeros(rows, dtype=bool)
        return np.concatenate([read_flags(block[name]) == 1 for block in self._table])

    def _has_action(self) -> np.ndarray:
        layout = self._layout
        name = layout.action if self._steps.has(layout.action) else str(layout.terminal)
        return np.concatenate([block[name].is_given() for block in self._table])

    def _record(self, rows: np.ndarray, steps: np.ndarray) -> None:
        """Record each row at its step. `rows` are sorted, and count across all the blocks."""
        first = 0
        for block in self._table:
            own = slice(*np.searchsorted(rows, [first, first + row_count(block)]))
            for column in self._index.columns_in(self._steps) if own.stop > own.start else ():
                column.record(block[column.name].take(rows[own] - first), steps[own])
            first += row_count(block)

    def _nothing_shared(self) -> InputError:
        return InputError(
            f"{self._steps.name} shares no step with {self._agents.name}, which has "
            f"{self._index.describe(0)}; write episodes and steps alike in both."
        )


def _groups(keys: np.ndarray) -> np.ndarray:
    """Give equal rows the same number."""
    return np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)


def _members(groups: np.ndarray, count: int) -> list[np.ndarray]:
    ends = np.cumsum(np.bincount(groups, minlength=count))
    return np.split(np.argsort(groups, kind="stable"), ends[:-1])


def _numbers_or_times(table: Source, name: str) -> np.ndarray | None:
    parts = []
    try:
        for block in table.blocks([name]):
            cells = block[name].take(np.flatnonzero(block[name].is_given()))
            texts = cells.values.cast(pa.string()).to_pylist()
            if texts and all(map(ISO_DATE.match, texts)):
                times = pd.to_datetime(texts, format="ISO8601", utc=True)
                parts.append((times - EPOCH).total_seconds().to_numpy())
            else:
                numbers, is_word, _ = parse_numbers(cells)
                require_numbers(cells, numbers, is_word)
                parts.append(numbers)
    except ValueError:
        return None
    return np.concatenate(parts, dtype=np.float64) if parts else None
