"""Counts of a per-agent log's rows by their hashes, by which a model recognises that log.

No row can be read back from them. Two logs from one source differ in these counts as chance has it,
and they differ less if they share rows.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from mf_scale.data.actions import ActionSet
from mf_scale.data.agents import AgentTransitions, read_states
from mf_scale.data.populations import Populations
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.sampling import mix
from mf_scale.runtime.threads import in_parallel
from mf_scale.storage.records import stored

_CELLS, _AT_ONCE, _FALSE_ALARMS = 2**12, 2**20, 1e-4


@stored()
@dataclass(frozen=True, eq=False)
class Tally:
    """`rows` count states with their actions and rewards, and `agents` leave the rewards out."""

    rows: np.ndarray
    agents: np.ndarray

    @classmethod
    def of(cls, data: AgentTransitions, states: Populations, labels: np.ndarray) -> "Tally":
        """`states` are the log's, with the columns in the model's order. `labels` are the model's."""
        places = ActionSet(labels).places(data.labels)

        def count(span: slice) -> np.ndarray:
            rows = data.read(span)
            rewards = rows.rewards if data.has_agent_rewards else data.rewards[rows.steps]
            hashes = _hashes(np.column_stack([read_states(states, span)[1], places[rows.actions]]))
            cells = (mix(keys) % _CELLS for keys in (hashes + _hashes(rewards[:, None]), hashes))
            return np.stack([np.bincount(each.view(np.intp), minlength=_CELLS) for each in cells])

        blocks = list(spans(len(data.actions), max(_AT_ONCE // states.width, 1)))
        return cls(*np.sum(in_parallel(count, blocks), axis=0))

    def shares_rows(self, other: "Tally") -> bool:
        """By the lower tail of the chi-square test for two samples."""
        ours, theirs = self.rows.astype(float), other.rows.astype(float)
        both, ratio = ours + theirs, (theirs.sum() / ours.sum()) ** 0.5
        statistic = (np.square(ratio * ours - theirs / ratio) / both.clip(min=1)).sum()
        return bool(stats.chi2.cdf(statistic, max(np.count_nonzero(both) - 1, 1)) < _FALSE_ALARMS)

    def has_same_agents(self, other: "Tally") -> bool:
        return np.array_equal(self.agents, other.agents)


def _hashes(table: np.ndarray) -> np.ndarray:
    """Of rows in float32, so that the precision in which they were stored does not matter."""
    with np.errstate(over="ignore"):
        bits = (table.astype(np.float32) + 0).view(np.uint32).astype(np.uint64)
    return mix(bits @ (mix(np.arange(1, table.shape[1] + 1, dtype=np.uint64)) | 1))
