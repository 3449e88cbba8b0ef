"""What the logged episodes themselves say: the logging policy's returns, and how far they reach."""

import math

import numpy as np

from mf_scale.evaluation.data import EvaluationData

_MOST_VARIANCE, _ENOUGH_EPISODES = 6, 50
_COUNTED = 0.95


def return_weights(data: EvaluationData) -> np.ndarray:
    """Each reward's weight in the mean discounted return of the logged episodes.

    Returns need no model, so the logging policy's value takes from a fit only what they leave out.
    A few long episodes waste most of their rows, and then count only in part.
    """
    weights = data.gamma ** _ages(data) / len(data.starts)
    if not np.array_equal(data.starts, data.steps.first_rows()):  # The rows are out of time order.
        return 0 * weights
    # Against even weights on all rows.
    variance = len(weights) * (weights @ weights) * (1 - data.gamma) ** 2
    return weights * min(max(_MOST_VARIANCE / variance, len(data.starts) / _ENOUGH_EPISODES), 1)


def horizon_of(gamma: float) -> str:
    """Which rewards a value counts, in words."""
    if gamma == 0:
        return "A value is the reward of the first step alone."
    steps = math.ceil(math.log(1 - _COUNTED) / math.log(gamma))
    return (
        f"A value counts all future rewards, discounted by {gamma:g} per step. Steps 1 to "
        f"{steps:,} carry {_COUNTED:.0%} of the weight."
    )


def horizon_on(data: EvaluationData) -> str:
    """The same, and how much of the weight lies past the ends of the logged episodes."""
    said, beyond = horizon_of(data.gamma), weight_beyond(data)
    if beyond < 0.01:
        return said
    return f"{said} The logged episodes stop with {beyond:.0%} of it still to come."


def weight_beyond(data: EvaluationData) -> float:
    """Zero if every transition is a start."""
    if data.steps.episode is None or len(data.starts) == len(data.steps):
        return 0.0
    _, episode, lengths = np.unique(data.steps.episode, return_inverse=True, return_counts=True)
    return float(np.mean(data.gamma**lengths * (np.bincount(episode, data.steps.terminal) == 0)))


def _ages(data: EvaluationData) -> np.ndarray:
    """How many rows each comes after the latest start."""
    order, places = data.steps.in_time_order(), np.arange(len(data.steps))
    is_start, ages = np.isin(order, data.starts, kind="table"), np.empty_like(places)
    ages[order] = places - np.maximum.accumulate(places * is_start)
    return ages
