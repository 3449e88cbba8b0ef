"""Sparse regressions: of one number per step on the embedding, and of agents' outcomes on factors."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.ridge.algebra import identity
from mf_scale.ridge.evidence import Posterior

RIDGE, _FIRST_RIDGE = 1.0, 50.0  # In agents.
_EVIDENCE_STEPS, _SCEPTICISM = 10, 0.3


class Fit(NamedTuple):
    """`left_out` is each row's prediction from the others, and `noise` the unexplained variance."""

    intercept: Tensor
    weights: Tensor
    left_out: Tensor
    noise: Tensor


def fit_sparse(
    design: Tensor, blocks: Tensor, targets: Tensor, variances: Tensor, scales: Tensor | float = 1.0
) -> Fit:
    """Each block of features gets its likeliest prior, which all but removes the useless ones.

    A row's noise has its known variance in `variances`, and an unknown one that all rows share.
    The total is then divided by the square of the row's entry in `scales`.
    """
    spread = targets.var().clamp_min(1e-300)
    extra, priors = spread / 4, spread.expand(int(blocks.max()) + 1)
    for _ in range(_EVIDENCE_STEPS):
        precisions = scales**2 / (variances + extra)
        shares = precisions / precisions.sum()
        centre, mean = shares @ design, shares @ targets
        weighted = (design - centre) * precisions.sqrt()[:, None]
        moment = weighted.T @ ((targets - mean) * precisions.sqrt())
        fit = Posterior.of(weighted.T @ weighted, moment, blocks, priors, spread / 30)
        errors, priors = targets - mean - (design - centre) @ fit.mean, fit.priors
        misfit = precisions @ errors.square() / max(len(targets) - 1 - fit.freedom, 1)
        extra = (extra * misfit + (misfit - 1) * variances.median()).clamp_min(1e-6 * spread)
    whitened = torch.linalg.solve_triangular(fit.lower, weighted.T, upper=False)
    leverages = shares + whitened.square().sum(0)
    left_out = targets - errors / (1 - leverages).clamp_min(1e-3)
    return Fit(mean - centre @ fit.mean, fit.mean, left_out, variances + extra)


class JointDesign(NamedTuple):
    """The steps' embeddings for each action, and summed over the actions, in blocks.

    Agents tend to affect each other through something simple, such as the share that takes one
    action. That is then a block or two of this design.
    """

    table: Tensor
    blocks: Tensor
    mixing: Tensor

    @classmethod
    def of(cls, joint: Tensor, own: Tensor) -> "JointDesign":
        """`own` numbers the blocks of an agent's features."""
        actions = joint.shape[1]
        mixing = torch.cat([joint.new_ones(actions).diag(), joint.new_ones(1, actions)])
        mixing /= joint.var(0).max().sqrt().clamp_min(1e-6)
        blocks = own + (own.max() + 1) * own.new_tensor(range(actions + 1))[:, None]
        return cls((mixing @ joint).flatten(1), blocks.flatten(), mixing)

    def on_joint(self, weights: Tensor) -> Tensor:
        """(A, D) the same function, as weights for an embedding."""
        return self.mixing.T @ weights[: len(self.blocks)].view(len(self.mixing), -1)


def normal_equations(factors: Tensor, grams: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """For each action, those of a regression of agents' outcomes on (n, K) factors times their features."""
    products = factors[:, :, None] * factors[:, None]
    system = torch.einsum("nkl,nade->akdle", products, grams).flatten(3).flatten(1, 2)
    return system, torch.einsum("nk,nado->akdo", factors, moments).flatten(1, 2)


def fit_effects(
    system: Tensor, sides: Tensor, blocks: Tensor, cuts: list[int]
) -> tuple[Tensor, float]:
    """Solves those equations, for outcomes with a noise of one. Also gives the factors' degrees of freedom.

    The first factor is the constant. For each other one, each action, each block of features and each
    group of outcomes between the `cuts`, the effect gets its likeliest prior, which is often none.
    """
    width, found, freedom = len(blocks), [], 0.0
    blocks = torch.cat([blocks + k * (blocks.max() + 1) for k in range(system.shape[1] // width)])
    member = identity(system[0, 0, : blocks.max() + 1])[blocks]
    for group in filter(torch.numel, sides.tensor_split(cuts, dim=2)):
        ridges = torch.full_like(system[:, 0], _FIRST_RIDGE)
        for _ in range(_EVIDENCE_STEPS):
            ridges[:, :width] = RIDGE
            covariance = torch.cholesky_inverse(torch.linalg.cholesky(system + ridges.diag_embed()))
            weights, used = covariance @ group, 1 - covariance.diagonal(dim1=1, dim2=2) * ridges
            ridges = (used @ member + _SCEPTICISM) / (weights.square().mean(2) @ member + 1e-9)
            ridges = ridges.clamp_min(RIDGE)[:, blocks]
        found.append(weights)
        freedom += float(used[:, width:].sum()) * group.shape[2]
    return torch.cat(found, dim=2), freedom
