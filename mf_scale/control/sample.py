"""The part of a log that a fit keeps in memory."""

from typing import NamedTuple

import numpy as np

from mf_scale.control.features import AgentFeatures
from mf_scale.control.model import FEWEST_STEPS
from mf_scale.control.sums import step_bytes
from mf_scale.data.agents import AgentRows, AgentTransitions, read_states
from mf_scale.data.populations import Populations
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.sampling import pick_evenly, pick_rows

_FEWEST_AGENTS, _MOST_COLUMNS = 20, 100
_SAMPLED_STEPS, _SAMPLE_BYTES, _COPIES = (400, 2048), 2**28, 3
_PILOT_ROWS = 2**15
_CANDIDATES, _DECISION_CELLS = 2**22, 2**26


class Sample(NamedTuple):
    """The sorted `steps` whose sums are all kept, and some of their `agents` in random order."""

    steps: np.ndarray
    agents: AgentRows

    @classmethod
    def of(cls, data: AgentTransitions, memory: Budget, seed: int) -> "Sample":
        """Refuses a log that cannot be fitted."""
        if len(data) < FEWEST_STEPS and not data.has_agent_rewards:
            raise InputError(
                f"data has {len(data)} steps, with one reward each; log {FEWEST_STEPS} or more, or "
                "give each agent's reward."
            )
        if len(data.actions) < _FEWEST_AGENTS:
            raise InputError(f"data has {len(data.actions)} rows; log {_FEWEST_AGENTS} or more.")
        if len(data.labels) < 2:
            raise InputError(
                f"every agent got {data.labels[0].item()!r}; log at least two actions."
            )
        if (columns := _columns(data)) > _MOST_COLUMNS:
            raise InputError(
                f"an agent has {columns} columns, and the limit is {_MOST_COLUMNS}; leave some out."
            )
        steps = sampled_steps(data, seed)
        size = _COPIES * len(steps) * _step_bytes(data)
        size += (
            min(len(data.actions), _most_decisions(data))
            * 16
            * (columns + 4 * len(data.labels) + 8)
        )
        memory.require(size, "a sample of the log", "use fewer columns or actions")
        agents = data.read(pilot_rows(data.states, steps, seed))
        if np.count_nonzero(agents.stays) < min(_FEWEST_AGENTS, len(agents.stays)):
            raise InputError(
                "hardly any agent is seen at two consecutive steps; follow the same agents over time, "
                "or leave out next_states if nothing comes after a decision."
            )
        return cls(steps, agents)


def own_share(data: AgentTransitions) -> float:
    """The share of the log's rows that can be one and the same agent's."""
    return float(np.mean(1 / data.states.sizes))


def sampled_steps(data: AgentTransitions, seed: int) -> np.ndarray:
    count = int(np.clip(_SAMPLE_BYTES // _step_bytes(data), *_SAMPLED_STEPS))
    return np.sort(pick_rows(len(data), count, seed))


def pilot_rows(states: Populations, steps: np.ndarray, seed: int) -> np.ndarray:
    """Agents of those steps in random order. Each step is equally likely, and agents go by weight."""
    rng = np.random.default_rng([seed, 20])
    owners = rng.choice(steps, _PILOT_ROWS)
    rows = np.unique(states.offsets[owners] + rng.integers(states.sizes[owners]))
    owners, _, weights = read_states(states, rows)
    weights = weights / states.mean_weights()[owners]
    order = np.argsort(rng.exponential(size=len(rows)) / (weights + 1e-300))
    return rows[order[: np.count_nonzero(weights)]]


def decisions(data: AgentTransitions, steps: np.ndarray, seed: int) -> AgentRows:
    """The agents of those steps in random order. If they are too many, common actions are thinned."""
    starts, sizes = data.states.offsets[steps], data.states.sizes[steps]
    rng, total = np.random.default_rng([seed, 22]), int(sizes.sum())
    places = np.arange(min(total, _CANDIDATES))
    if total > _CANDIDATES:
        places = np.sort(rng.integers(total, size=_CANDIDATES))
        places = places[np.diff(places, prepend=-1) > 0]  # np.unique hashes, which is far slower.
    owners = np.searchsorted(sizes.cumsum(), places, "right")
    rows = places + (starts + sizes - sizes.cumsum())[owners]
    taken = np.searchsorted(data.labels, mapped.read(data.actions, rows).astype(data.labels.dtype))
    kept = pick_evenly(taken, _most_decisions(data), seed)
    order = kept.argsort()
    back = order.argsort()
    found = AgentRows(*(each[back] for each in data.read(rows[kept[order]])))
    shares = np.bincount(found.actions)[found.actions] / np.bincount(taken)[found.actions]
    return found._replace(propensities=found.propensities * shares)


def _most_decisions(data: AgentTransitions) -> int:
    return _DECISION_CELLS // (len(data.labels) * AgentFeatures.most_width(_columns(data)))


def _columns(data: AgentTransitions) -> int:
    return data.states.width + len(data.states.context_names)


def _step_bytes(data: AgentTransitions) -> int:
    return step_bytes(AgentFeatures.most_width(_columns(data)), len(data.labels))
