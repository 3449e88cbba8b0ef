"""Which states count as near each other, and where the planner puts its anchors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.model.observed import Observed
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.ridge.algebra import identity, least_squares, second_moments
from mf_scale.ridge.pivoting import farthest_points
from mf_scale.storage.records import stored

_PER_COORDINATE, _MOST_PAIRS, _FEWEST = 128, 2048, 256
_WITHIN = 0.75  # Of the anchors in the log. The others are drawn at random, so where it is dense.
_AROUND = 0.15  # Of all anchors, if the log is narrow.
_NEAREST, _FARTHEST = 1.3, 3.0  # How far logged states are stretched, to lie around the log.
_SPACING = 3e-4
_PROBES, _STEPS_AHEAD, _LEAST_SHARE = 512, 5, 2e-3


def lengthscale(width: float) -> float:
    """Long, so that interpolation is nearly by a spline."""
    return 2 * width**0.5


@stored()
@dataclass(frozen=True, eq=False)
class Metric:
    """Maps states to the input of a kernel whose lengthscale is one."""

    weights: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return states @ self.weights

    @property
    def width(self) -> int:
        return self.weights.shape[1]


def anchors_and_metric(
    sample: Observed, dynamics: Dynamics, is_narrow: bool
) -> tuple[Tensor, Metric]:
    """Random actions have been wherever a policy can go. Any other log `is_narrow`."""
    states, layout = _candidates(sample), dynamics.layout
    weights, width = identity(states), float(sample.width)
    if layout.lags or layout.hidden:
        weights = _by_futures(states[:_PROBES], sample, dynamics)
        width = float((states @ weights).var(0).sum())
    metric = Metric(weights / lengthscale(width))
    count = min(_PER_COORDINATE * metric.width, max(_MOST_PAIRS // sample.actions, _FEWEST))
    around = states[:0]
    if is_narrow:
        far = _stretched(states[:_PROBES], sample, dynamics)
        around = far[farthest_points(metric(far), round(_AROUND * count), _SPACING)]
        count -= round(_AROUND * count)
    within = states[farthest_points(metric(states), round(_WITHIN * count), _SPACING)]
    return torch.cat([within, states[: round((1 - _WITHIN) * count)], around]), metric


def _stretched(states: Tensor, sample: Observed, dynamics: Dynamics) -> Tensor:
    far = states.clone()
    moving = far[:, : dynamics.layout.moving]
    stretches = torch.linspace(_NEAREST, _FARTHEST, len(far), dtype=far.dtype, device=far.device)
    moving += (moving - moving.mean(0)) * (stretches[:, None] - 1)
    # Where the model sees better rewards out there, they would lure the policy toward a mirage.
    usual = sample.taken.mean(0).expand(len(far), -1)
    gains = dynamics(far, usual).rewards - dynamics(states, usual).rewards
    return far[gains <= gains.min().relu()]


def _candidates(sample: Observed) -> Tensor:
    """Logged states. Some get other earlier actions, as a new policy will take them in other orders."""
    states, layout = torch.cat([sample.before, sample.after]), sample.layout
    rows = states[::2]
    drawn = np.random.default_rng(0).integers(sample.actions, size=(len(rows), layout.lags))
    rows[:, layout.present :] = sample.design.lasting[drawn].flatten(1)
    return states


def _by_futures(states: Tensor, sample: Observed, dynamics: Dynamics) -> Tensor:
    """States are near if their coordinates and rewards will be. Hidden causes count only in that way."""
    layout, futures, ahead = dynamics.layout, [], states
    usual = sample.design.effects.mean(0).expand(len(states), -1)
    for _ in range(layout.lags + _STEPS_AHEAD):
        draws, rewards, _ = dynamics(ahead, usual)
        futures += [ahead[:, : layout.seen], rewards]
        ahead = draws.mean(0)
    table, centred = torch.column_stack(futures), states - states.mean(0)
    weights = least_squares(centred, table - table.mean(0), ridge=1e-3)
    context = identity(states)[:, layout.moving : layout.present]
    weights -= context @ context.T @ weights
    variances, directions = torch.linalg.eigh(second_moments(centred @ weights))
    kept = variances > _LEAST_SHARE * variances[-1]
    # Faint directions are stretched, as they may still decide between actions.
    scales = (variances[kept] / variances[-1]) ** 0.25 * variances[kept].rsqrt()
    return torch.cat([weights @ directions[:, kept] * scales, context], dim=1)
