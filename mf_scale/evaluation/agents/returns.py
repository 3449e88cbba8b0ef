"""An agent's own discounted return under a policy, doubly robustly.

Each row gives a doubly robust guess of the reward and of the next state's features, had the policy
chosen. Least-squares TD on those guesses finds the values V. Its dual finds the weights that turn the
logged agents into those whom the policy would meet, so the result holds if either is right. With
gamma = 0, it is augmented inverse propensity weighting.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mf_scale.coverage.behaviour import FOLDS
from mf_scale.evaluation.agents.basis import Basis
from mf_scale.evaluation.agents.log import AgentLog
from mf_scale.evaluation.agents.propensities import TREES, inverse_propensities
from mf_scale.runtime.sampling import pick_evenly

_ROWS, _FEWEST_FOR_TREES = 2**15, 500


class Return(NamedTuple):
    """What one policy gives. All but the `value` have an entry for each row.

    Attributes:
        errors: the row's part of the value's error.
        visits: the discounted time that the policy spends with agents like this one.
        ratios: the policy's chance of the logged action, over the log's.
        q: (n, A) what the regressions expect of each action, and `surprises` what the logged one added.
    """

    value: float
    errors: np.ndarray
    visits: np.ndarray
    ratios: np.ndarray
    q: np.ndarray
    surprises: np.ndarray


class OwnReturns:
    """The cross-fitted regressions and propensities, which all policies share."""

    def __init__(self, log: AgentLog, policies: list[np.ndarray]) -> None:
        self.log, rows, gamma = log, log.rows, log.gamma
        basis = Basis.fit(log, policies)
        self.columns, self._features = basis.standardised(rows.states), basis(rows.states)
        self._folds = [np.flatnonzero(log.folds == fold) for fold in range(FOLDS)]
        self._masses = log.masses.astype(np.float32)
        self._origin = float(log.masses @ rows.rewards)
        rewards = rows.rewards.astype(np.float64) - self._origin
        if gamma and log.leaving is not None:
            rewards += ~rows.stays * gamma * (log.leaving - self._origin) / (1 - gamma)
        self._unit = float(np.abs(rewards).mean()) or 1.0
        self._rewards = self._expected(rewards / self._unit)
        self._luck = rewards / self._unit - (self._rewards * log.taken).sum(1)
        if gamma:
            reached = basis(rows.next_states)
            is_known = rows.stays | (log.leaving is not None)
            self._moves = self._regressions(reached, is_known)
            self._jolts = (reached - self._reached(log.taken)) * is_known[:, None]

    @cached_property
    def _weights(self) -> np.ndarray:
        return inverse_propensities(self.log, self.columns)

    @cached_property
    def logged(self) -> Return:
        return self._return(self.log.taken, np.ones(len(self.log)))

    def of(self, chances: np.ndarray) -> Return:
        return self._return(chances, self._ratios(chances))

    def changes(self, found: Return, shift: np.ndarray) -> np.ndarray:
        """Each row's part of what a `shift` in the policy's chances would gain, to first order."""
        return found.visits * ((shift * found.q).sum(1) + self._ratios(shift) * found.surprises)

    def _ratios(self, chances: np.ndarray) -> np.ndarray:
        return (chances * self.log.taken).sum(1) * self._weights

    def _return(self, chances: np.ndarray, ratios: np.ndarray) -> Return:
        log, features, gamma = self.log, self._features, self.log.gamma
        q, surprises = self._rewards, self._luck
        rewards = (chances * q).sum(1) + ratios * surprises
        steps = features
        if gamma:
            reached = self._reached(chances) + ratios.astype(np.float32)[:, None] * self._jolts
            steps = features - np.float32(gamma) * reached
        system = (features.T @ (self._masses[:, None] * steps) if gamma else self._gram).astype(
            float
        )
        system[1:, 1:] += np.eye(len(system) - 1) * (1 - gamma) / len(log)
        weights = np.linalg.solve(system, _sum(features, log.masses * rewards)).astype(np.float32)
        dual = np.linalg.solve(system.T, _sum(features, log.starts)).astype(np.float32)
        values, visits = features @ weights, log.masses * (features @ dual)
        if gamma:
            ahead = np.empty_like(q)
            for rows, moves in zip(self._folds, self._moves, strict=True):
                ahead[rows] = features[rows] @ (moves @ weights).T
            q, surprises = q + gamma * ahead, surprises + gamma * (self._jolts @ weights)
        errors = visits * ((chances * q).sum(1) + ratios * surprises - values)
        value = float(log.starts @ values + errors.sum())
        errors += log.starts * (values - value)
        unit, offset = self._unit, self._origin / (1 - gamma)
        return Return(
            offset + unit * value, unit * errors, visits, ratios, unit * q, unit * surprises
        )

    @cached_property
    def _gram(self) -> np.ndarray:
        return self._features.T @ (self._masses[:, None] * self._features)

    def _reached(self, chances: np.ndarray) -> np.ndarray:
        """(n, D) the expected features of the next states."""
        result = np.zeros_like(self._features)
        for rows, moves in zip(self._folds, self._moves, strict=True):
            for own, move in zip(chances[rows].T.astype(np.float32), moves, strict=True):
                some = rows[is_chosen := own > 1e-6]
                result[some] += own[is_chosen, None] * (self._features[some] @ move)
        return result

    def _regressions(self, targets: np.ndarray, is_known: np.ndarray | bool = True) -> np.ndarray:
        """(folds, A, D, k) ridge regressions on the other folds, shrunk to one for all actions."""
        log, width = self.log, self._features.shape[1]
        sums = np.zeros((FOLDS, len(log.labels), width, width + targets.shape[1]))
        for fold, action in np.ndindex(sums.shape[:2]):
            rows = np.flatnonzero((log.folds == fold) & (log.rows.actions == action) & is_known)
            own = self._features[rows]
            sums[fold, action] = np.hstack([own.T @ own, own.T @ targets[rows]])
        grams, crosses = np.split(sums.sum(0) - sums, [width], axis=3)
        ridge = np.diag(np.r_[1e-3, np.full(width - 1, width / 2)])
        shared = np.linalg.solve(grams.sum(1) + ridge, crosses.sum(1))[:, None]
        apart = np.linalg.solve(grams + ridge, crosses - grams @ shared)
        return (shared + apart).astype(np.float32)

    def _expected(self, rewards: np.ndarray) -> np.ndarray:
        """(n, A) by those regressions, and by boosted trees on what they leave."""
        from sklearn.ensemble import HistGradientBoostingRegressor  # Slow to load.

        log, actions = self.log, self.log.rows.actions
        result, fits = (
            np.empty(log.taken.shape),
            self._regressions(rewards[:, None].astype(np.float32)),
        )
        for fold, (rows, fit) in enumerate(zip(self._folds, fits[..., 0], strict=True)):
            result[rows] = self._features[rows] @ fit.T
            if len(others := np.flatnonzero(log.folds != fold)) < _FEWEST_FOR_TREES:
                continue
            others = others[pick_evenly(actions[others], _ROWS, log.seed)]
            rest = rewards[others] - (self._features[others] * fit[actions[others]]).sum(1)
            trees = HistGradientBoostingRegressor(**TREES, random_state=log.seed % 2**32)
            trees.fit(np.column_stack([self.columns[others], actions[others]]), rest)
            if trees.validation_score_[-1] <= trees.validation_score_[0]:
                continue
            asked = np.column_stack([self.columns[rows], actions[rows]])
            for action in range(len(log.labels)):
                asked[:, -1] = action
                result[rows, action] += trees.predict(asked)
        return result


def _sum(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (weights.astype(np.float32) @ features).astype(float)
