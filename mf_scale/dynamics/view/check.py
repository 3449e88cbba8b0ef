"""Tests fitted dynamics against the logged transitions."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.dynamics.model.observed import Observed
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.dynamics.planning.anchors import AnchorProblem, Backups
from mf_scale.embedding.views.polynomials import squashed
from mf_scale.ridge.algebra import by_action, residuals
from mf_scale.ridge.evidence import LEAST_VARIANCE, BlockRidge

_CLEAREST = 16
# A pattern is harmless if it is small beside these shares of the targets' and reward's variance.
_NEGLIGIBLE = 0.005, 0.05
_KEPT_QUANTILE = 0.97  # A few huge residuals would be fitted, and pass for a pattern.
_STANDARD_ERRORS = 2
_MOST_MISSED, _MOST_UNSEEN, _MOST_BIAS = 0.1, 0.1, 0.03
_LENIENCE = 2
_NOTICEABLE, _MOST_FOLLOWED, _MOST_MASKED = 0.015, 0.04, 0.2


class Verdict(NamedTuple):
    """What the dynamics get wrong, and right.

    Attributes:
        missed: what a direct regression finds in the Bellman residuals, as a share of their
            variance. Or, if it is more, what it finds in the reward's, of the predictable reward.
        unseen: the size of the actions' effects on the reward that depend on something left out.
        bias: the error in an action's mean backup that comes from the shape of its shocks.
        followed: if something is missed, what the rivals explain of the logged actions, beyond the
            coordinates. The actions then get the credit or the blame for it.
        masked: likewise, what they explain of the masks that the next decision has to keep.
        explained: what the dynamics explain of the Bellman targets' variance, within each action.

    `unseen` and `bias` are relative to a typical gap between actions.
    """

    missed: float
    unseen: float
    bias: float
    followed: float
    masked: float
    explained: float

    @property
    def excess(self) -> float:
        """The worst fault, as a multiple of what is tolerated."""
        return max(self._faults)[0]

    @property
    def fault(self) -> str | None:
        """What the dynamics do wrong, if it is more than is tolerated."""
        return max(self._faults)[1] if self.excess > 1 else None

    @property
    def is_tolerable(self) -> bool:
        """Memory explains some misfit, but nothing makes up for a coordinate that is left out."""
        return (
            self._replace(missed=self.missed / _LENIENCE, bias=self.bias / _LENIENCE).fault is None
        )

    @property
    def _faults(self) -> list[tuple[float, str]]:
        return [
            (self.missed / _MOST_MISSED, f"miss {self.missed:.0%} of what can be predicted"),
            (self.unseen / _MOST_UNSEEN, "leave out something that decides between the actions"),
            (self.followed / _MOST_FOLLOWED, "leave out something that the logged actions follow"),
            (
                self.masked / _MOST_MASKED,
                "leave out something that decides which actions are allowed",
            ),
            (self.bias / _MOST_BIAS, "misjudge the shape of the shocks"),
        ]


def check(sample: Observed, dynamics: Dynamics, rivals: Tensor, gamma: float) -> Verdict:
    """`dynamics` are not yet corrected for noise, so they should predict the logged coordinates.

    `rivals` are all that is measured clearly in each row's population, clearest first.
    """
    problem = AnchorProblem.of(sample, dynamics, gamma)
    q = problem.optimal_q(problem.rewards)
    targets, errors, curvature, of_rewards = Backups.of(sample, dynamics, problem, q)
    gap = (problem.shares(sample.before) @ (q.amax(1) - q.amin(1))).clamp_min(1e-3)

    limit, rivals = errors.abs().quantile(_KEPT_QUANTILE), squashed(rivals)
    both = torch.column_stack([errors.clamp(-limit, limit), of_rewards])
    own = dynamics.features.shared(sample.before)
    others = [*filter(torch.numel, rivals.tensor_split([_CLEAREST // 2], dim=1))]
    shared = [sample.taken, *others, own[-1]]
    specific = by_action(rivals[:, :_CLEAREST], sample.taken)
    left = BlockRidge.fit([*shared, specific], both).left_out_variances
    unseen = (BlockRidge.fit(shared, of_rewards[:, None]).left_out_variances - left[1]).clamp_min(0)

    found = (both.var(0) - left).clamp_min(0)
    within = residuals(sample.taken, torch.column_stack([targets, sample.rewards])).var(0)
    predictable = (within[1] - of_rewards.var()).clamp_min(0) + found[1]
    scales = torch.stack([both[:, 0].var(), predictable]) + within.new_tensor(_NEGLIGIBLE) * within

    region = sample.region
    counts = region.sum(0).clamp_min(1)
    means = curvature @ region / counts
    chance = _STANDARD_ERRORS * (curvature.square() @ region).sqrt() / counts
    used = max(each.freedom for each in dynamics.posteriors) / len(sample)
    masks = sample.varying_masks
    missed = float((found / (scales + LEAST_VARIANCE)).max())
    return Verdict(
        missed,
        float(unseen.sqrt() / gap),
        float((means.abs() - chance).max().clamp_min(0) / gap),
        _gain(own, others, region - region.mean(0)) if missed > _NOTICEABLE else 0.0,
        _gain([sample.taken, *own], others, masks) if masks.numel() else 0.0,
        max(float(1 - errors.var() / (1 - used) ** 2 / (within[0] + LEAST_VARIANCE)), 0),
    )


def _gain(blocks: list[Tensor], more: list[Tensor], targets: Tensor) -> float:
    """The share of a regression's error that `more` blocks remove."""
    before, after = (
        BlockRidge.fit(each, targets).left_out_variances.sum() for each in (blocks, blocks + more)
    )
    return float(1 - after / (before + LEAST_VARIANCE))
