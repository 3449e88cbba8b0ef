"""A log in which every agent has its own action."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import as_numbers, require_finite, to_numpy
from mf_scale.data.labels import as_episodes, encode, warn_of_spellings
from mf_scale.data.outliers import far_rewards, screen_rewards
from mf_scale.data.populations import Populations, as_populations, read_agents
from mf_scale.data.report import Report
from mf_scale.data.weights import per_agent, shape_of
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.storage import Tree
from mf_scale.storage.trees import digest

MOST_ACTIONS = 16
_AT_ONCE, _FINGERPRINTED = 2**20, 256


class AgentRows(NamedTuple):
    """Some agents' steps. States end with their step's context, and are NaN for one who left.

    `rewards` are NaN if only each step's total is known. A step's `weights` average one.
    """

    steps: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    weights: np.ndarray

    @property
    def stays(self) -> np.ndarray:
        return np.isfinite(self.next_states).all(axis=1)


class AgentTransitions:
    """n steps of a population in which each agent took its own action.

    Args:
        states: n populations, in any form that `Transitions` takes.
        actions: a label for each agent, as an (n, N) array, a list of n arrays, or one flat array.
        rewards: a number for each agent, in the same forms, or else (n,) for the whole steps.
        next_states: the same agents in the same order, one step later. A row of NaN is one who left.
        episodes: n labels that say which steps belong to one run.

    Attributes:
        report: for a result of `read_table`, what became of the table's rows; otherwise None.

    Example:
        >>> states = np.zeros((2, 3, 1))  # Two steps of three agents, with a reward for each step.
        >>> mf.AgentTransitions(states, [[0, 1, 1], [1, 0, 0]], [0.5, 0.2], states + 1)
        AgentTransitions(2 steps, 6 agent rows, d=1, actions=[0, 1])
    """

    report: Report | None = None
    # Where a table has its farthest reward, by its place in `rewards` and its value.
    reward_sources: Mapping[tuple[int, float], str] = {}

    def __init__(
        self, states: Any, actions: Any, rewards: Any, next_states: Any, *, episodes: Any = None
    ) -> None:
        self.states = before = as_populations("states", states)
        after = as_populations("next_states", next_states)
        self.next_states = after = after.aligned(before.names, "next_states")
        _require_paired(before, after)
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

    def __len__(self) -> int:
        return len(self.states)

    def __repr__(self) -> str:
        return (
            f"AgentTransitions({len(self):,} steps, {len(self.actions):,} agent rows, "
            f"d={self.states.width}, actions={self.labels.tolist()})"
        )

    @property
    def has_agent_rewards(self) -> bool:
        return len(self.rewards) == len(self.actions)

    def read(self, rows: slice | np.ndarray) -> AgentRows:
        steps, states, weights = read_states(self.states, rows)
        weights = weights / self._mean_weights[steps]
        if not np.isfinite(states).all():
            self.states.require_finite("states")
        labels = mapped.read(self.actions, rows).astype(self.labels.dtype)
        rewards = np.full(len(steps), np.nan)
        if self.has_agent_rewards:
            rewards = mapped.read(self.rewards, rows)
        after = read_states(self.next_states, rows)[1]
        if not np.isfinite(own := after[:, : self.states.width]).all():
            is_wrong = ~np.isfinite(own).all(axis=1) & ~np.isnan(own).all(axis=1)
            if is_wrong.any():
                raise InputError(
                    f"next_states[{steps[is_wrong.argmax()]}] has an agent with some cells NaN or "
                    "infinite; fill them in, or make the whole row NaN if the agent left."
                )
        actions = np.searchsorted(self.labels, labels)
        return AgentRows(steps, states, actions, rewards, after, weights)

    def fingerprint(self) -> Tree:
        """What tells one log from another. The keys are worded for error messages."""
        few = np.linspace(0, len(self.actions) - 1, _FINGERPRINTED).astype(np.int64)
        rows = self.read(few)._replace(weights=read_states(self.states, few)[2])
        totals = None if self.has_agent_rewards else to_numpy(self.rewards)
        described = {"rows": list(rows), "sizes": self.states.sizes, "totals": totals}
        blocks = spans(len(self.actions), max(_AT_ONCE // self.states.width, 1))
        cells = {
            "agents": [digest({"rows": list(self.read(each))}) for each in blocks],
            "labels": list(map(str, self.labels)),
            "episodes": None if self.episodes is None else encode("episodes", self.episodes)[1],
        }
        return {
            "the data's length": len(self),
            "the data's agents": digest(described),
            "the data's cells": digest(cells),
        }


def read_states(populations: Populations, rows: slice | np.ndarray) -> tuple[np.ndarray, ...]:
    """Some agents' populations, their states followed by any context, and their weights."""
    numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    owners = np.searchsorted(populations.offsets, numbers, "right") - 1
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


def _require_paired(before: Populations, after: Populations) -> None:
    if not np.array_equal(before.offsets, after.offsets) or before.width != after.width:
        raise InputError(
            f"states is {before!r}, and next_states is {after!r} or is divided otherwise; give the "
            "same agents in the same order, with a row of NaN for one who left."
        )
    if before.context_names != after.context_names:
        raise InputError("states and next_states differ in their context; give it alike for both.")
    if before.allowed is not None:
        raise InputError(
            "masks apply only to an action for the whole population; leave allowed out."
        )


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
