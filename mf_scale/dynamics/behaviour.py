"""What the operator's choices say about the state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import identity
from mf_scale.dynamics.observed import Layout, Observed
from mf_scale.embedding.views.polynomials import monomials

_PRIOR, _CURVATURE = 5.0, 0.3  # The deviation of a weight, and the share of it for a square.
_FIRST_STEPS, _LATER_STEPS = 12, 2
_LEAST_CURVATURE = 0.003
_DELIBERATE = 0.1  # The information, in nats, that the state gives about such an operator's action.
_SHIFT = 1e-4


@dataclass(frozen=True, eq=False)
class LoggingPolicy:
    """A softmax over the actions' regions, mixed with an even chance of `exploration`.

    An operator may follow the true state or the logged agents, so it gets both: the `looks` are the
    coordinates that the agents showed at this step and at the last, and then any earlier actions
    that the state leaves out.
    """

    layout: Layout
    weights: Tensor
    exploration: float

    @classmethod
    def fit(
        cls, rows: Observed, looks: Tensor | None = None, start: "LoggingPolicy | None" = None
    ) -> "LoggingPolicy":
        design, taken = _design(rows.layout, rows.before, looks), rows.region.T.contiguous()
        count, prior = len(taken), identity(design) / _PRIOR**2
        weights, exploration = design.new_zeros(design.shape[1], count), 0.2
        if start is not None:
            weights, exploration = start.weights, start.exploration
        for _ in range(_LATER_STEPS if start else _FIRST_STEPS):
            # EM tells deliberate choices from explorations, and each region takes a Newton step.
            usual = (weights.T @ design.T).softmax(0)
            own = (1 - exploration) * (usual * taken).sum(0)
            meant = own / (own + exploration / count)
            scores = (meant * (taken - usual)) @ design - weights.T @ prior
            curvatures = meant * (usual * (1 - usual) + _LEAST_CURVATURE)
            information = (design.T * curvatures[:, None]) @ design + prior
            weights = weights + (1 - 1 / count) * torch.linalg.solve(information, scores).T
            exploration = float((1 - meant).sum() + 1) / (len(meant) + 2)
        return cls(rows.layout, weights, exploration)

    def chances(self, states: Tensor, looks: Tensor | None = None) -> Tensor:
        design = _design(self.layout, states, looks)
        usual = (design @ self.weights[: design.shape[1]]).softmax(1)
        return self.exploration / usual.shape[1] + (1 - self.exploration) * usual

    def deliberation(self, rows: Observed) -> float:
        """1 for an operator who responds to the state, and 0 for a constant or a random one."""
        chances = self.chances(rows.before)
        information = (chances * (chances / chances.mean(0)).log()).sum(1).mean()
        by_chance = self.weights.numel() / (2 * len(rows))
        return float(((information - by_chance) / _DELIBERATE).clamp(0, 1))

    def evidence(self, rows: Observed, looks: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of each logged action's log chance in the moving columns, and its information."""
        chances = self.chances(rows.before, looks)
        shifts = _SHIFT * identity(rows.before)[: self.layout.moving]
        moved = torch.stack([self.chances(rows.before + each, looks) for each in shifts], dim=2)
        slopes = (moved / chances[:, :, None] - 1) / _SHIFT
        return (slopes * rows.region[:, :, None]).sum(1), slopes.mT @ (chances[:, :, None] * slopes)


def _design(layout: Layout, states: Tensor, looks: Tensor | None) -> Tensor:
    own = states[:, : layout.seen].repeat(1, 2)
    parts = [
        torch.ones_like(own[:, :1]),
        states,
        _CURVATURE * monomials(states[:, : layout.present], 2),
    ]
    if looks is not None:
        parts += [looks[:, : own.shape[1]] - own, _CURVATURE * looks[:, own.shape[1] :]]
    return torch.cat(parts, dim=1)
