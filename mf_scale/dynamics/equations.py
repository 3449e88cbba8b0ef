"""The normal equations of the dynamics, corrected for the sampling error e in the coordinates x.

A step y - x contains -e, and e is correlated with the features f(x, a). That is worst if an operator
acts on the true state, as the action then reveals e. By Stein's lemma the mean of f(x, a) e is that
of cov(e) @ grad f(x, a), so adding the latter removes the bias. A reward that follows the true state
contains -e times its gradient, and is corrected likewise.

If the operator acts on x itself, the action reveals nothing more. The mean of e given x is then added
to every action's targets, and the same lemma gives that mean.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import identity, second_moments
from mf_scale.dynamics.features import Features
from mf_scale.dynamics.local_noise import local_noise
from mf_scale.dynamics.observed import Observed
from mf_scale.dynamics.scatter import Scatter
from mf_scale.runtime.blocks import tile_rows
from mf_scale.runtime.devices import moved_to

# Fresh noise enters a step twice, so it is about half of a step's variance at most. If it seems to
# be more, the same agents are being followed, and their errors cancel.
MOST_NOISE = 0.6
_SHIFT = 1e-3  # For derivatives by finite differences.
_RIDGE = 1e-3
_LEFT_BY_FITTING = 0.6  # Of the variance of e, at least. The rough fit absorbs the rest.


@dataclass(frozen=True, eq=False)
class Equations:
    """With F the features, and W each target's precisions.

    Attributes:
        noise_weights: those of `local_noise`.
        reward_weights: those of a rough fit.
        true_share: 0 if rewards were computed from the sampled agents, as their errors then lack -e.
        on_sample: the chance that the operator acted on the sampled agents.
        mean_errors: the raw features' weights for each target's mean error, if that chance is not 0.
    """

    features: Features
    scatter: Scatter
    noise_weights: Tensor
    reward_weights: Tensor
    action_shares: Tensor
    true_share: float = 0.0
    on_sample: float = 0.0
    mean_errors: Tensor | None = None

    def with_true_share(self, rows: Observed, errors: Tensor) -> "Equations":
        """`errors` are those of the rough fit."""

        def rewards(shift: Tensor | float) -> Tensor:
            return self.features(rows.before + shift, rows.taken) @ self.reward_weights

        moved = torch.column_stack([rewards(each) for each in _SHIFT * identity(rows.before)])
        slopes = (moved - rewards(0.0)[:, None]) / _SHIFT
        expected = torch.einsum("mi,mij,mj->", slopes, self._fresh_noise(rows), slopes)
        found = (slopes * errors[:, : rows.width]).sum(1) @ errors[:, rows.width]
        share = found / (_LEFT_BY_FITTING * expected).clamp_min(1e-12)
        return replace(self, true_share=float(share.clamp(0, 1)))

    def with_on_sample(self, rows: Observed, chance: float) -> "Equations":
        raw, whitening = self.features.raw(rows.before), self.features.whitening
        directions = self._directions(rows, raw, whitening @ self.reward_weights[: len(whitening)])
        slopes = self.features.summed_slopes(rows.before, raw, directions) @ whitening / len(rows)
        gram = second_moments(raw @ whitening) + _RIDGE * identity(whitening)
        weights = whitening @ torch.linalg.solve(gram, slopes.T)
        return replace(self, on_sample=chance, mean_errors=weights)

    def to(self, device: torch.device) -> "Equations":
        features, scatter = moved_to(self.features, device), moved_to(self.scatter, device)
        return replace(moved_to(self, device), features=features, scatter=scatter)

    def sums(self, log: Observed, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's F.T W F and corrected F.T W y.

        Every row counts. A sample would hold too few of the actions that an operator rarely took.
        """
        features, every = self.features, identity(self.features.whitening)
        grams = moments = targets.new_zeros(())
        for action, taken in enumerate(log.design.effects):
            # One action's features are multiples of the shared ones, so only those are summed.
            copies = features.copied(every, taken.expand(len(every), -1))
            of_reward = features.whitening @ (copies @ self.reward_weights)
            shared_grams = every.new_zeros(targets.shape[1], *every.shape)
            raw_moments = every.new_zeros(shared_grams.shape[:2])
            for block in (log.action == action).nonzero()[:, 0].split(2 * tile_rows(every)):
                part = log.take(block)
                raw, precisions = features.raw(part.before), self.scatter.precisions(part)
                shared = raw @ features.whitening
                for gram, weight in zip(shared_grams, precisions.T, strict=True):
                    gram.addmm_(shared.T * weight, shared)
                raw_moments += self._raw_moments(part, raw, precisions, targets[block], of_reward)
            factors, places = copies.sum(0), copies.abs().argmax(0)
            grams = grams + shared_grams[:, places][:, :, places] * factors.outer(factors)
            moments = moments + raw_moments @ features.whitening @ copies
        return grams, moments

    def _raw_moments(
        self, rows: Observed, raw: Tensor, precisions: Tensor, targets: Tensor, of_reward: Tensor
    ) -> Tensor:
        points, factors = rows.before, precisions * targets
        directions = (1 - self.on_sample) * self._directions(rows, raw, of_reward)
        count = len(directions)
        for target, direction in enumerate(directions):
            moved = self.scatter.precisions(replace(rows, before=points + _SHIFT * direction))
            factors[:, target] += (moved[:, target] - precisions[:, target]) / _SHIFT
        if self.mean_errors is not None:
            factors[:, :count] += self.on_sample * precisions[:, :count] * (raw @ self.mean_errors)
        moments, weighted = factors.T @ raw, directions * precisions.T[:count, :, None]
        moments[:count] += self.features.summed_slopes(points, raw, weighted)
        return moments

    def _directions(self, rows: Observed, raw: Tensor, of_reward: Tensor) -> Tensor:
        """(k + 1, m, k) the errors' covariance with each step, and with the reward."""
        noise = self._fresh_noise(rows)
        pulls = (noise * self.features.gradient(rows.before, raw, of_reward)[:, None]).sum(2)
        return torch.cat([noise.movedim(1, 0), self.true_share * pulls[None]])

    def _fresh_noise(self, rows: Observed) -> Tensor:
        """(m, k, k) covariances."""
        noise = local_noise(rows.before, self.noise_weights)
        steps = self.scatter.variances(rows.before, self.action_shares.expand_as(rows.taken))
        variances = noise.diagonal(dim1=1, dim2=2)
        scales = (MOST_NOISE * steps[:, : rows.width] / variances).clamp(0, 1).sqrt()
        return noise * scales[:, :, None] * scales[:, None]
