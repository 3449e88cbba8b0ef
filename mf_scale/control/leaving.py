"""What it is worth when an agent leaves."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch

from mf_scale.control.features import AgentFeatures
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.errors import InputError
from mf_scale.ridge.algebra import by_action
from mf_scale.ridge.evidence import BlockRidge

_ROWS = 2**16
_LEAST_GAIN = 12  # In the squared errors of new rows, over their variance.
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
    rows = AgentRows(*(each[:_ROWS] for each in rows))
    steps, stays = np.unique(rows.steps, return_inverse=True)[1], rows.stays
    surprises = torch.from_numpy(stays - (np.bincount(steps, stays) / np.bincount(steps))[steps])
    if not surprises.any():
        return False
    own = features(to_floats(rows.states))
    plain, curved = own.tensor_split([1 + features.columns], dim=1)
    taken = torch.nn.functional.one_hot(torch.from_numpy(rows.actions)).double()
    blocks = [taken, plain[:, 1:], by_action(plain[:, 1:], taken), curved]
    fit = BlockRidge.fit([each for each in blocks if each.numel()], surprises[:, None])
    return bool(len(own) * (1 - fit.left_out_variances[0] / surprises.var()) > _LEAST_GAIN)
