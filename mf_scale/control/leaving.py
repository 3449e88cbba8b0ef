"""What it is worth when an agent leaves."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri

from mf_scale.control.features import AgentFeatures
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.errors import InputError
from mf_scale.runtime.blocks import spans

_AT_ONCE, _FALSE_ALARMS = 2**12, 0.004  # For each of the five kinds.
_REMEDY = (
    'Give leaving= the reward per step of one who has left, or leaving="ignore" if that is no loss.'
)


def checked_leaving(leaving: Any) -> float | str:
    if isinstance(leaving, Real) and math.isfinite(leaving) and not isinstance(leaving, bool):
        return float(leaving)
    if not isinstance(leaving, str) or leaving not in ("auto", "ignore"):
        raise InputError(f"leaving is {leaving!r}. {_REMEDY}")
    return leaving


def reward_after_leaving(
    leaving: float | str, rows: AgentRows, features: AgentFeatures, usual_reward: float
) -> float | None:
    """None if leaving does not count. By default it counts unless it is pure chance, and earns nothing."""
    has_rewards = not np.isnan(rows.rewards).any()
    if isinstance(leaving, float) and has_rewards:
        return leaving
    if leaving == "ignore" or not _can_be_predicted(rows, features):
        return None
    if not has_rewards:
        raise InputError(
            "Which agents leave depends on their state or action, and a reward for each step cannot "
            'show what that loses. Give each agent\'s reward, or leaving="ignore" if that is no loss.'
        )
    if usual_reward <= 0:
        raise InputError(
            "Which agents leave depends on their state or action, and as the rewards are mostly costs, "
            f"it would count as a gain. {_REMEDY}"
        )
    return 0.0


def counted_by_default() -> str:
    return (
        "Which agents leave depends on their state or action, so the fit counts them as earning "
        f"nothing from then on. {_REMEDY}"
    )


def _can_be_predicted(rows: AgentRows, features: AgentFeatures) -> bool:
    """By score tests within steps. Each kind of cause gets its own bound, so the few keep their power."""
    steps, stays = np.unique(rows.steps, return_inverse=True)[1], rows.stays
    surprises = torch.from_numpy(stays - (np.bincount(steps, stays) / np.bincount(steps))[steps])
    if not surprises.any():
        return False
    taken = torch.nn.functional.one_hot(torch.from_numpy(rows.actions)).double()
    factors = torch.nn.functional.pad(taken - taken.mean(0), (1, 0), value=1.0)
    sums = factors.new_zeros(3, factors.shape[1], features.width)
    for span in spans(len(stays), _AT_ONCE):
        own, part, luck = features(to_floats(rows.states[span])), factors[span].T, surprises[span]
        sums[0] += part * luck @ own
        sums[1] += (part * luck).square() @ own.square()
        sums[2] += part.square() @ own.square()
    # Either variance can be too small if leaving is rare.
    scores = sums[0].abs() / (sums[1].maximum(sums[2] * surprises.var()) + 1e-9).sqrt()
    kinds = (
        each for part in scores.tensor_split([1]) for each in part.tensor_split(features.cuts, 1)
    )
    return any((each > -ndtri(_FALSE_ALARMS / 2 / max(each.numel(), 1))).any() for each in kinds)
