"""A log in which every agent has its own action."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import as_numbers, require_finite, to_numpy
from mf_scale.data.labels import as_episodes, encode, warn_of_spellings
from mf_scale.data.outliers import far_rewards, screen_rewards
from mf_scale.data.populations import (
    Populations,
    as_populations,
    one_if_flat,
    read_agents,
    take_agents,
)
from mf_scale.data.propensities import require_borne_out, require_in_range
from mf_scale.data.report import Report
from mf_scale.data.weights import per_agent, shape_of
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import clip_offsets, spans
from mf_scale.storage import Tree
from mf_scale.storage.trees import digest

MOST_ACTIONS = 16
_AT_ONCE, _FINGERPRINTED = 2**20, 256


class AgentRows(NamedTuple):
    """Some agents' steps. States end with their step's context, and are NaN for one who left.

    `rewards` are NaN if only each step's total is known. A step's `weights` average one.
    In a log without next states, `next_states` are the `states`. `propensities` are NaN if they were
    not logged. `clusters` are codes, which are the rows' own numbers if none were given.
    """

    steps: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    weights: np.ndarray
    propensities: np.ndarray
    clusters: np.ndarray

    @property
    def stays(self) -> np.ndarray:
        return np.isfinite(self.next_states[:, 0])


class AgentTransitions:
    """n steps of a population in which each agent took its own action.

    Args:
        states: n populations, in any form that `Transitions` takes. A trial may be one (N, d)
            array or DataFrame.
        actions: a label for each agent, as an (n, N) array, a list of n arrays, or one flat array.
        rewards: a number for each agent, in the same forms, or else (n,) for the whole steps.
        next_states: the same agents in the same order, one step later. A row of NaN is one who left.
            Without them, each row is one decision with nothing after it, as in a trial.
        episodes: n labels that say which steps belong to one run.
        propensities: each agent's chance of the action that it got, in the forms of `actions`, or
            one number if all actions were equally likely.
        clusters: a label for each agent, shared by those who are not independent, as in a household.

    Attributes:
        report: for a result of `read_table`, what became of the table's rows; otherwise None.

    Example:
        >>> states = np.zeros((2, 3, 1))  # Two steps of three agents, with a reward for each step.
        >>> mf.AgentTransitions(states, [[0, 1, 1], [1, 0, 0]], [0.5, 0.2], states + 1)
        AgentTransitions(2 steps, 6 agent rows, d=1, actions=[0, 1])
        >>> ages = [[34], [71], [52]]  # A trial of three people.
        >>> mf.AgentTransitions(ages, ["letter", "none", "none"], [1, 0, 1])
        AgentTransitions(1 steps, 3 agent rows, d=1, actions=['letter', 'none'], no next states)
    """

    report: Report | None = None
    # Where a table has its farthest reward, by its place in `rewards` and its value.
    reward_sources: Mapping[tuple[int, float], str] = {}

    def __init__(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any = None,
        *,
        episodes: Any = None,
        propensities: Any = None,
        clusters: Any = None,
    ) -> None:
        states = _as_trial(states) if next_states is None else states
        self.states = before = as_populations("states", states)
        self.next_states = None if next_states is None else _paired(before, next_states)
        if before.allowed is not None:
            raise InputError(
                "masks apply only to an action for the whole population; leave allowed out."
            )
        before.require_finite_in_memory("states")
        self._mean_weights = before.mean_weights()
        self.actions = per_agent("actions", actions, before.sizes)
        self.labels = _labels_of(self.actions)
        if shape_of(rewards) != (len(before),):
            rewards = per_agent("rewards", rewards, before.sizes)
        self.rewards = to_numpy(as_numbers("rewards", rewards))
        require_finite("rewards", self.rewards)
        self.episodes = None
        if episodes is not None:
            labels, codes = as_episodes(episodes, len(before), "transition")
            self.episodes = labels[codes]
        self.propensities = self.clusters = None
        if clusters is not None:
            self.clusters = encode("clusters", per_agent("clusters", clusters, before.sizes))[1]
        if propensities is not None:
            if np.isscalar(propensities):
                propensities = np.full(len(self.actions), propensities)
            chances = per_agent("propensities", propensities, before.sizes)
            self.propensities = to_numpy(as_numbers("propensities", chances))
            require_in_range(self.propensities, False, "propensities[{}]".format)
            _require_plausible(self)

    def __len__(self) -> int:
        return len(self.states)

    def __repr__(self) -> str:
        ending = ", no next states" if self.next_states is None else ""
        return (
            f"AgentTransitions({len(self):,} steps, {len(self.actions):,} agent rows, "
            f"d={self.states.width}, actions={self.labels.tolist()}{ending})"
        )

    @property
    def has_agent_rewards(self) -> bool:
        return len(self.rewards) == len(self.actions)

    @property
    def has_propensities(self) -> bool:
        return self.propensities is not None

    def read(self, rows: slice | np.ndarray) -> AgentRows:
        steps, states, weights = read_states(self.states, rows)
        weights = weights / self._mean_weights[steps]
        if not np.isfinite(states).all():
            self.states.require_finite("states")
        labels = mapped.read(self.actions, rows).astype(self.labels.dtype)
        rewards, chances = np.full((2, len(steps)), np.nan)
        if self.has_agent_rewards:
            rewards = mapped.read(self.rewards, rows)
        if self.propensities is not None:
            chances = mapped.read(self.propensities, rows).astype(np.float64)
        clusters = _numbers(rows) if self.clusters is None else self.clusters[rows]
        after = states if self.next_states is None else read_states(self.next_states, rows)[1]
        if not np.isfinite(own := after[:, : self.states.width]).all():
            is_wrong = ~np.isfinite(own).all(axis=1) & ~np.isnan(own).all(axis=1)
            if is_wrong.any():
                raise InputError(
                    f"next_states[{steps[is_wrong.argmax()]}] has an agent with some cells NaN or "
                    "infinite; fill them in, or make the whole row NaN if the agent left."
                )
        actions = np.searchsorted(self.labels, labels)
        return AgentRows(steps, states, actions, rewards, after, weights, chances, clusters)

    def take(self, rows: np.ndarray) -> "AgentTransitions":
        """The log of some sorted agent rows, with the same `labels`. Steps left empty vanish."""
        part = copy(self)
        part.report, part.reward_sources = None, {}
        part.states, steps = take_agents(self.states, rows)
        if self.next_states is not None:
            part.next_states = take_agents(self.next_states, rows)[0]
        means = part.states.mean_weights()
        part._mean_weights = np.where(means > 0, means, 1)
        part.actions = mapped.read(self.actions, rows)
        part.rewards = mapped.read(self.rewards, rows if self.has_agent_rewards else steps)
        if self.episodes is not None:
            part.episodes = self.episodes[steps]
        if self.propensities is not None:
            part.propensities = mapped.read(self.propensities, rows)
        if self.clusters is not None:
            part.clusters = self.clusters[rows]
        return part

    def fingerprint(self) -> Tree:
        """What tells one log from another. The keys are worded for error messages."""
        few = np.linspace(0, len(self.actions) - 1, _FINGERPRINTED).astype(np.int64)
        rows = self.read(few)._replace(weights=read_states(self.states, few)[2])
        totals = None if self.has_agent_rewards else to_numpy(self.rewards)
        described = {"rows": self._given(rows), "sizes": self.states.sizes, "totals": totals}
        blocks = spans(len(self.actions), max(_AT_ONCE // self.states.width, 1))
        cells = {
            "agents": [digest({"rows": self._given(self.read(each))}) for each in blocks],
            "labels": list(map(str, self.labels)),
            "episodes": None if self.episodes is None else encode("episodes", self.episodes)[1],
        }
        return {
            "the data's length": len(self),
            "the data's agents": digest(described),
            "the data's cells": digest(cells),
        }

    def _given(self, rows: AgentRows) -> list[np.ndarray | None]:
        """The fields without stand-ins, so that a log's fingerprint depends only on what it has."""
        after = None if self.next_states is None else rows.next_states
        given = [rows.steps, rows.states, rows.actions, rows.rewards, after, rows.weights]
        optional = (self.propensities, rows.propensities), (self.clusters, rows.clusters)
        return given + [values for logged, values in optional if logged is not None]


def read_states(populations: Populations, rows: slice | np.ndarray) -> tuple[np.ndarray, ...]:
    """Some agents' populations, their states followed by any context, and their weights."""
    if isinstance(rows, slice):
        first, ends = clip_offsets(populations.offsets, rows)
        owners = np.arange(first, first + len(ends) - 1).repeat(np.diff(ends))
    else:
        owners = np.searchsorted(populations.offsets, rows, "right") - 1
    agents, weights = read_agents(populations, rows)
    states = to_numpy(agents)
    if populations.context is not None:
        states = np.column_stack([states, populations.context[owners]])
    return owners, states, np.ones(len(owners)) if weights is None else weights


def screen_agents(log: AgentTransitions) -> list[str]:
    """Refuses glitched rewards, and returns a warning's text for doubtful ones."""

    def locate(row: int) -> str:
        step = np.searchsorted(log.states.offsets, row, "right") - 1
        agent = f"step {step}, agent {row - log.states.offsets[step]},"
        where = agent if log.has_agent_rewards else f"step {row}"
        return log.reward_sources.get((row, float(log.rewards[row])), where)

    return screen_rewards(far_rewards(log.rewards), locate)


def _require_plausible(log: AgentTransitions) -> None:
    """Refuses propensities that the actions contradict, such as everyone's chance of treatment."""
    count = len(log.actions)
    rows = np.sort(np.random.default_rng(0).choice(count, min(count, _AT_ONCE), replace=False))
    sizes = np.bincount(rows if log.clusters is None else log.clusters[rows])
    draws = len(rows) ** 2 / np.square(sizes).sum()
    if log.next_states is not None:  # A step's agents may share a draw, and an agent may keep one.
        draws = min(draws, len(log), count / len(log))
    chances = mapped.read(log.propensities, rows).astype(np.float64)
    actions = np.searchsorted(log.labels, mapped.read(log.actions, rows).astype(log.labels.dtype))
    remedy = " If whole groups were assigned together, name them as clusters."
    require_borne_out(chances, actions, log.labels, draws, remedy)


def _numbers(rows: slice | np.ndarray) -> np.ndarray:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def _as_trial(states: Any) -> Any:
    try:
        return one_if_flat("states", states)
    except InputError as error:
        remedy = " mf.read_table takes a table with text." * hasattr(states, "columns")
        raise InputError(f"{error}{remedy}") from None


def _paired(before: Populations, given: Any) -> Populations:
    after = as_populations("next_states", given).aligned(before.names, "next_states")
    if not np.array_equal(before.offsets, after.offsets) or before.width != after.width:
        raise InputError(
            f"states is {before!r}, and next_states is {after!r} or is divided otherwise; give the "
            "same agents in the same order, with a row of NaN for one who left."
        )
    if before.context_names != after.context_names:
        raise InputError("states and next_states differ in their context; give it alike for both.")
    return after


def _labels_of(actions: np.ndarray) -> np.ndarray:
    labels = actions[:0]
    for rows in spans(len(actions), _AT_ONCE):
        found = encode("actions", actions, np.arange(rows.start, rows.stop))[0]
        labels = np.union1d(labels, found) if rows.start else found
        if len(labels) > MOST_ACTIONS:
            raise InputError(
                f"actions has over {MOST_ACTIONS} distinct labels, which is the limit for each agent's "
                "own action; round it to a few levels."
            )
    if labels.dtype.kind == "U":
        warn_of_spellings("actions", labels.tolist())
    return labels
