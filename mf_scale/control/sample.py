"""The part of a log that a fit keeps in memory."""

from typing import NamedTuple

import numpy as np

from mf_scale.control.features import AgentFeatures
from mf_scale.control.sums import step_bytes
from mf_scale.data.agents import AgentRows, AgentTransitions, read_states
from mf_scale.data.populations import Populations
from mf_scale.errors import InputError
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.sampling import pick_rows

_FEWEST_STEPS, _MOST_COLUMNS = 20, 100
_SAMPLED_STEPS, _SAMPLE_BYTES, _COPIES = (400, 2048), 2**28, 3
_PILOT_ROWS = 2**15


class Sample(NamedTuple):
    """The sorted `steps` whose sums are all kept, and some of their `agents` in random order."""

    steps: np.ndarray
    agents: AgentRows

    @classmethod
    def of(cls, data: AgentTransitions, memory: Budget, seed: int) -> "Sample":
        """Refuses a log that cannot be fitted."""
        if len(data) < _FEWEST_STEPS:
            raise InputError(f"data has {len(data)} steps; log {_FEWEST_STEPS} or more.")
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
        memory.require(size, "a sample of the steps", "use fewer columns or actions")
        agents = data.read(pilot_rows(data.states, steps, seed))
        if np.count_nonzero(agents.stays) < _FEWEST_STEPS:
            raise InputError(
                "hardly any agent is seen at two consecutive steps; follow the same agents over time."
            )
        return cls(steps, agents)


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


def _columns(data: AgentTransitions) -> int:
    return data.states.width + len(data.states.context_names)


def _step_bytes(data: AgentTransitions) -> int:
    return step_bytes(AgentFeatures.most_width(_columns(data)), len(data.labels))
