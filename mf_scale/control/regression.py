"""Sparse regressions: of one number per step on the embedding, and of agents' outcomes on factors."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.ridge.algebra import identity
from mf_scale.ridge.evidence import LEAST_VARIANCE, Posterior, block_numbers, maximise_evidence

RIDGE = 1.0  # In agents.
_EVIDENCE_STEPS = 10  # Enough to all but remove a useless block.
_SPARSITY = 1 / 30  # Scales the prior that such a block keeps.


class StepRegression(NamedTuple):
    """Of one number per step. `left_out` is each step's prediction from the others' slopes."""

    intercept: Tensor
    weights: Tensor
    left_out: Tensor

    @classmethod
    def fit(cls, blocks: list[Tensor], targets: Tensor, precisions: Tensor) -> "StepRegression":
        """Only the ratios of the steps' `precisions` matter."""
        design, shares = torch.cat(blocks, dim=1), precisions / precisions.sum()
        centre, mean = shares @ design, shares @ targets
        roots = (precisions / precisions.mean()).sqrt()
        unit = (roots * (targets - mean)).std().clamp_min(1e-12)
        weighted, wanted = roots[:, None] * (design - centre), roots * (targets - mean) / unit

        def noise_after(fit: Posterior) -> Tensor:
            squares = (wanted - weighted @ fit.mean).square().sum()
            return squares / max(len(wanted) - 1 - fit.freedom, 1) + LEAST_VARIANCE

        gram, moment, numbers = weighted.T @ weighted, wanted @ weighted, block_numbers(blocks)
        posterior = maximise_evidence(
            gram, moment, numbers, _EVIDENCE_STEPS, _SPARSITY, noise_after
        )
        whitened = torch.linalg.solve_triangular(posterior.lower, weighted.T, upper=False)
        leverages = shares + whitened.square().sum(0) / noise_after(posterior)
        weights = unit * posterior.mean
        errors = targets - mean - (design - centre) @ weights
        left_out = targets - errors / (1 - leverages).clamp_min(1e-3)
        # The others' mean is lower wherever a target is higher, so on its own it would give that away.
        left_out += (targets - mean) * shares / (1 - shares)
        return cls(mean - centre @ weights, weights, left_out)


class JointDesign(NamedTuple):
    """The steps' embeddings, summed over the actions and for each but the commonest, in blocks.

    Agents tend to affect each other through something simple, such as the share that takes one
    action. That is then a block or two of this design.
    """

    blocks: list[Tensor]
    mixing: Tensor

    @classmethod
    def of(cls, joint: Tensor, own: Tensor) -> "JointDesign":
        """`own` numbers the blocks of an agent's features."""
        actions = joint.shape[1]
        mixing = joint.new_ones(actions).diag()
        # Beside the sum, that action's own block would pass for it, and give the others false effects.
        mixing[joint[:, :, 0].mean(0).argmax()] = 1
        mixing /= joint.var(0).max().sqrt().clamp_min(1e-6)
        widths, tables = own.bincount().tolist(), (mixing @ joint).unbind(1)
        return cls([block for table in tables for block in table.split(widths, dim=1)], mixing)

    def on_joint(self, weights: Tensor) -> Tensor:
        """The same function, as weights for a flattened embedding."""
        return (self.mixing.T @ weights.view(len(self.mixing), -1)).flatten()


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
    width = len(blocks)
    own, cross = system[:, :width, :width], system[:, :width, width:]
    own = own + RIDGE * identity(own)
    usual = torch.linalg.solve(own, sides[:, :width])
    if not cross.numel():
        return usual, 0.0
    # The constant's weights have a fixed prior, so they are integrated out.
    shifts = torch.linalg.solve(own, cross)
    grams = system[:, width:, width:] - cross.mT @ shifts
    moments = sides[:, width:] - cross.mT @ usual
    blocks = torch.cat([blocks + k * (blocks.max() + 1) for k in range(cross.shape[2] // width)])
    effects, freedom = torch.empty_like(moments), 0.0
    for action, gram in enumerate(grams):
        for start, stop in pairwise(sorted({0, *cuts, sides.shape[2]})):
            fit = maximise_evidence(gram, moments[action, :, start:stop], blocks, _EVIDENCE_STEPS)
            effects[action, :, start:stop] = fit.mean
            freedom += fit.freedom * (stop - start)
    return torch.cat([usual - shifts @ effects, effects], dim=1), freedom
