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


class BalancingFeatures:
    """The populations' descriptors, and how likely the policy was to act as the log did.

    They are scaled so that their coefficients take a ridge penalty of 1. The descriptors and the
    logging policy's probabilities each have a table for the states, and one for the next states.
    Actions count as the same if their `region` is.
    """

    def __init__(self, data: EvaluationData) -> None:
        steps, rows = data.steps, pick_rows(len(data.steps), _MOST_ROWS, data.seed)
        self._data, self._numbers = data, (steps.state, steps.next_state)
        reader = Descriptors.fit(data.summaries, steps.state[rows])
        self.descriptors = [reader.read(data.summaries, each) for each in self._numbers]
        sample = self.descriptors[0][rows]
        self.region = data.actions.regions[data.action]
        self.behaviour = BehaviourPolicy.fit(sample, self.region, data.fold, rows, data.seed)
        self.shares = [self.behaviour.shares(each, data.fold) for each in self.descriptors]
        self._centre, scales = sample.mean(0, dtype=np.float64), deviations(sample)
        directions = np.linalg.svd((sample - self._centre) / scales, full_matrices=False)[2]
        self._basis = (
            (directions[:_MOST_DIRECTIONS] / scales).T * _UNSEEN_EFFECT / len(steps) ** 0.5
        )
        self.width = self._basis.shape[1] + 2

    def logged(self, policy: Choices, rows: np.ndarray) -> np.ndarray:
        """(rows, width) at the logged pairs."""
        return self._features(
            policy, rows, 0, self._data.actions.in_region[self._data.action[rows]]
        )

    def before(self, policy: Choices, rows: np.ndarray) -> np.ndarray:
        """At the rows' states, averaged over the policy's actions."""
        return self._features(policy, rows, 0)

    def after(self, policy: Choices, rows: np.ndarray) -> np.ndarray:
        """Likewise at their next states."""
        return self._features(policy, rows, 1)

    def _features(
        self, policy: Choices, rows: np.ndarray, end: int, taken: np.ndarray | None = None
    ) -> np.ndarray:
        of_states = (self.descriptors[end][rows] - self._centre) @ self._basis
        if not policy.tables:
            return np.pad(of_states, [(0, 0), (0, 2)])
        # Each row is given to the refit that has not seen it, which cannot have copied its action.
        chosen = policy.at(self._numbers[end][rows], self._data.fold[rows])
        chosen = chosen @ self._data.actions.in_region
        agreement = chosen * (chosen if taken is None else taken)
        over_behaviour = agreement / self.shares[end][rows].clip(min=_LEAST_SHARE)
        scale = _UNSEEN_EFFECT / len(self._data.steps) ** 0.5
        return np.column_stack([of_states, agreement.sum(1), scale * over_behaviour.sum(1)])
