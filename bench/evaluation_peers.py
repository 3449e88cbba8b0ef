"""Off-policy evaluation as one would write it with scikit-learn.

A policy is a pair of (n, A) probabilities, at the states and at the next states. None is the log's own.
"""

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

from bench.peers import dense, summarise


def _episodes(data):
    """Each transition's episode and step. The simulators' episodes have equal lengths."""
    steps = data._steps
    episode = np.arange(len(steps)) if steps.episode is None else steps.episode
    return steps.in_time_order().reshape(len(np.unique(episode)), -1)


def _logging_policy(before, after, actions):
    forest = ExtraTreesClassifier(100, min_samples_leaf=10, bootstrap=True, oob_score=True)
    forest.set_params(random_state=0).fit(before, actions)
    return forest.oob_decision_function_, forest.predict_proba(after)


def with_extra_trees(data, policies, gamma):
    """Plain fitted Q-evaluation, with one forest on the summary statistics and the action."""
    before, after = (summarise(dense(each)) for each in (data.states, data.next_states))
    logged = _logging_policy(before, after, data.actions)
    every, starts = np.eye(logged[0].shape[1]), _episodes(data)[:, 0]

    def values(forest, states, chances):
        pairs = np.c_[states.repeat(len(every), axis=0), np.tile(every, (len(states), 1))]
        return (forest.predict(pairs).reshape(chances.shape) * chances).sum(1)

    def value(now, later):
        targets = data.rewards + gamma * data.rewards.mean() / (1 - gamma)
        for step in range(round(3 / (1 - gamma))):
            forest = ExtraTreesRegressor(20, min_samples_leaf=5, random_state=step)
            forest.fit(np.c_[before, every[data.actions]], targets)
            targets = data.rewards + gamma * values(forest, after, later)
        return values(forest, before[starts], now[starts]).mean()

    return [value(*(each or logged)) for each in policies]


def by_importance_sampling(data, policies, gamma):
    """Per decision and self-normalised. Past the episodes' ends, the last step's reward goes on."""
    before, rows = summarise(dense(data.states)), _episodes(data)
    logged = _logging_policy(before, before[:1], data.actions)
    discounts = gamma ** np.arange(rows.shape[1])
    discounts[-1] /= 1 - gamma

    def value(now, _):
        ratios = (now / logged[0].clip(min=0.01))[rows, data.actions[rows]]
        weights = np.cumprod(ratios.clip(min=1e-3), axis=1)  # Else no episode might be left.
        return discounts @ ((weights * data.rewards[rows]).sum(0) / weights.sum(0))

    return [value(*(each or logged)) for each in policies]
