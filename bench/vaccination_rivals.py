"""Other ways to choose whom to vaccinate. Each gives the total reward per person in some towns."""

from itertools import product

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor

from bench.simulators.doses import PEOPLE, WEEKS, first, logged, operator, returns

# The index's weights on contacts and on age, against one on lost immunity.
_GRID = (0.5, 1, 2), (0, 0.25, 0.5, 1)
_GAMMA = 0.8  # The trees did best with this, and better than by fitted Q-iteration.


def of_operator(towns: range) -> np.ndarray:
    rng = np.random.default_rng([towns.start, 2])
    return returns(lambda states: first(operator(states, rng)), towns)


def at_random(towns: range) -> np.ndarray:
    rng = np.random.default_rng([towns.start, 3])
    return returns(lambda states: first(rng.random(states.shape[:2])), towns)


def of_index(weights: tuple[float, float], towns: range) -> np.ndarray:
    def dose(states: np.ndarray) -> np.ndarray:
        age, contacts, _, weeks, _ = np.moveaxis(states, -1, 0)
        need = np.log(1.001 - np.exp(-weeks / 12))
        return first(weights[0] * np.log(contacts + 0.5) + weights[1] * age / 30 + need)

    return returns(dose, towns)


def tuned_weights(towns: range) -> tuple[float, float]:
    return max(product(*_GRID), key=lambda weights: of_index(weights, towns).mean())


def of_trees(log: range, towns: range) -> np.ndarray:
    """A T-learner: boosted trees for each arm, on each person's own discounted rewards."""
    states, dosed, later = logged(log)
    for week in reversed(range(WEEKS - 1)):
        later[:, week] += _GAMMA * later[:, week + 1]
    trees = HistGradientBoostingRegressor(
        max_iter=40,
        learning_rate=0.15,
        max_leaf_nodes=8,
        min_samples_leaf=200,
        early_stopping=False,
        random_state=0,
    )
    without, with_dose = (
        clone(trees).fit(states[:, :-1][arm], later[arm]) for arm in (~dosed, dosed)
    )

    def dose(states: np.ndarray) -> np.ndarray:
        people = np.vstack(states)
        return first((with_dose.predict(people) - without.predict(people)).reshape(-1, PEOPLE))

    return returns(dose, towns)
