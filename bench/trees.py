"""The peer for policy quality: fitted Q-iteration with extremely randomised trees."""

import math

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor


def summarise(populations):
    """Per column, the mean, spread, skew, kurtosis and five quantiles. One agent stays as it is."""
    if populations.shape[1] == 1:
        return populations[:, 0]
    values = np.sort(populations.transpose(0, 2, 1).astype(np.float64, order="C"), axis=2)
    mean, spread = values.mean(axis=2), values.std(axis=2)
    standard = (values - mean[:, :, None]) / np.maximum(spread, 1e-12)[:, :, None]
    square = standard * standard
    ranks = (np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * values.shape[2]).astype(int)
    shape = [(square * standard).mean(axis=2), (square * square).mean(axis=2)]
    return np.column_stack([mean, spread, *shape, values[:, :, ranks].reshape(len(values), -1)])


class TreesFQI:
    """One forest per action, refitted at each of 3 / (1 - gamma) steps, and at most 100."""

    def __init__(self, gamma, seed):
        self.gamma, self.seed = gamma, seed

    def fit(self, data):
        states, next_states = (
            summarise(part.values.reshape(len(data), -1, part.values.shape[1]))
            for part in (data.states, data.next_states)
        )
        self.actions_, targets = np.unique(data.actions), data.rewards
        # Sampled agents are noisy and need averaging; a fully observed one does not.
        leaf = 2 if len(data.states.values) == len(data) else 5
        for _ in range(min(math.ceil(3 / (1 - self.gamma)), 100)):
            self.forests_ = [
                ExtraTreesRegressor(30, min_samples_leaf=leaf, random_state=self.seed).fit(
                    states[data.actions == action], targets[data.actions == action]
                )
                for action in self.actions_
            ]
            targets = data.rewards + self.gamma * ~data.terminals * self._q(next_states).max(axis=1)
        return self

    def q_values(self, populations):
        return self._q(summarise(populations))

    def predict(self, populations):
        return self.actions_[self.q_values(populations).argmax(axis=1)]

    def _q(self, features):
        return np.column_stack([forest.predict(features) for forest in self.forests_])
