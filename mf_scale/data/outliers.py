"""Finds the few rewards that lie so far from the rest that they would dominate a fit."""

from collections.abc import Callable

import numpy as np

from mf_scale.data.steps import Steps

_FEWEST_ROWS, _FEWEST_UNUSUAL = 25, 5
_FAR = 8  # In the distance from the median that all but the square root of the rows stay within.
_GAP = 3  # The values of a heavy tail are seldom this many times as far out as the next one.


def extreme_rewards(steps: Steps, locate: Callable[[int], str]) -> str | None:
    """A warning's text, if there are such rewards. `locate` says where a transition came from."""
    if len(steps) < _FEWEST_ROWS:
        return None
    usual = 0.0
    # An episode's end often has its own, larger scale of reward, such as a prize.
    for rows in map(np.flatnonzero, (~steps.terminal, steps.terminal)):
        if not len(rows):
            continue
        rewards = steps.reward[rows]
        distances = np.abs(rewards - np.median(rewards))
        # If most rewards are equal, the others are the signal and set the scale.
        ranked = np.sort(distances[distances > 1e-9 * distances.max()])
        if len(ranked) < _FEWEST_UNUSUAL:
            continue
        usual = max(usual, np.quantile(ranked, 1 - len(ranked) ** -0.5, method="lower"))
        beyond_gap = ranked[1:][ranked[1:] > np.maximum(_GAP * ranked[:-1], _FAR * usual)]
        if len(beyond_gap):
            worst, rest = distances.argmax(), rewards[distances < beyond_gap[0]]
            return (
                f"Extreme rewards: {locate(int(rows[worst]))} has the reward {rewards[worst]:.12g}, "
                f"while {len(rest):,} of {len(rows):,} lie between {rest.min():.4g} and {rest.max():.4g}. "
                "So few can steer the whole policy. Correct or drop them if they are errors, and "
                "otherwise log more such events."
            )
    return None
