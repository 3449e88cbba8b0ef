"""The usual ways to choose whom to treat, and the scores by which all are judged.

A rival learns from a trial, and returns a function from people to each arm's effect on them.
"""

from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import cross_val_predict

from bench.uplift_trials import Trial

Predictor = Callable[[np.ndarray], np.ndarray]
_BOOSTING = {"max_leaf_nodes": 8, "min_samples_leaf": 50, "early_stopping": True, "random_state": 0}
_FOLDS, _LEAST_CHANCE = 3, 0.02


def allocate(effects: np.ndarray, budget: float) -> np.ndarray:
    """Chances that give their best arm to the share `budget` who gain most. Ties share what is left."""
    gains, best = effects.max(1), effects.argmax(1)
    ahead, level = rankdata(-gains, "min") - 1, rankdata(-gains, "max")
    treated = np.clip((budget * len(gains) - ahead) / (level - ahead), 0, 1)[:, None]
    arms = np.eye(effects.shape[1])
    return treated * arms[best] + (1 - treated) * arms[0]


def folds_of(trial: Trial) -> list[np.ndarray]:
    """Flags for each fold's rows. A cluster stays whole."""
    labels, codes = np.unique(trial.clusters, return_inverse=True)
    folds = np.random.default_rng(0).integers(_FOLDS, size=len(labels))
    return [folds[codes] == fold for fold in range(_FOLDS)]


def doubly_robust(trial: Trial, is_randomised: bool) -> np.ndarray:
    """Cross-fitted scores, whose mean over any group estimates each arm's effect on it."""
    states, arms, outcomes, _ = trial
    chances = cross_val_predict(
        _assignment(is_randomised), states, arms, cv=_FOLDS, method="predict_proba"
    )
    scores, rows = np.empty_like(chances), np.arange(len(arms))
    for held in folds_of(trial):
        scores[held] = _outcome_model(trial.take(~held))(states[held])
    scores[rows, arms] += (outcomes - scores[rows, arms]) / chances[rows, arms].clip(_LEAST_CHANCE)
    return scores - scores[:, :1]


def clustered_error(values: np.ndarray, clusters: np.ndarray) -> float:
    """The standard error of the mean."""
    return np.linalg.norm(np.bincount(clusters, values - values.mean())) / len(values)


def _assignment(is_randomised: bool) -> BaseEstimator:
    return DummyClassifier() if is_randomised else HistGradientBoostingClassifier(**_BOOSTING)


def _outcome_model(trial: Trial) -> Predictor:
    parts = [trial.take(trial.arms == arm) for arm in np.unique(trial.arms)]
    models = [HistGradientBoostingRegressor(**_BOOSTING).fit(p.states, p.outcomes) for p in parts]
    return lambda people: np.column_stack([model.predict(people) for model in models])


def _leaf_size(trial: Trial) -> int:
    return int(len(trial.arms) ** 0.5 / 2)


def best_arm(trial: Trial, budget: float, is_randomised: bool) -> Predictor:
    if is_randomised:
        means = np.bincount(trial.arms, trial.outcomes) / np.bincount(trial.arms)
    else:
        means = doubly_robust(trial, is_randomised).mean(0)
    return lambda people: np.tile(means - means[0], (len(people), 1))


def t_learner(trial: Trial, budget: float, is_randomised: bool) -> Predictor:
    model = _outcome_model(trial)
    return lambda people: (means := model(people)) - means[:, :1]


def causal_forest(trial: Trial, budget: float, is_randomised: bool) -> Predictor:
    from econml.dml import CausalForestDML  # Only this benchmark needs it.

    forest = CausalForestDML(
        model_y=HistGradientBoostingRegressor(**_BOOSTING),
        model_t=_assignment(is_randomised),
        discrete_treatment=True,
        min_samples_leaf=_leaf_size(trial),
        inference=False,
        n_jobs=1,
        random_state=0,
    ).fit(trial.outcomes, trial.arms, X=trial.states, inference=None)
    return lambda people: np.c_[np.zeros(len(people)), forest.const_marginal_effect(people)]


def policy_tree(trial: Trial, budget: float, is_randomised: bool) -> Predictor:
    """It knows no budget, so treatment gets the price whose tree does best within the budget."""
    from econml.policy import PolicyTree

    scores = doubly_robust(trial, is_randomised)
    gains = t_learner(trial, budget, is_randomised)(trial.states).max(1)

    def grown(price: float) -> Predictor:
        costs = price * (np.arange(scores.shape[1]) > 0)
        tree = PolicyTree(
            max_depth=3, min_samples_leaf=_leaf_size(trial), honest=False, random_state=0
        ).fit(trial.states, scores - costs)
        return lambda people: tree.predict_value(people) + costs

    prices = np.unique([0, *np.quantile(gains, 1 - budget * np.array([2, 1.5, 1, 0.5]))])
    return max(map(grown, prices), key=lambda f: np.vdot(allocate(f(trial.states), budget), scores))


RIVALS = {
    "Best arm at random": best_arm,
    "T-learner": t_learner,
    "Causal forest": causal_forest,
    "Policy tree": policy_tree,
}
