"""Which coordinates of a population the actions can move."""

import torch
from torch import Tensor

from mf_scale.embedding.views.base import RESOLUTION


def steered(before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
    """Flags the coordinates whose change is mostly set by the action and the other coordinates."""
    before, after = before - before.mean(0), after - after.mean(0)
    causes = before.shape[1] + int(actions.max()) + 1
    if len(before) < 4 * causes:  # So few rows would fit anything.
        return torch.ones_like(before[0], dtype=torch.bool)
    slopes = (before * after).sum(0) / before.square().sum(0).clamp_min(1e-300)
    given_its_past = (after - slopes * before).square().sum(0)
    given_all = linear_residuals(before, actions, after).square().sum(0)
    return given_all + len(after) * RESOLUTION**2 < given_its_past / 2


def linear_residuals(before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
    """What is left of `after` by a linear fit on `before` and the action."""
    causes = torch.cat([before, torch.nn.functional.one_hot(actions).to(before)], dim=1)
    return after - causes @ (torch.linalg.pinv(causes, rtol=1e-6) @ after)
