"""Tests fitted dynamics against the logged transitions."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import by_action, residuals
from mf_scale.dynamics.anchors import AnchorProblem, Interpolation
from mf_scale.dynamics.model import Dynamics
from mf_scale.dynamics.observed import Observed
from mf_scale.embedding.views.polynomials import squashed, with_constant
from mf_scale.ridge.evidence import LEAST_VARIANCE, BlockRidge

_CLEAREST = 16
# A pattern is harmless if it is small beside these shares of the targets' and reward's variance.
_NEGLIGIBLE = 0.005, 0.05
_KEPT_QUANTILE = 0.97  # A few huge residuals would be fitted, and pass for a pattern.


class Verdict(NamedTuple):
    """Shares of variance.

    Attributes:
        missed: what a direct regression finds in the Bellman residuals, as a share of them. Or, if
            it is more, what it finds in the reward's, as a share of the predictable reward.
        explained: what the dynamics explain of the Bellman targets, within each action.
    """

    missed: float
    explained: float


def check(sample: Observed, dynamics: Dynamics, rivals: Tensor, gamma: float) -> Verdict:
    """`rivals` are all that is measured clearly in each row's population, clearest first."""
    problem = AnchorProblem.of(sample, dynamics, gamma)
    targets, errors = backups(sample, dynamics, problem, problem.optimal_q(problem.rewards))
    limit = errors.abs().quantile(_KEPT_QUANTILE)
    of_rewards = sample.rewards - dynamics(sample.before, sample.taken).rewards
    # The dynamics are those of the true coordinates, so on noisy ones a slope is left by design.
    linear, rivals = with_constant(sample.before), squashed(rivals)
    both = residuals(linear, torch.column_stack([errors.clamp(-limit, limit), of_rewards]))
    blocks = [
        *rivals.tensor_split([_CLEAREST // 2], dim=1),
        by_action(rivals[:, :_CLEAREST], sample.taken),
        *dynamics.features.blocks(sample.before, sample.taken)[-4:],
    ]
    blocks = [residuals(linear, each) for each in blocks if each.shape[1]]
    found = both.var(0) - BlockRidge.fit(blocks, both).left_out_variances
    within = residuals(sample.taken, torch.column_stack([targets, sample.rewards])).var(0)
    predictable = (within[1] - both[:, 1].var()).clamp_min(0) + found[1].clamp_min(0)
    scales = torch.stack([both[:, 0].var(), predictable]) + within.new_tensor(_NEGLIGIBLE) * within
    missed = found / (scales + LEAST_VARIANCE)
    used = max(each.freedom for each in dynamics.posteriors) / len(sample)
    explained = 1 - errors.var() / (1 - used) ** 2 / (within[0] + LEAST_VARIANCE)
    return Verdict(max(float(missed.max()), 0), max(float(explained), 0))


def backups(
    sample: Observed, dynamics: Dynamics, problem: AnchorProblem, q: Tensor
) -> tuple[Tensor, Tensor]:
    """The Bellman targets of the logged transitions, and by how much they exceed the model's."""
    interpolation, values = Interpolation(problem.anchors), problem.best(q)[:, None]
    draws, rewards, continues = dynamics(sample.before, sample.taken)
    later = interpolation(values, draws.flatten(0, 1)).view(len(draws), -1).mean(0)
    reached = interpolation(q, sample.after).masked_fill(~sample.allowed, -torch.inf).amax(1)
    targets = sample.rewards + problem.gamma * sample.continues * reached
    return targets, targets - rewards - problem.gamma * continues * later
