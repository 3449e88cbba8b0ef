"""The normal equations of the dynamics, corrected for the sampling error e in the coordinates x.

A step y - x contains -e, and e is correlated with the features f(x, a). That is worst if an operator
acts on the true state, as the action then reveals e. By Stein's lemma the mean of f(x, a) e is that
of cov(e) @ grad f(x, a), so adding the latter removes the bias. A reward that follows the true state
contains -e times its gradient, and is corrected likewise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import identity
from mf_scale.dynamics.features import Features
from mf_scale.dynamics.local_noise import local_noise
from mf_scale.dynamics.observed import Observed
from mf_scale.dynamics.scatter import Scatter
from mf_scale.runtime.blocks import spans

# Fresh noise enters a step twice, so it is about half of a step's variance at most. If it seems to
# be more, the same agents are being followed, and their errors cancel.
MOST_NOISE = 0.6
_SHIFT = 1e-3  # For derivatives by finite differences.
_LEFT_BY_FITTING = 0.6  # Of the variance of e, at least. The rough fit absorbs the rest.
_ROWS_AT_ONCE, _PROBES = 1024, slice(2048)


@dataclass(frozen=True, eq=False)
class Equations:
    """`noise_weights` are those of `local_noise`, and `reward_weights` those of a rough fit."""

    features: Features
    scatter: Scatter
    noise_weights: Tensor
    reward_weights: Tensor
    action_shares: Tensor

    def sums(self, log: Observed, targets: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's F.T W F and F.T W y. `errors` are the rough fit's, on the sample."""
        moments = targets.new_zeros(targets.shape[1], len(self.reward_weights))
        grams = targets.new_zeros(*moments.shape, moments.shape[1])
        share = self._share_of_true_reward(log.take(_PROBES), errors[_PROBES])
        for span in spans(len(log), _ROWS_AT_ONCE):
            rows = log.take(span)
            design, weights = self._weighted(rows.before, rows)
            for gram, weight in zip(grams, weights.T, strict=True):
                gram.addmm_(design.T * weight, design)
            moments += (weights * targets[span]).T @ design
            pulls = torch.zeros_like(rows.before)  # cov(e) @ the reward's gradient
            for target, direction in enumerate([*self._fresh_noise(rows).unbind(1), pulls]):
                moved, moved_weights = self._weighted(rows.before + _SHIFT * direction, rows)
                change = moved_weights[:, target] @ moved - weights[:, target] @ design
                moments[target] += change / _SHIFT
                if target < rows.width:
                    pulls[:, target] = share * (moved - design) @ self.reward_weights / _SHIFT
        return grams, moments

    def _share_of_true_reward(self, rows: Observed, errors: Tensor) -> float:
        """0 if rewards were computed from the sampled agents, as their errors then lack -e."""

        def rewards(shift: Tensor | float) -> Tensor:
            return self.features(rows.before + shift, rows.taken) @ self.reward_weights

        moved = torch.column_stack([rewards(each) for each in _SHIFT * identity(rows.before)])
        slopes = (moved - rewards(0.0)[:, None]) / _SHIFT
        expected = torch.einsum("mi,mij,mj->", slopes, self._fresh_noise(rows), slopes)
        found = (slopes * errors[:, : rows.width]).sum(1) @ errors[:, rows.width]
        return float((found / (_LEFT_BY_FITTING * expected).clamp_min(1e-12)).clamp(0, 1))

    def _weighted(self, points: Tensor, rows: Observed) -> tuple[Tensor, Tensor]:
        """The features, and each target's precision."""
        weights = 1 / self.scatter.variances(points, rows.taken)
        weights[:, : rows.width] *= rows.continues[:, None]
        return self.features(points, rows.taken), weights

    def _fresh_noise(self, rows: Observed) -> Tensor:
        """(m, k, k) covariances."""
        noise = local_noise(rows.before, self.noise_weights)
        steps = self.scatter.variances(rows.before, self.action_shares.expand_as(rows.taken))
        variances = noise.diagonal(dim1=1, dim2=2)
        scales = (MOST_NOISE * steps[:, : rows.width] / variances).clamp(0, 1).sqrt()
        return noise * scales[:, :, None] * scales[:, None]
