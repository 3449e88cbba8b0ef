"""The rows of a per-agent log that an evaluation uses, and which of them depend on each other."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mf_scale.coverage.behaviour import FOLDS, assign_folds
from mf_scale.data.agents import AgentTransitions
from mf_scale.data.populations import Populations
from mf_scale.errors import InputError
from mf_scale.runtime.sampling import pick_rows

_FEWEST_GROUPS, _FEWEST_EPISODES = 10, 5
_MOST_ROWS, _MOST_NUMBERS, _AT_ONCE = 2**20, 2**26, 2**20
_FEWEST_ROWS, _STEPS_TO_FOLD, _STRETCHES = 30, 30, 30


class AgentLog:
    """The `rows` are all of the log's, or a sample of a huge one. `numbers` are their places in it.

    Attributes:
        gamma: 0 if there are no next states.
        leaving: the reward per step of one who has left, or None to take leavers as like the others.
        masses, starts: each row's share of the log, and of the agents whose return is wanted.
    """

    def __init__(
        self, data: AgentTransitions, gamma: float, leaving: float | None, seed: int
    ) -> None:
        if (count := len(data.actions)) < _FEWEST_ROWS:
            raise InputError(f"data has {count} agent rows; give {_FEWEST_ROWS} or more.")
        self.data, self.labels, self.leaving, self.seed = data, data.labels, leaving, seed
        self.is_trial = data.next_states is None
        self.gamma = 0.0 if self.is_trial else gamma
        most = min(_MOST_ROWS // (2 if self.gamma else 1), _MOST_NUMBERS // data.states.width)
        self.numbers = np.sort(pick_rows(count, most, seed))
        self.rows = rows = data.read(self.numbers)
        if not data.has_agent_rewards:
            self.rows = rows._replace(rewards=np.asarray(data.rewards)[rows.steps])
        self.step = _codes(rows.steps)
        self.masses = rows.weights / rows.weights.sum()
        self.starts = self.masses if self.is_trial else self._starts()

    def __len__(self) -> int:
        return len(self.numbers)

    def _starts(self) -> np.ndarray:
        """Those of each episode's first step, or of all steps. Each step counts the same."""
        rows, episodes = self.rows, self.data.episodes
        weights = rows.weights / np.bincount(self.step, rows.weights).clip(min=1e-300)[self.step]
        if episodes is not None and len(firsts := np.unique(episodes, return_index=True)[1]) > 1:
            weights = weights * np.isin(rows.steps, firsts)
        return weights / weights.sum()

    @cached_property
    def taken(self) -> np.ndarray:
        """(n, A) with a one at each row's action."""
        return np.eye(len(self.labels))[self.rows.actions]

    @cached_property
    def clusters(self) -> np.ndarray:
        return _codes(self.rows.clusters)

    @cached_property
    def periods(self) -> list[np.ndarray]:
        """Ways to group rows that may share shocks: by step, and by episode or stretch of steps."""
        if (steps := self.step.max() + 1) < _FEWEST_GROUPS:
            return []
        if (episodes := self.data.episodes) is not None:
            codes = _codes(_codes(episodes)[self.rows.steps])
            if codes.max() + 1 >= _FEWEST_EPISODES:
                return [self.step, codes]
        return [self.step, self.step * min(_STRETCHES, steps) // steps]

    @cached_property
    def folds(self) -> np.ndarray:
        """Clusters stay whole. So do many steps, as a refit learns from them how agents interact."""
        by_step = self.data.clusters is None and self.step.max() + 1 >= _STEPS_TO_FOLD
        groups = self.periods[-1] if by_step else self.clusters
        if groups.max() + 1 < FOLDS:
            raise InputError(
                f"the log has only {groups.max() + 1} clusters, which gives no interval; give "
                f"{_FEWEST_GROUPS} or more, or leave clusters out if the agents are independent."
            )
        return assign_folds(groups, self.seed)

    def step_means(self, table: np.ndarray) -> np.ndarray:
        """(steps, k) from (n, k)."""
        firsts = np.flatnonzero(np.diff(self.step, prepend=-1))
        totals = np.add.reduceat(self.masses, firsts).clip(min=1e-300)
        return np.add.reduceat(table * self.masses[:, None], firsts) / totals[:, None]

    def populations(
        self, wanted: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> Iterator[tuple[Populations, np.ndarray, np.ndarray]]:
        """Blocks of the whole steps that hold the `wanted` rows, those rows, and their places there.

        With `weights` for the rows, agents count by those too, and each step keeps its total weight.
        """
        states, steps = self.data.states, self.rows.steps
        wanted = np.ones(len(self), bool) if wanted is None else wanted
        needed = np.unique(steps[wanted])
        for own in np.split(
            needed, np.flatnonzero(np.diff(states.offsets[needed] // _AT_ONCE)) + 1
        ):
            block, rows = states[own], np.flatnonzero(np.isin(steps, own))
            moves = block.offsets[:-1] - states.offsets[own]
            places = self.numbers[rows] + moves[own.searchsorted(steps[rows])]
            if weights is not None:
                block.weights = (
                    np.ones(len(block.values)) if block.weights is None else block.weights
                )
                before = block.mean_weights()
                block.weights[places] *= weights[rows]
                block.weights *= (before / block.mean_weights()).repeat(block.sizes)
            yield block, rows[wanted[rows]], places[wanted[rows]]


def _codes(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]
