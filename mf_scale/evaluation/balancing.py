"""Extra features for an evaluation, which were chosen without looking at the rewards.

Tuning smooths away effects that the rewards show only weakly. With the tuned kernel alone, two
policies could look equal, with a narrow interval. The importance weights also balance these
features, so the estimate includes such effects and the interval widens to match.
"""

import numpy as np

from mf_scale.coverage.behaviour import BehaviourPolicy
from mf_scale.coverage.descriptors import Descriptors, deviations
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices
from mf_scale.runtime.sampling import pick_rows

_MOST_ROWS, _MOST_DIRECTIONS = 4096, 24
# Tuning would notice an effect that is larger than this many standard errors.
_UNSEEN_EFFECT = 5.0
_LEAST_SHARE = 0.05


class Balancing:
    """The populations' descriptors, and how likely the policy was to act as the log did.

    They are scaled so that their coefficients take a ridge penalty of 1. The descriptors and the
    logging policy's probabilities each have a table for the states, and one for the next states.
    Actions count as the same if their `region` is.
    """

    def __init__(self, data: EvaluationData) -> None:
        steps, rows = data.steps, pick_rows(len(data.steps), _MOST_ROWS, data.seed)
        self._data, reader = data, Descriptors.fit(data.summaries, steps.state[rows])
        self.descriptors = [reader.read(data.summaries, each) for each in data.ends]
        sample = self.descriptors[0][rows]
        self.region = data.actions.regions[data.action]
        self.behaviour = BehaviourPolicy.fit(sample, self.region, data.fold, rows, data.seed)
        self.shares = [self.behaviour.shares(each, data.fold) for each in self.descriptors]
        self._centre, scales = sample.mean(0, dtype=np.float64), deviations(sample)
        directions = np.linalg.svd((sample - self._centre) / scales, full_matrices=False)[2]
        self._scale = _UNSEEN_EFFECT / len(steps) ** 0.5
        self._basis = (directions[:_MOST_DIRECTIONS] / scales).T * self._scale
        self.width = self._basis.shape[1] + 2

    def logged(self, policy: Choices, rows: np.ndarray) -> np.ndarray:
        """(rows, width) at the logged pairs."""
        return self._features(
            policy, rows, 0, self._data.actions.in_region[self._data.action[rows]]
        )

    def under(self, policy: Choices, stage: Choices, rows: np.ndarray, end: int) -> np.ndarray:
        """At the states (0) or next states (1), averaged over the actions of one of its stages."""
        return self._features(policy, rows, end, self._regions(stage, rows, end))

    def of_states(self, rows: np.ndarray, end: int) -> np.ndarray:
        """The descriptors' main directions."""
        return (self.descriptors[end][rows] - self._centre) @ self._basis

    def _features(
        self, policy: Choices, rows: np.ndarray, end: int, taken: np.ndarray
    ) -> np.ndarray:
        of_states = self.of_states(rows, end)
        agreement = self._regions(policy, rows, end) * taken
        over_behaviour = agreement / self.shares[end][rows].clip(min=_LEAST_SHARE)
        return np.column_stack([of_states, agreement.sum(1), self._scale * over_behaviour.sum(1)])

    def _regions(self, policy: Choices, rows: np.ndarray, end: int) -> np.ndarray:
        """Each row is given to the refit that has not seen it, which cannot have copied its action."""
        data = self._data
        if not policy.tables:
            return np.zeros((len(rows), 1))
        return policy.at(data.ends[end][rows], data.fold[rows]) @ data.actions.in_region
