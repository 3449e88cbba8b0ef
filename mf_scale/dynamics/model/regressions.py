"""The fitted dynamics: each action's step, its reward, and its chance of ending the episode."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.features import Features, Surface
from mf_scale.dynamics.model.observed import Layout, Observed
from mf_scale.dynamics.model.residual_variance import ResidualVariance
from mf_scale.ridge.algebra import cubature, identity
from mf_scale.ridge.evidence import BlockRidge, Posterior, weights_of

_ROWS_PER_NEIGHBOUR, _FEWEST_NEIGHBOURS = 128, 4


class Outcomes(NamedTuple):
    """What follows m pairs. `draws` are (any, m, width) equally likely next states."""

    draws: Tensor
    rewards: Tensor
    continues: Tensor


@dataclass(frozen=True, eq=False)
class Dynamics:
    """Functions of the true state.

    Attributes:
        posteriors: one for the step in each moving column, the reward, and the ending if there is any.
        sample: logged rows. A context goes on as it did in those whose context is nearest.
    """

    layout: Layout
    features: Features
    posteriors: list[Posterior]
    variance: ResidualVariance
    mean_reward: float
    sample: Observed

    @classmethod
    def rough(cls, sample: Observed, features: Features) -> "Dynamics":
        """Plain regressions, which take the rows' states for the true ones."""
        mean_reward, moving = float(sample.rewards.mean()), sample.layout.moving
        targets = _targets(sample, mean_reward, can_end=not sample.continues.all())
        fit = BlockRidge.fit(features.blocks(sample.before, sample.taken), targets)
        errors = fit.residuals * fit.inflation.sqrt()
        errors[:, :moving] *= (sample.continues / sample.continues.mean().sqrt())[:, None]
        variance = ResidualVariance.fit(sample.layout, sample.before, sample.taken, errors)
        return cls(sample.layout, features, fit.posteriors, variance, mean_reward, sample)

    @cached_property
    def surface(self) -> Surface:
        return self.features.surface(weights_of(self.posteriors))

    @property
    def shocks(self) -> Tensor:
        """The covariance of a typical step."""
        return self.variance.covariance[: self.layout.moving, : self.layout.moving]

    def targets(self, rows: Observed) -> Tensor:
        return _targets(rows, self.mean_reward, len(self.posteriors) > self.layout.moving + 1)

    def __call__(self, states: Tensor, taken: Tensor) -> Outcomes:
        layout, moving = self.layout, self.layout.moving
        steps, rewards, ends = self.surface(states, taken).tensor_split([moving, moving + 1], dim=1)
        drifts, spreads = self._context_steps(states[:, moving : layout.present])
        means = states[:, : layout.present] + torch.cat([steps, drifts], dim=1)
        means = torch.cat([means, layout.next_past(states, taken)], dim=1)
        scales = torch.cat([self.variance.ratios(states, taken)[:, :moving].sqrt(), spreads], dim=1)
        shocks = cubature(torch.block_diag(self.shocks, identity(spreads)))[:, None] * scales
        draws = means + pad(shocks, (0, states.shape[1] - layout.present))
        return Outcomes(draws, self.mean_reward + rewards[:, 0], (1 - ends.sum(1)).clamp(0, 1))

    def _context_steps(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation of the next change."""
        if not self.layout.context:
            return context, context
        tree, changes = self._context_changes
        count = min(max(len(changes) // _ROWS_PER_NEIGHBOUR, _FEWEST_NEIGHBOURS), len(changes))
        changes = changes[tree.query(context.numpy(), range(1, count + 1))[1]]
        return changes.mean(1), changes.std(1, correction=0)

    @cached_property
    def _context_changes(self) -> tuple[KDTree, Tensor]:
        going = self.sample.take(self.sample.continues > 0)
        own = slice(self.layout.moving, self.layout.present)
        return KDTree(going.before[:, own].numpy()), (going.after - going.before)[:, own]


def _targets(log: Observed, mean_reward: float, can_end: bool) -> Tensor:
    steps = (log.after - log.before)[:, : log.layout.moving]
    endings = [1 - log.continues] if can_end else []
    return torch.column_stack([steps, log.rewards - mean_reward, *endings])
