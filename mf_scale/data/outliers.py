"""Finds the few rewards that lie so far from the rest that they would dominate a fit."""

from collections.abc import Callable

import numpy as np

from mf_scale.data.steps import Steps

_FEWEST_ROWS = 25
_FAR = 8  # In the distance from the median that all but the square root of the rows stay within.


def extreme_rewards(steps: Steps, locate: Callable[[int], str]) -> str | None:
    """A warning's text, if there are such rewards. `locate` says where a transition came from."""
    # An episode's end often has its own scale of reward, such as a prize.
    for rows in map(np.flatnonzero, (~steps.terminal, steps.terminal)):
        if len(rows) < _FEWEST_ROWS:
            continue
        rewards = steps.reward[rows]
        distances = np.abs(rewards - np.median(rewards))
        usual = np.quantile(distances, 1 - len(rows) ** -0.5, method="lower")
        is_far = distances > _FAR * usual
        # If the rest are all equal, the few are the only signal.
        if usual > 1e-9 * distances.max() and is_far.any():
            worst, rest = distances.argmax(), rewards[~is_far]
            return (
                f"Extreme rewards: {locate(int(rows[worst]))} has the reward {rewards[worst]:.12g}, while "
                f"all but {is_far.sum():,} of {len(rows):,} lie between {rest.min():.4g} and "
                f"{rest.max():.4g}. So few can steer the whole policy. Correct or drop them if they are "
                "errors, and otherwise log more such events."
            )
    return None
