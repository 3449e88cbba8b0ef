"""Each agent's chance of its logged action."""

import warnings
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from mf_scale.coverage.behaviour import FOLDS
from mf_scale.evaluation.agents.log import AgentLog
from mf_scale.runtime.sampling import pick_evenly, pick_rows

_ROWS, _STACKED_ROWS, _FEWEST_TAKERS = 2**15, 2**16, 20
_RAKINGS, _LEAN = 5, 0.25
TREES: dict[str, Any] = {
    "max_iter": 40,
    "learning_rate": 0.25,
    "max_leaf_nodes": 12,
    "max_bins": 64,
    "l2_regularization": 5.0,
    "early_stopping": True,
    "validation_fraction": 0.2,
    "n_iter_no_change": 3,
}


def inverse_propensities(log: AgentLog, columns: np.ndarray) -> np.ndarray:
    """A step that hardly tried an action would get huge weights, so the other steps stand in for it.

    That does not hold for a trial, whose steps may be sites that differ.
    """
    shares = _shares(log)
    chances = log.rows.propensities if log.data.has_propensities else _fitted(log, columns, shares)
    if log.is_trial:
        return 1 / chances
    kept = (shares / (_LEAN * shares.mean(0))).clip(max=1)[log.step]
    return (kept / (log.masses @ kept) * log.taken).sum(1) / chances


def _fitted(log: AgentLog, columns: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """From each step's shares, a logistic regression and boosted trees on the standardised `columns`.

    The two models count as far as they predict held-out rows, so a randomised trial gets its shares.
    """
    opinions = np.zeros((2, *log.taken.shape))
    for fold in range(FOLDS):
        opinions[:, log.folds == fold] = _opinions(log, columns, log.folds == fold)
    offsets = np.log(shares)[log.step]
    chances = np.exp(_stacked(offsets, opinions, log.taken, log.seed))
    for _ in range(_RAKINGS):
        chances *= (shares / log.step_means(chances).clip(min=1e-300))[log.step]
        chances /= chances.sum(1, keepdims=True)
    # A fit cannot tell smaller chances from none. What the floor cuts off is missed, and is noticed.
    return (chances * log.taken).sum(1).clip(min=0.25 / len(log) ** 0.5)


def _shares(log: AgentLog) -> np.ndarray:
    """(steps, A), shrunk to the whole log's as far as chance explains their differences."""
    own, usual = log.step_means(log.taken), log.masses @ log.taken
    sizes = np.bincount(log.step)[:, None]
    noise = usual * (1 - usual) / sizes
    real = np.average(np.square(own - usual) - noise, axis=0, weights=sizes[:, 0]).clip(min=0)
    shares = (usual + (own - usual) * real / (real + noise + 1e-300)).clip(min=1e-12)
    return shares / shares.sum(1, keepdims=True)


def _opinions(log: AgentLog, columns: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """(2, held out, A) log chances by the two models, up to a constant for each action."""
    from sklearn.ensemble import HistGradientBoostingClassifier  # Slow to load.
    from sklearn.linear_model import LogisticRegression

    actions, result = log.rows.actions, np.zeros((2, held_out.sum(), len(log.labels)))
    common = np.flatnonzero(np.bincount(actions[~held_out]) >= _FEWEST_TAKERS)
    if len(common) < 2:
        return result
    rows = np.flatnonzero(~held_out & np.isin(actions, common))
    rows = rows[pick_evenly(actions[rows], _ROWS, log.seed)]
    with warnings.catch_warnings(action="ignore"):  # A fit that stops early only counts for less.
        linear = LogisticRegression(tol=1e-3).fit(columns[rows], actions[rows])

    def with_scores(own: np.ndarray) -> np.ndarray:
        return np.column_stack([own, linear.decision_function(own)])

    trees = HistGradientBoostingClassifier(**TREES, random_state=log.seed % 2**32)
    trees.fit(with_scores(columns[rows]), actions[rows])
    asked = columns[held_out]
    found = np.log(
        np.stack([linear.predict_proba(asked), trees.predict_proba(with_scores(asked))]) + 1e-9
    )
    result[:, :, common] = found - found.mean(1, keepdims=True)
    return result


def _stacked(offsets: np.ndarray, opinions: np.ndarray, taken: np.ndarray, seed: int) -> np.ndarray:
    """Log chances, with the likeliest weight for each opinion and constant for each action."""
    rows, count = pick_rows(len(taken), _STACKED_ROWS, seed), len(opinions)
    own = offsets[rows].T.copy(), opinions[:, rows].swapaxes(1, 2).copy(), taken[rows].T.copy()

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = own[0] + np.tensordot(weights[:count], own[1], 1) + weights[count:, None]
        errors = np.exp(found := log_softmax(logits, axis=0)) - own[2]
        return -np.vdot(found, own[2]), np.r_[np.tensordot(own[1], errors, 2), errors.sum(1)]

    bounds = [(0, 3)] * count + [(None, None)] * taken.shape[1]
    best = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-7).x
    return log_softmax(offsets + np.tensordot(best[:count], opinions, 1) + best[count:], axis=1)
