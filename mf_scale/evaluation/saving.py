"""What a policy may lose by taking costly actions less often than the log has tried.

A harm that builds up slowly hardly shows while the log keeps heading it off. So the log cannot rule
out that those actions more than pay for themselves.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.coverage.softmax import is_uneven
from mf_scale.evaluation.balancing import Balancing
from mf_scale.evaluation.data import EvaluationData
from mf_scale.ridge.algebra import least_squares

PAYBACK = 3  # The harm that an action may head off, over its cost.
MOST_ROWS = 2**14
_SPARING = 0.2  # A quantile of the log's stretches. The most sparing ones may have had no need.
_FADED = 0.01


def onward(table: Tensor, follows: Tensor, rate: float) -> Tensor:
    """For each row, the discounted sum of its entry and of those that follow it in its episode."""
    rates, gap = pad(rate * follows[1:].to(table), (0, 1)), 1
    while rates.max() > _FADED:
        table = table + rates * table.roll(-gap)
        rates, gap = rates * rates.roll(-gap), 2 * gap
    return table


def untried_saving(
    region: Tensor, follows: Tensor, rewards: Tensor, counts: Tensor, gamma: float
) -> float:
    """The cost of the steps by which a policy takes each action less than any usual stretch did.

    Args:
        region: (n, R) ones for the regions of the logged actions, in time order.
        follows: flags for the rows that follow the one before them.
        rewards, counts: (R,) what each region earns at once, and the policy's discounted steps in it.
    """
    shares = region.mean(0)
    swings = [onward(each, follows, gamma).quantile(_SPARING) for each in (region - shares).T]
    tried = counts.sum() * (shares + (1 - gamma) * torch.stack(swings))
    return float((tried - counts).relu() @ (rewards.max() - rewards))


def shortfall_without_dynamics(
    data: EvaluationData, balancing: Balancing, visits: np.ndarray
) -> float:
    """For a policy with these weights on the rows, if the log has the runs of an operator."""
    order, follows = (each[:MOST_ROWS] for each in data.timeline[:2])
    if follows.mean() < 0.5 or not is_uneven(torch.from_numpy(balancing.shares[0])):
        return 0.0
    regions = data.actions.in_region
    region = torch.from_numpy(regions[data.action[order]])
    causes = torch.column_stack([region, torch.from_numpy(balancing.of_states(order, 0))])
    rewards = least_squares(causes, torch.from_numpy(data.rewards[order]))[: regions.shape[1]]
    counts = torch.from_numpy(np.bincount(data.action, visits) @ regions).relu()
    saving = untried_saving(region, torch.from_numpy(follows), rewards, counts, data.endless_gamma)
    return PAYBACK * saving
