"""A few steps of L-BFGS inside a box.

SciPy's version wakes its own BLAS threads at each step. They then spin against torch's, which
made a likelihood three times slower.
"""

from collections.abc import Callable

import numpy as np

Cost = Callable[[np.ndarray], tuple[float, np.ndarray]]


def descend(
    cost: Cost,
    start: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    evaluations: int,
    enough: float,
) -> tuple[np.ndarray, float]:
    """The lowest point found and its cost, given a function that returns value and gradient.

    No step moves a coordinate by more than one. It stops once a step promises less than `enough`.
    """
    point, (value, gradient) = start, cost(start)
    history: list[tuple[np.ndarray, np.ndarray]] = []
    length = 1.0
    for _ in range(evaluations - 1):
        is_free = np.where(gradient > 0, point > low, point < high)
        direction = -_scaled(gradient, history, is_free)
        direction *= length / max(np.abs(direction).max(), 1)
        if -(gradient * direction).sum() < enough:
            break
        trial = np.clip(point + direction, low, high)
        trial_value, trial_gradient = cost(trial)
        history.append((trial - point, trial_gradient - gradient))
        if trial_value < value:
            point, value, gradient, length = trial, trial_value, trial_gradient, 1.0
        else:
            length /= 2
    return point, value


def _scaled(
    gradient: np.ndarray, history: list[tuple[np.ndarray, np.ndarray]], is_free: np.ndarray
) -> np.ndarray:
    """The free gradient times the inverse Hessian that past steps and their changes imply."""
    pairs = [(step * is_free, change * is_free) for step, change in history]
    pairs = [(step, change) for step, change in pairs if (step * change).sum() > 1e-10]
    scaled, shares = gradient * is_free, []
    for step, change in reversed(pairs):
        shares.append((step * scaled).sum() / (step * change).sum())
        scaled = scaled - shares[-1] * change
    if pairs:
        step, change = pairs[-1]
        scaled = scaled * (step * change).sum() / (change * change).sum()
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        scaled = scaled + step * (share - (change * scaled).sum() / (step * change).sum())
    return scaled
