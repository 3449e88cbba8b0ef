"""Joining consecutive steps into transitions."""

from dataclasses import dataclass

import numpy as np

from mf_scale.data.schema import Layout
from mf_scale.errors import InputError
from mf_scale.tables.columns.times import DAY
from mf_scale.tables.steps.index import Ledger
from mf_scale.tables.steps.spacing import consecutive
from mf_scale.tables.steps.values import NOWHERE, Fact

EPISODE_END = "the last of its episode"
GAP = "followed by a gap"
NO_AGENTS = "without agents"
NO_NEXT_AGENTS = "followed by a step without agents"
TERMINAL_STATE = "a terminal state"


@dataclass(frozen=True, eq=False)
class Outcome:
    """What followed each step: a fact's values, moved up a row if they were logged late."""

    fact: Fact
    values: np.ndarray
    is_late: bool


class Timeline:
    """The ledger's steps in `order`. Every array here has one entry for each of them."""

    def __init__(self, ledger: Ledger, order: np.ndarray, layout: Layout) -> None:
        self._ledger, self._order, self._layout = ledger, order, layout
        self.episode, self.has_agents = ledger.episodes(order), ledger.sizes[order] > 0
        self._is_last = np.append(np.diff(self.episode) > 0, True)
        distances = np.where(self._is_last, np.nan, np.diff(ledger.times(order), append=np.nan))
        self._has_next, self.every = consecutive(
            distances, layout.every, ledger.clock.tells_time, self._pair
        )
        if ledger.clock.lacks_dates and not ledger.has_dated_episodes:
            self._require_within_a_day(distances[self._has_next])

    def outcome(self, fact: Fact) -> Outcome:
        values, is_late = fact.values[self._order], fact.name in self._layout.late
        return Outcome(fact, self._of_next(values, np.nan) if is_late else values, is_late)

    def join(
        self, action: Outcome, reward: Outcome, terminal: Outcome | None, may_die_out: bool
    ) -> None:
        """Sets `is_kept`, `goes_on`, `terminal` and `left_out`. See `from_trajectories` for the rules."""
        lacks_action, lacks_reward = np.isnan(action.values), np.isnan(reward.values)
        flagged = np.zeros_like(lacks_action) if terminal is None else terminal.values == 1
        is_final = flagged & (lacks_action | (lacks_reward & ~self._has_next))
        is_final |= flagged & ~self.has_agents & may_die_out
        if terminal is not None and terminal.is_late:
            is_final, self.terminal = terminal.fact.values[self._order] == 1, flagged
        else:
            self.terminal = flagged | self._of_next(is_final, False)
            self._require_earned(is_final & lacks_action, reward)
        self.goes_on = self._of_next(self.has_agents, False)
        self.is_kept = self.has_agents & ~is_final & (self.goes_on | self.terminal)
        for what, outcome in (("action", action), ("reward", reward)):
            self._require_given(what, outcome)
        reasons = {
            TERMINAL_STATE: is_final,
            NO_AGENTS: ~self.has_agents,
            EPISODE_END: self._is_last,
            GAP: ~self._has_next,
            NO_NEXT_AGENTS: ~self.goes_on,
        }
        left, self.left_out = ~self.is_kept, {}
        for reason, applies in reasons.items():
            if (steps := np.flatnonzero(left & applies)).size:
                self.left_out[reason] = steps
            left &= ~applies

    def describe(self, index: int | np.integer) -> str:
        return self._ledger.describe(self._order[index])

    def _pair(self, index: int) -> str:
        return f"{self.describe(index)} and {self.describe(index + 1)}"

    def _of_next(self, values: np.ndarray, otherwise: float) -> np.ndarray:
        return np.where(self._has_next, np.roll(values, -1), otherwise)

    def _require_within_a_day(self, one_step: np.ndarray) -> None:
        """Times of day that meet at midnight do not show where their episode begins."""
        times, last = self._ledger.times(self._order), np.flatnonzero(self._is_last)
        first = np.append(0, last[:-1] + 1)
        overnight = times[first] + DAY - times[last]
        if (meets := (last > first) & (overnight < 1.5 * one_step.max(initial=0))).any():
            earliest, latest = (self.describe(ends[meets.argmax()]) for ends in (first, last))
            raise InputError(
                f"{earliest} may come before or after {latest}, as times of day do not show whether "
                "an episode runs over midnight; write steps like 2024-03-01 14:30, or name a column "
                "of dates in episode=."
            )

    def _require_earned(self, lacks_action: np.ndarray, reward: Outcome) -> None:
        if (unearned := lacks_action & (np.nan_to_num(reward.values) != 0)).any():
            raise reward.fact.error(
                self._order[unearned.argmax() + reward.is_late],
                "this terminal step has a reward but no action; move the reward to the row of the "
                "action that earned it, or name the column in late=.",
            )

    def _require_given(self, what: str, outcome: Outcome) -> None:
        if not (is_missing := self.is_kept & np.isnan(outcome.values)).any():
            return
        index, fact = is_missing.argmax(), outcome.fact
        step = self._order[index + (outcome.is_late and self._has_next[index])]
        if fact.places[step] == NOWHERE:
            raise InputError(
                f"{fact.source.name} has no row for {self._ledger.describe(step)}, so the {what} "
                f"in column {fact.name!r} is missing in mid-episode; add that row."
            )
        remedy = "fill it in, or remove that step's rows to leave a gap"
        if self._is_last[index - 1] and not outcome.is_late:
            remedy += f". If the log holds each {what} one row late, name the column in late="
        raise fact.error(
            step, f"the {what} of {self.describe(index)} is missing in mid-episode; {remedy}."
        )
