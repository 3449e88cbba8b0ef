"""Decides which steps begin a transition, by the rules of `Transitions.from_trajectories`."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from mf_scale.data.propensities import require_in_range
from mf_scale.errors import InputError
from mf_scale.tables.guessing.dates import DAY
from mf_scale.tables.steps.index import StepIndex
from mf_scale.tables.steps.scan import Scan
from mf_scale.tables.steps.spacing import consecutive, in_words, length_of, period_of_bursts
from mf_scale.tables.steps.values import NO_ROW, StepColumn, values_at


class LeftOut(Enum):
    """Why a step begins no transition. The report shows the first reason that applies."""

    TERMINAL_STATE = "a terminal state"
    NO_AGENTS = "without agents"
    EPISODE_END = "the last of its episode"
    GAP = "followed by a gap"
    NO_NEXT_AGENTS = "followed by a step without agents"
    NO_REWARDS = "the last of its episode, and without rewards"


class Outcome(NamedTuple):
    """Each step's action, reward or terminal flag. A late column is read from the next step."""

    column: StepColumn
    values: np.ndarray
    is_late: bool


class Timeline:
    """The steps of a scan in sorted order. `kept` lists those that begin a transition."""

    def __init__(
        self, scan: Scan, levers: list[StepColumn], reward: StepColumn, terminal: StepColumn | None
    ) -> None:
        """`levers` are the action's columns, of which a plain action has one."""
        self._has_next, self.every = are_followed(scan, scan.layout.every)
        index, order = self._index, self._order = scan.index, scan.order
        self.episode, self.has_agents = index.episodes(order), index.sizes[order] > 0
        self._is_last = np.append(np.diff(self.episode) > 0, True)
        if not (scan.layout.every or scan.layout.agent or (self._has_next | self._is_last).all()):
            self._require_no_bursts(values_at(levers, order))
        late = scan.layout.late
        *self.levers, self.reward = (self._outcome(c, c.name in late) for c in (*levers, reward))
        self.action = self.levers[0]
        flag = self._outcome(terminal, terminal.name in late) if terminal else None
        is_final, self.terminal = self._ends(flag, scan.is_paired_by_order)
        self.continues = self._of_next(self.has_agents, False)
        is_kept = self.has_agents & ~is_final & (self.continues | self.terminal)
        for lever in self.levers:
            self._require_given("action", lever, is_kept)
        self._require_given("reward", self.reward, is_kept)
        self._is_kept, self.kept = is_kept, np.flatnonzero(is_kept)
        reasons = {
            LeftOut.TERMINAL_STATE: is_final,
            LeftOut.NO_AGENTS: ~self.has_agents,
            LeftOut.EPISODE_END: self._is_last,
            LeftOut.GAP: ~self._has_next,
            LeftOut.NO_NEXT_AGENTS: ~self.continues,
        }
        left, self.left_out = ~is_kept, {}
        for reason, applies in reasons.items():
            if (steps := np.flatnonzero(left & applies)).size:
                self.left_out[reason] = steps
            left &= ~applies

    def describe(self, k: int | np.integer) -> str:
        return self._index.describe(self._order[k])

    def propensities(self, column: StepColumn, are_dense: bool) -> np.ndarray:
        """Those of the kept steps, from the rows of their actions."""
        self._require_given("propensity", self._outcome(column, self.action.is_late), self._is_kept)
        steps = self._order[self.kept + self.action.is_late]
        require_in_range(
            column.values[steps],
            are_dense,
            lambda k: f"{column.locate(steps[k])}, column {column.name!r}: the propensity",
        )
        return column.values[steps]

    def _require_no_bursts(self, actions: np.ndarray) -> None:
        """Meters that report seconds apart would otherwise give steps of a second."""
        distances = _distances(self._index, self._order)
        has_changed = (abs(np.roll(actions, -1, axis=0) - actions) > 0).any(axis=1)
        if period := period_of_bursts(distances, length_of(self.every), has_changed):
            k = self._has_next.argmax()
            long = f"{period:f}s" if isinstance(self.every, str) else period
            raise InputError(
                f"{self.describe(k)} and {self.describe(k + 1)} may be one step or two, as the steps "
                f"come in bursts about {in_words(long)} apart; say with every= how far apart "
                "consecutive steps are."
            )

    def _of_next(self, values: np.ndarray, otherwise: float) -> np.ndarray:
        return np.where(self._has_next, np.roll(values, -1), otherwise)

    def _outcome(self, column: StepColumn, is_late: bool) -> Outcome:
        values = column.values[self._order]
        return Outcome(column, self._of_next(values, np.nan) if is_late else values, is_late)

    def _ends(self, flag: Outcome | None, may_die_out: bool) -> tuple[np.ndarray, np.ndarray]:
        """Flag the steps that are terminal states, and those whose transition is terminal."""
        lacks_action, reward = np.isnan(self.action.values), self.reward
        flagged = np.zeros_like(lacks_action) if flag is None else flag.values == 1
        if flag is not None and flag.is_late:
            return flag.column.values[self._order] == 1, flagged
        is_final = flagged & (lacks_action | (np.isnan(reward.values) & ~self._has_next))
        is_final |= flagged & ~self.has_agents & may_die_out
        if (unearned := is_final & lacks_action & (np.nan_to_num(reward.values) != 0)).any():
            raise reward.column.error(
                self._order[unearned.argmax() + reward.is_late],
                "this terminal step has a reward but no action; move the reward to the row of the "
                "action that earned it, or name the column in late=.",
            )
        return is_final, flagged | self._of_next(is_final, False)

    def _require_given(self, what: str, outcome: Outcome, is_kept: np.ndarray) -> None:
        if not (is_missing := is_kept & np.isnan(outcome.values)).any():
            return
        k, column = is_missing.argmax(), outcome.column
        step = self._order[k + (outcome.is_late and self._has_next[k])]
        if column.row_ids[step] == NO_ROW:
            raise InputError(
                f"{column.source.name} has no row for {self._index.describe(step)}, so the {what} "
                f"in column {column.name!r} is missing in mid-episode; add that row."
            )
        remedy = "fill it in, or remove that step's rows to leave a gap"
        if self._is_last[k - 1] and not outcome.is_late and what != "propensity":
            remedy += f". If the log holds each {what} one row late, name the column in late="
        raise column.error(
            step, f"the {what} of {self.describe(k)} is missing in mid-episode; {remedy}."
        )


def are_followed(scan: Scan, every: str | float | None) -> tuple[np.ndarray, str | float]:
    """Flag the sorted steps whose next is one step later. `every` is found if it is not given.

    Steps without agents leave `scan.order` if they do not fit between the others.
    """
    index, order = scan.index, scan.order
    distances = _distances(index, order)

    def pair(k: int) -> str:
        return f"{index.describe(order[k])} and {index.describe(order[k + 1])}"

    try:
        has_next, every = consecutive(distances, every, index.time_parser.has_times, pair)
    except InputError:
        if scan.drop_idle_steps():
            return are_followed(scan, every)
        raise
    if index.time_parser.lacks_dates and not index.has_dated_episodes:
        _require_within_a_day(scan, np.flatnonzero(np.isnan(distances)), distances[has_next])
    return has_next, every


def _distances(index: StepIndex, order: np.ndarray) -> np.ndarray:
    """Return the time from each sorted step to the next of its episode, or NaN."""
    is_last = np.append(np.diff(index.episodes(order)) > 0, True)
    return np.where(is_last, np.nan, np.diff(index.times(order), append=np.nan))


def _require_within_a_day(scan: Scan, last: np.ndarray, one_step: np.ndarray) -> None:
    """Refuse times of day that wrap around midnight, because the first step is then unclear."""
    times, first = scan.index.times(scan.order), np.append(0, last[:-1] + 1)
    overnight = times[first] + DAY - times[last]
    if (meets := (last > first) & (overnight < 1.5 * one_step.max(initial=0))).any():
        ends = scan.order[[first[meets.argmax()], last[meets.argmax()]]]
        earliest, latest = map(scan.index.describe, ends)
        raise InputError(
            f"{earliest} may come before or after {latest}, as times of day do not show whether "
            "an episode runs over midnight; write steps like 2024-03-01 14:30, or name a column "
            "of dates in episode=."
        )
