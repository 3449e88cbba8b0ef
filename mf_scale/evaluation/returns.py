"""What the logged episodes themselves say: the logging policy's returns, and how far they reach."""

import math

import numpy as np

from mf_scale.envs.collecting import weight_after
from mf_scale.evaluation.data import EvaluationData

_MOST_VARIANCE, _ENOUGH_EPISODES = 6, 50
_COUNTED = 0.95


def return_weights(data: EvaluationData) -> np.ndarray:
    """Each reward's weight in the mean discounted return of the logged episodes.

    Returns need no model, so the logging policy's value takes from a fit only what they leave out.
    A few long episodes waste most of their rows, and then count only in part. With a horizon,
    they count wholly if all episodes reach it, and otherwise not at all.
    """
    ages = _ages(data)
    weights = data.gamma**ages / len(data.starts)
    if not np.array_equal(data.starts, data.steps.first_rows()):  # The rows are out of time order.
        return 0 * weights
    if data.horizon:
        order = data.steps.in_time_order()
        lasts = order[np.roll(ages[order] == 0, -1)]
        are_whole = (data.steps.terminal[lasts] | (ages[lasts] + 1 >= data.horizon)).all()
        return np.where(are_whole & (ages < data.horizon), weights, 0.0)
    # Against even weights on all rows.
    variance = len(weights) * (weights @ weights) * (1 - data.gamma) ** 2
    return weights * min(max(_MOST_VARIANCE / variance, len(data.starts) / _ENOUGH_EPISODES), 1)


def horizon_of(gamma: float, horizon: int | None) -> str:
    """Which rewards a value counts, in words."""
    if gamma == 0 or horizon == 1:
        return "A value is the reward of the first step alone."
    if horizon:
        discounted = f", discounted by {gamma:g} per step" if gamma < 1 else ""
        return f"A value is the sum of the first {horizon:,} rewards{discounted}."
    steps = math.ceil(math.log(1 - _COUNTED) / math.log(gamma))
    return (
        f"A value counts all future rewards, discounted by {gamma:g} per step. Steps 1 to "
        f"{steps:,} carry {_COUNTED:.0%} of the weight."
    )


def horizon_on(data: EvaluationData) -> str:
    """The same, and how much of the weight lies past the ends of the logged episodes."""
    said, beyond = horizon_of(data.gamma, data.horizon), weight_beyond(data)
    if beyond < 0.01:
        return said
    return f"{said} The logged episodes stop with {beyond:.0%} of it still to come."


def weight_beyond(data: EvaluationData) -> float:
    """Zero if every transition is a start."""
    if data.steps.episode is None or len(data.starts) == len(data.steps):
        return 0.0
    _, episode, lengths = np.unique(data.steps.episode, return_inverse=True, return_counts=True)
    beyond = [weight_after(each, data.gamma, data.horizon) for each in lengths.tolist()]
    return float(np.mean(beyond * (np.bincount(episode, data.steps.terminal) == 0)))


def _ages(data: EvaluationData) -> np.ndarray:
    """How many rows each comes after the latest start."""
    order, places = data.steps.in_time_order(), np.arange(len(data.steps))
    is_start, ages = np.isin(order, data.starts, kind="table"), np.empty_like(places)
    ages[order] = places - np.maximum.accumulate(places * is_start)
    return ages
