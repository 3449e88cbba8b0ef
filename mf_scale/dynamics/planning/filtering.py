"""Tracks the hidden state of running episodes, by an extended Kalman filter."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.features import Surface
from mf_scale.dynamics.model.local_noise import LocalNoise
from mf_scale.dynamics.model.observed import Layout
from mf_scale.dynamics.model.residual_variance import ResidualVariance
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.dynamics.planning.geometry import Metric
from mf_scale.dynamics.planning.quota import Quota
from mf_scale.ridge.algebra import whitening
from mf_scale.storage.records import stored

_SHIFT = 0.1
_MOST_SURPRISE = 3  # In deviations. Beyond it the state has jumped, and the agents are believed.


@stored()
@dataclass(frozen=True, eq=False)
class Filter:
    """A belief is [1, the state, its moving columns' covariance, any debts]. Zeros begin an episode.

    Attributes:
        whitening: that of the typical noise.
        start, spread: the mean and covariance of the moving columns in a new episode.
        effects: (1 + A, K) the features of an unknown action, and of each known one.
        columns: of a state.
    """

    layout: Layout
    steps: Surface
    variance: ResidualVariance
    noise: LocalNoise
    whitening: Tensor
    start: Tensor
    spread: Tensor
    effects: Tensor
    metric: Metric
    columns: int
    quota: Quota | None = None

    @classmethod
    def of(cls, model: StateSpace, metric: Metric) -> "Filter":
        dynamics, sample = model.dynamics, model.dynamics.sample
        table = dynamics.surface.table[:, :, : dynamics.layout.moving].contiguous()
        return cls(
            dynamics.layout,
            replace(dynamics.surface, table=table),
            dynamics.variance,
            model.noise,
            whitening(model.noise.covariance),
            *model.start,
            torch.cat([sample.taken.mean(0, keepdim=True), sample.design.effects]),
            metric,
            sample.width,
        )

    @property
    def width(self) -> int:
        return self._tracked + (len(self.quota.of_all) if self.quota else 0)

    @property
    def _tracked(self) -> int:
        return 1 + self.columns + self.layout.moving**2

    def __call__(self, beliefs: Tensor, seen: Tensor, sizes: Tensor, taken: Tensor) -> Tensor:
        """The beliefs after one more step.

        Args:
            seen: (m, any) the view's coordinates of this step's populations and context.
            sizes: (m,) their numbers of agents.
            taken: (m,) the numbers of the last step's actions, or -1 where there was none.
        """
        k, has_begun, states = self.layout.seen, beliefs[:, :1], self.states(beliefs)
        action = self.effects[taken + 1]
        means, covariances = self._predicted(states, self.covariances(beliefs), action)
        means = has_begun * means + (1 - has_begun) * self.start
        covariances = has_begun[:, None] * covariances + (1 - has_begun[:, None]) * self.spread
        expected = has_begun * means[:, :k] + (1 - has_begun) * seen[:, :k]
        deviations = self.noise.deviations(expected, sizes)
        means, covariances = self._corrected(means, covariances, seen[:, :k], deviations)
        past = has_begun * self.layout.next_past(states, action * (taken[:, None] >= 0))
        states = torch.cat([means, seen[:, k:], past], dim=1)
        parts = [torch.ones_like(has_begun), states, covariances.flatten(1)]
        if self.quota:
            paid = torch.where(has_begun[:, 0] > 0, taken, -1)
            parts.append(self.quota.debts(beliefs[:, self._tracked :], paid, states))
        return torch.cat(parts, dim=1)

    def states(self, beliefs: Tensor) -> Tensor:
        return beliefs[:, 1 : 1 + self.columns]

    def covariances(self, beliefs: Tensor) -> Tensor:
        return beliefs[:, 1 + self.columns : self._tracked].unflatten(1, self.spread.shape)

    def points(self, beliefs: Tensor) -> Tensor:
        """The input of the kernel on which Q was fitted."""
        return self.metric(self.states(beliefs))

    def bonuses(self, beliefs: Tensor) -> Tensor | float:
        """What the debts add to each action's Q."""
        return self.quota.bonuses(beliefs[:, self._tracked :]) if self.quota else 0.0

    def _predicted(
        self, states: Tensor, covariances: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        d = self.layout.moving
        every = torch.eye(d, states.shape[1], dtype=states.dtype, device=states.device)
        shifts = _SHIFT * torch.cat([0 * every[:1], every, -every])
        steps = self.steps((states + shifts[:, None]).flatten(0, 1), action.repeat(len(shifts), 1))
        here, up, down = steps.unflatten(0, (len(shifts), -1)).split([1, d, d])
        transitions = every[:, :d] + (up - down).permute(1, 2, 0) / (2 * _SHIFT)
        scales = self.variance.ratios(states, action)[:, :d].sqrt()
        shocks = self.variance.covariance[:d, :d] * scales[:, None] * scales[:, :, None]
        return states[:, :d] + here[0], transitions @ covariances @ transitions.mT + shocks

    def _corrected(
        self, means: Tensor, covariances: Tensor, seen: Tensor, deviations: Tensor
    ) -> tuple[Tensor, Tensor]:
        k, hidden = self.layout.seen, (0, self.layout.hidden)
        seen = pad(seen, hidden)
        every = torch.eye(means.shape[1], dtype=means.dtype, device=means.device)
        noise = deviations.square() * self.noise.covariance.diagonal()
        jumps = ((seen - means) / _MOST_SURPRISE).square() - (covariances * every).sum(2)
        covariances = covariances + every * pad((jumps[:, :k] - noise).relu(), hidden)[:, None]
        for row in self.whitening:  # One independent look at a time needs no matrix inverse.
            look = pad(row / deviations, hidden)
            along = (covariances * look[:, None]).sum(2)
            gains = along / (1 + (along * look).sum(1, keepdim=True))
            means = means + gains * (look * (seen - means)).sum(1, keepdim=True)
            covariances = covariances - gains[:, :, None] * along[:, None]
        return means, covariances
