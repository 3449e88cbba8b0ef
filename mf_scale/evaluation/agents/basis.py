"""Functions of an agent's state for an evaluation. They owe nothing to a model's own features."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from mf_scale.backends.sums.moments_torch import squash
from mf_scale.embedding.agent_sample import column_scales
from mf_scale.evaluation.agents.log import AgentLog
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.sampling import pick_rows

_ROWS, _HINGES, _MOST_KNOTS, _BUMPS = 2**13, 32, 7, 48
_ROWS_PER_FEATURE = 40
_FAINT, _NOTHING = 0.01, 1e-4  # Variances of a direction.
_LEAVES, _BY_CHANCE, _LEAST_IMPORTANCE = 24, 15, 0.02


@dataclass(frozen=True, eq=False)
class Basis:
    """A constant, and then the columns, hinges on each and Gaussian bumps, all decorrelated.

    Attributes:
        rates: one over the bumps' width along each column.
    """

    centre: np.ndarray
    scales: np.ndarray
    knots: np.ndarray
    rates: np.ndarray
    bumps: np.ndarray
    whitening: np.ndarray | None = None

    @classmethod
    def fit(cls, log: AgentLog, policies: list[np.ndarray]) -> "Basis":
        """The bumps lie along the columns that the returns or the policies' chances depend on."""
        room, rows = len(log) // _ROWS_PER_FEATURE, pick_rows(len(log), _ROWS, log.seed)
        states = log.rows.states[rows].astype(np.float64)
        centre, scales = np.median(states, axis=0), column_scales(states)
        standard = _standardised(states, centre, scales)
        count = min(min(_HINGES, room) // len(centre), _MOST_KNOTS)
        knots = np.quantile(standard, np.arange(1, count + 1) / (count + 1), axis=0)
        additive = cls(centre, scales, knots.astype(np.float32), standard[0], standard[:0])
        targets = [*additive._whitened(standard)._outcomes(log, rows), *(k[rows] for k in policies)]
        inputs = np.column_stack([standard, log.rows.actions[rows]])
        found = [_importances(inputs, each)[:-1] for each in targets[:2]]
        importance = np.max(
            [*found, *(_importances(standard, each) for each in targets[2:])], axis=0
        )
        rates = importance**0.25 * (importance > _LEAST_IMPORTANCE)
        rates = (3**0.5 * rates / (np.linalg.norm(rates) or 1)).astype(np.float32)
        bumps = standard[: min(_BUMPS, room // 2)] * rates
        return replace(additive, rates=rates, bumps=bumps)._whitened(standard)

    def standardised(self, states: np.ndarray) -> np.ndarray:
        return _standardised(states, self.centre, self.scales)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(n, D) in float32. It is all zero for one who has left."""
        parts = (self._raw(self.standardised(states[rows])) for rows in spans(len(states), _ROWS))
        result = np.concatenate([each @ self.whitening for each in parts])
        result[np.isnan(result[:, 0])] = 0
        return result

    def _raw(self, standard: np.ndarray) -> np.ndarray:
        hinges = np.maximum(standard[:, None] - self.knots, 0).reshape(len(standard), -1)
        points, bumps = standard * self.rates, self.bumps
        near = 2 * points @ bumps.T - np.square(points).sum(1)[:, None] - np.square(bumps).sum(1)
        return np.hstack([np.ones_like(standard[:, :1]), standard, hinges, np.exp(near)])

    def _whitened(self, standard: np.ndarray) -> "Basis":
        raw = self._raw(standard)[:, 1:].astype(np.float64)
        means, spreads = raw.mean(0), np.maximum(raw.std(0), 0.05)
        rest = (raw - means) / spreads
        variances, axes = np.linalg.eigh(rest.T @ rest / len(rest))
        is_kept = variances > _NOTHING
        axes = axes[:, is_kept] / np.sqrt(variances[is_kept] + _FAINT) / spreads[:, None]
        whitening = np.block([[1, -means @ axes], [np.zeros((len(axes), 1)), axes]])
        return replace(self, whitening=whitening.astype(np.float32))

    def _outcomes(self, log: AgentLog, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' rewards, and their rough changes in value under the logging policy."""
        before, after = self(log.rows.states[rows]), self(log.rows.next_states[rows])
        rewards = log.rows.rewards[rows].astype(np.float64)
        system = before.T @ (before - log.gamma * after) + np.eye(before.shape[1])
        return rewards, (after - before) @ np.linalg.solve(system, rewards @ before)


def _standardised(states: np.ndarray, centre: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return squash(torch.from_numpy((states - centre) / scales)).float().numpy()


def _importances(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each column's in a small tree, which makes no split that chance would explain."""
    from sklearn.tree import DecisionTreeRegressor  # Slow to load.

    tree = DecisionTreeRegressor(
        max_leaf_nodes=_LEAVES, min_impurity_decrease=_BY_CHANCE / len(inputs), random_state=0
    )
    targets = targets - targets.mean(0)
    return tree.fit(inputs, targets / (targets.std() or 1)).feature_importances_
