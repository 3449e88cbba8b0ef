"""What a policy may lose by taking costly actions less often than the log has tried.

A harm that builds up slowly hardly shows while the log keeps heading it off. So the log cannot rule
out that those actions more than pay for themselves.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.coverage.softmax import is_uneven
from mf_scale.dynamics.learning.clues import blindness
from mf_scale.evaluation.balancing import Balancing
from mf_scale.evaluation.data import EvaluationData
from mf_scale.ridge.algebra import least_squares

MOST_ROWS, MOST_BLIND = 2**14, 0.5
SEES_MORE = (
    "The logged actions seem to follow something that the populations do not show. No model of this "
    "log can tell what another policy loses by not seeing it, so log that too."
)
_PAYBACK, _DELAY = 4, 3  # The harm that an action may head off over its cost, and how much later.
_SPARING = 0.1  # A quantile of the log's stretches. The most sparing ones may have had no need.
_FADED, _NEXT_FEW = 0.01, 0.6
_CLEARLY = 3.5  # In standard errors.


def onward(table: Tensor, follows: Tensor, rate: float) -> Tensor:
    """For each row, the discounted sum of its entry and of those that follow it in its episode."""
    rates, gap = pad(rate * follows[1:].to(table), (0, 1)), 1
    while rates.max() > _FADED:
        table = table + rates * table.roll(-gap)
        rates, gap = rates * rates.roll(-gap), 2 * gap
    return table


def slow_harms(
    region: Tensor, follows: Tensor, rewards: Tensor, counts: Tensor, gamma: float, gain: float
) -> np.ndarray:
    """(R,) those of taking each region of actions less often than the log's sparing stretches did.

    Args:
        region: (n, R) ones for the regions of the logged actions, in time order.
        follows: flags for the rows that follow the one before them.
        rewards, counts: (R,) what each region earns at once, and the policy's discounted steps in it.
        gain: what its mix of actions seems to gain over the log's. No more than that is in doubt.
    """
    shares = region.mean(0)
    costs = (rewards.max() - rewards) * (counts < counts.sum() * shares)
    savings = (counts.sum() * shares - counts) * costs
    # The actions that it cuts count together. Many a stretch lacks one, while few lack them all.
    swing = onward((region - shares) @ costs, follows, gamma).quantile(_SPARING)
    untried = max(float(savings.sum() + counts.sum() * (1 - gamma) * swing), 0.0)
    return _PAYBACK * gamma**_DELAY * at_most(savings.numpy(), min(untried, abs(gain)))


def at_most(parts: np.ndarray, total: float) -> np.ndarray:
    return parts * min(total / (parts.sum() or 1), 1)


class Operator(NamedTuple):
    """What the log shows, without dynamics, of an operator whose chances are unknown.

    Attributes:
        region, follows, rewards: as `slow_harms` takes them.
        sees_more: whether it seems to follow a lasting cause of the rewards that no column shows.
    """

    data: EvaluationData
    region: Tensor
    follows: Tensor
    rewards: Tensor
    sees_more: bool

    @classmethod
    def of(cls, data: EvaluationData, balancing: Balancing) -> "Operator | None":
        """None if the actions seem random, their chances are known, or the steps are not successive."""
        order, follows = data.timeline.order[:MOST_ROWS], data.timeline.follows[:MOST_ROWS]
        if data.steps.propensity is not None or 2 * follows.sum() < len(follows):
            return None
        tables = (
            data.actions.in_region[data.action[order]],
            follows,
            data.rewards[order] / data.units.scale,
        )
        region, is_next, rewards = map(torch.from_numpy, tables)
        signs = is_uneven(torch.from_numpy(balancing.shares[0])), has_rhythm(region, is_next)
        if not any(signs):
            return None
        causes = torch.column_stack([region, torch.from_numpy(balancing.of_states(order, 0))])
        effects = least_squares(causes, rewards)
        is_blind = blindness(rewards - causes @ effects, rewards, region, is_next) > MOST_BLIND
        at_once = data.units.scale * effects[: region.shape[1]]
        return cls(data, region, is_next, at_once, all(signs) and is_blind)

    def harms(self, visits: np.ndarray) -> np.ndarray:
        """Those of a policy with these weights on the rows."""
        data, region, follows, rewards, _ = self
        counts = torch.from_numpy(np.bincount(data.action, visits) @ data.actions.in_region).relu()
        gain = float((counts - counts.sum() * region.mean(0)) @ rewards)
        return slow_harms(region, follows, rewards, counts, data.endless_gamma, gain)


def has_rhythm(region: Tensor, follows: Tensor) -> bool:
    """Whether actions predict the next ones. They then follow something, even if no column shows it."""
    unusual = (region - region.mean(0)).T
    later = torch.stack([onward(each, follows, _NEXT_FEW) - each for each in unusual])
    products = unusual[:, None] * later
    return bool((products.sum(2).abs() > _CLEARLY * products.norm(dim=2)).any())
