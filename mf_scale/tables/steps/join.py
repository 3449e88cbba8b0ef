"""Which rows of a table of steps belong to which of the agents' steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mf_scale.data.schema import Layout
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.tables import names
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.counters import require_rows_in_order
from mf_scale.tables.steps.index import Block, Ledger

MESA_AGENT = "AgentID"

# The blocks of the table of steps, with these key columns and others.
Blocks = Callable[[Sequence[str], Sequence[str]], Iterable[tuple[int, Block]]]


@dataclass
class Queue:
    """At prediction, rows without keys go to the populations of the `tables` in turn.

    `index` is a frame's own unnamed index, which might have been meant as the steps.
    """

    tables: int
    index: np.ndarray | None = None
    may_have_keys: bool = True
    rows: int = 0
    taken: int = 0

    def require_used_up(self, name: str) -> None:
        if self.rows != self.taken:
            raise wrong_row_count(name, self.rows, self.taken)


def wrong_row_count(name: str, rows: int, populations: int) -> InputError:
    return InputError(
        f"{name} has {rows:,} rows, but there are {populations:,} populations; give one row for "
        "each, or one for all."
    )


class Pairing:
    """Records the facts of `steps` in a ledger that already has the agents' steps.

    Attributes:
        is_by_order: whether the rows were taken to follow each episode's steps.
        shared_by: the episode columns that the table lacks, so that it serves all their values.
    """

    def __init__(
        self, ledger: Ledger, agents: Source, steps: Source, layout: Layout, blocks: Blocks
    ) -> None:
        self._ledger, self._agents, self._steps = ledger, agents, steps
        self._layout, self._blocks = layout, blocks
        self._keys = [name for name in ledger.names if steps.has(name)]
        self.shared_by = [name for name in ledger.episode_names if name not in self._keys]
        self.is_by_order = False
        self._table: list[tuple[int, Block]] = []

    def enter(self, queue: Queue | None) -> None:
        if queue and not queue.may_have_keys:
            self._keys = []
        ledger, steps, keys = self._ledger, self._steps, self._keys
        is_mesa = ledger.step is not None and self._agents.has(MESA_AGENT)
        for name in ledger.names:
            if name not in keys and not (is_mesa and name == ledger.step):
                steps.require_no_near_miss(name, self._layout.names)
        if keys and keys == ledger.names:
            return self._by_all_keys()
        if queue is None and ledger.step not in keys and (self.shared_by or not is_mesa):
            absent = self.shared_by[0] if is_mesa else str(ledger.step)
            raise names.not_found(absent, steps.header, steps.header_place)
        outcomes = [name for name in (self._layout.terminal, self._layout.action) if name]
        self._table = list(self._blocks(keys, [*filter(steps.has, outcomes)]))
        found = [ledger.keys_of(block, keys) for _, block in self._table]
        rows = np.concatenate([np.empty((0, len(keys))), *found])
        if ledger.step in keys or (queue and len(np.unique(rows, axis=0)) == len(rows)):
            return self._by_some_keys(rows)
        if queue and not keys and (self.shared_by or queue.tables > 1 or not is_mesa):
            return self._in_turn(len(rows), queue)
        return (
            self._by_some_keys(rows) if self.shared_by or not ledger.step else self._by_order(rows)
        )

    def _by_all_keys(self) -> None:
        ledger, known, is_shared = self._ledger, len(self._ledger), False
        for origin, block in self._blocks(self._keys, []):
            is_shared |= bool(ledger.enter(self._steps, origin, block)[0].min() < known)
        if not is_shared:
            raise self._nothing_shared()

    def _by_some_keys(self, rows: np.ndarray) -> None:
        """A row serves every step that has its keys."""
        if self._ledger.step in self._keys:
            self._add_terminal_states(rows)
        known = self._ledger.keys[:, [self._ledger.names.index(name) for name in self._keys]]
        groups = _groups(np.concatenate([rows, known]))
        pairs = pd.merge(
            pd.DataFrame({"group": groups[: len(rows)], "row": np.arange(len(rows))}),
            pd.DataFrame({"group": groups[len(rows) :], "step": np.arange(len(known))}),
        ).sort_values("row", kind="stable")
        if pairs.empty:
            raise self._nothing_shared()
        self._record(pairs.row.to_numpy(), pairs.step.to_numpy())

    def _add_terminal_states(self, rows: np.ndarray) -> None:
        """A flagged row that comes next after an episode's agents needs none of its own."""
        ledger, is_flagged = self._ledger, self._terminal_flags(len(rows))
        if not is_flagged.any():
            return
        order = ledger.order()
        places = [ledger.names.index(name) for name in self._keys[:-1]]
        for last in ledger.keys[order[np.diff(ledger.episodes(order), append=-1) != 0]]:
            is_later = (rows[:, :-1] == last[places]).all(axis=1) & (rows[:, -1] > last[-1])
            time = rows[is_later, -1].min(initial=np.inf)
            if is_flagged[is_later & (rows[:, -1] == time)].any():
                ledger.add(np.append(last[:-1], time)[None])

    def _in_turn(self, rows: int, queue: Queue) -> None:
        ledger, order = self._ledger, self._ledger.order()
        own = np.arange(queue.taken, queue.taken + len(order))
        queue.rows, queue.taken = rows, queue.taken + len(order)
        if queue.taken > rows:
            return  # The queue complains once it knows how many populations there are.
        if ledger.step is not None:
            times, index = ledger.times(order), queue.index
            if index is not None and np.isin(times, index).all() and (index[own] != times).any():
                raise InputError(
                    f"the index of {self._steps.name} holds the steps in another order; name it "
                    f"{ledger.step!r} to match by it, or reset it to match by position."
                )
            if queue.tables == 1 and queue.may_have_keys:
                episodes = ledger.episodes(order)
                require_rows_in_order(self._steps, self._layout, episodes, np.full(rows, np.nan))
        self._record(own, order)

    def _by_order(self, rows: np.ndarray) -> None:
        """Mesa's frame of model variables has a row per step, but does not say which."""
        ledger, order = self._ledger, self._ledger.order()
        groups = _groups(np.concatenate([rows, ledger.keys[order, :-1]]))
        episodes, count = groups[: len(rows)], groups.max() + 1
        is_flagged, steps = self._terminal_flags(len(rows)), np.full(len(rows), -1)
        doubts = 0
        for own, places in zip(
            _members(episodes, count), _members(groups[len(rows) :], count), strict=True
        ):
            known, times = order[places], ledger.times(order[places])
            if len(own) != len(known):
                every = self._require_died_out(own, times, is_flagged)
                after = np.append(ledger.keys[known[-1], :-1], times[-1] + every)
                known, doubts = np.append(known, ledger.add(after[None])), doubts + (times[0] != 0)
            steps[own[: len(known)]] = known
        times = np.where(steps >= 0, ledger.times(steps), np.nan)
        require_rows_in_order(self._steps, self._layout, episodes, times)
        if doubts:
            warn(
                f"{self._steps.name} has more rows than the agents have steps, so they are taken to "
                "have died out at the terminal flag. If instead the model began without agents, add "
                f"a model reporter named {ledger.step!r}.",
                DataWarning,
            )
        self.is_by_order = True
        self._record(np.flatnonzero(steps >= 0), steps[steps >= 0])

    def _require_died_out(
        self, own: np.ndarray, times: np.ndarray, is_flagged: np.ndarray
    ) -> float:
        """Rows to spare must belong after the agents' steps. Returns the distance between those."""
        distances = np.diff(times) if len(times) > 1 else np.ones(1)
        every = float(distances[0])
        if (
            0 < len(times) < len(own)
            and is_flagged[own[len(times) - 1 : len(times) + 1]].any()
            and (distances == every).all()
            # A first row without an action was collected before the first step.
            and (times[0] == 0 or (times[0] == every and self._has_action()[own[0]]))
        ):
            return every
        hint = " If the agents die out, flag that step in terminal=." * (len(own) > len(times))
        raise InputError(
            f"{self._steps.name} has no column {self._ledger.step!r}, and its {len(own):,} rows do not "
            f"pair off with the agents' {len(times):,} steps of that episode; add a model reporter for "
            f"the step.{hint}"
        )

    def _terminal_flags(self, rows: int) -> np.ndarray:
        name = self._layout.terminal
        if name is None or not self._steps.has(name) or not rows:
            return np.zeros(rows, dtype=bool)
        return np.concatenate([block[name].flags() == 1 for _, block in self._table])

    def _has_action(self) -> np.ndarray:
        name = (
            self._layout.action if self._steps.has(self._layout.action) else self._layout.terminal
        )
        return np.concatenate([block[str(name)].is_given() for _, block in self._table])

    def _record(self, rows: np.ndarray, steps: np.ndarray) -> None:
        """`rows` rise, and count through all the blocks."""
        first = 0
        for origin, block in self._table:
            size = len(next(iter(block.values())))
            own = slice(*np.searchsorted(rows, [first, first + size]))
            for fact in self._ledger.facts_in(self._steps) if own.stop > own.start else ():
                cells = block[fact.name].take(rows[own] - first)
                fact.record(cells, origin, steps[own], np.ones(len(cells)))
            first += size

    def _nothing_shared(self) -> InputError:
        return InputError(
            f"{self._steps.name} shares no step with {self._agents.name}, which has "
            f"{self._ledger.describe(0)}; write episodes and steps alike in both."
        )


def _groups(keys: np.ndarray) -> np.ndarray:
    """One number for equal rows."""
    if not keys.shape[1]:
        return np.zeros(len(keys), np.int64)
    return np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)


def _members(groups: np.ndarray, count: int) -> list[np.ndarray]:
    ends = np.cumsum(np.bincount(groups, minlength=count))
    return np.split(np.argsort(groups, kind="stable"), ends[:-1])
