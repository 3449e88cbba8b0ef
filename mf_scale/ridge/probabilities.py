"""Turning a regression on class indicators into probabilities, by Platt's scaling."""

import numpy as np
from scipy import optimize, special


def platt_scaling(
    scores: np.ndarray, classes: np.ndarray, weights: np.ndarray, priors: np.ndarray
) -> tuple[float, np.ndarray]:
    """The slope and the (C,) offsets that make softmax(slope * scores + offsets) likeliest.

    The (n, C) `scores` must not have seen their own rows. `priors` are the classes' shares.
    """
    count = len(priors)
    # Each class gets one imagined row that says nothing, so a perfect split has a finite slope.
    doubts = 1 / (np.bincount(classes, minlength=count)[classes, None] + 1)
    wanted = ((1 - doubts) * np.eye(count)[classes] + doubts / count) * weights[:, None]

    def cost(position: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(position[0] * scores + position[1:], axis=1)
        excess = np.exp(logs) * weights[:, None] - wanted
        return -(wanted * logs).sum(), np.r_[(excess * scores).sum(), excess.sum(0)]

    # Without a signal, left-out scores run against the labels, which must not be learned.
    bounds = [(0, None)] + [(None, None)] * count
    best = optimize.minimize(cost, np.r_[1, np.log(priors)], jac=True, bounds=bounds, tol=1e-13).x
    return float(best[0]), best[1:]
