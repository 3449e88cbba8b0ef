"""A model of an operator who has a rule, and sometimes acts at random instead."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.embedding.views.polynomials import monomials
from mf_scale.runtime.blocks import tile_entries
from mf_scale.storage.records import stored

_PRIOR, CURVATURE = 5.0, 0.3  # The deviation of a weight, and the share of it for a square.
_FIRST_STEPS, _LATER_STEPS = 12, 2
_LEAST_CURVATURE = 0.003
_EVEN_ENOUGH = 0.55  # The rarest action's chance, over an even one.
_DELIBERATE = 0.1  # The information, in nats, that the state gives about such an operator's action.


@stored()
@dataclass(frozen=True, eq=False)
class Softmax:
    """A multinomial logistic regression, mixed with an even chance of `exploration`."""

    weights: Tensor
    exploration: float

    @classmethod
    def fit(cls, design: Tensor, taken: Tensor, start: "Softmax | None" = None) -> "Softmax":
        """`taken` has a one in each row."""
        taken, count = taken.T.contiguous(), taken.shape[1]
        prior = torch.ones_like(design[0]).diag() / _PRIOR**2
        weights, exploration = design.new_zeros(design.shape[1], count), 0.2
        rows = tile_entries(design.device) // 2 // weights.numel() + 64
        if start is not None:
            weights, exploration = start.weights, start.exploration
        for _ in range(_LATER_STEPS if start else _FIRST_STEPS):
            # EM tells deliberate choices from explorations, and each action takes a Newton step.
            usual = (weights.T @ design.T).softmax(0)
            own = (1 - exploration) * (usual * taken).sum(0)
            meant = own / (own + exploration / count)
            scores = (meant * (taken - usual)) @ design - weights.T @ prior
            curvatures = meant * (usual * (1 - usual) + _LEAST_CURVATURE)
            blocks = zip(design.split(rows), curvatures.split(rows, dim=1), strict=True)
            information = sum(((x.T * each[:, None]) @ x for x, each in blocks), prior)
            weights = weights + (1 - 1 / count) * torch.linalg.solve(information, scores).T
            exploration = float((1 - meant).sum() + 1) / (len(meant) + 2)
        return cls(weights, exploration)

    def __call__(self, design: Tensor) -> Tensor:
        """(m, A) chances. Columns that the design lacks count as zero."""
        usual = (design @ self.weights[: design.shape[1]]).softmax(1)
        return self.exploration / usual.shape[1] + (1 - self.exploration) * usual

    def deliberation(self, design: Tensor) -> float:
        """1 for an operator who responds to the state, and 0 for a constant or a random one."""
        chances = self(design)
        information = (chances * (chances / chances.mean(0)).log()).sum(1).mean()
        by_chance = self.weights.numel() / (2 * len(design))
        return float(((information - by_chance) / _DELIBERATE).clamp(0, 1))


def quadratic_design(points: Tensor, curved: int) -> Tensor:
    """A softmax's inputs: a constant, the columns, and the products of the first `curved` ones."""
    products = CURVATURE * monomials(points[:, :curved], 2)
    return torch.cat([points.new_ones(points.shape[0], 1), points, products], dim=1)


def log_odds(chances: Tensor) -> Tensor:
    """Against each row's likeliest action."""
    return (chances / chances.amax(1, keepdim=True)).log()


def is_uneven(chances: Tensor) -> bool:
    return bool(chances.amin(1).mean() < _EVEN_ENOUGH / chances.shape[1])
