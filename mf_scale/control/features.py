"""The functions of one agent's state in which everything else is linear."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.sums.moments_torch import squash
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.data.outliers import without_remote
from mf_scale.embedding.agent_sample import column_scales
from mf_scale.kernels.stationary import LOG2_E
from mf_scale.ridge.algebra import by_action, identity, least_squares, second_moments
from mf_scale.ridge.basis import inverse_factor, jittered_cholesky
from mf_scale.ridge.pivoting import farthest_points
from mf_scale.runtime.devices import CPU
from mf_scale.storage.records import stored

_CENTRES, _MOST_CURVED, _BROAD = 64, 48, 8
_CUTS = 0, 2, 6, 14, 30
_ROWS, _LLOYD_STEPS = 8192, 5
_RESOLUTION = 1e-7  # The least variance of a feature, against the largest.
_FEWEST_AGENTS = 5  # Behind each centre. The centres are saved, so none may be an agent's own row.
_LEAST_RELEVANCE = 0.05


@stored()
@dataclass(frozen=True, eq=False)
class AgentFeatures:
    """A constant, the standardised columns, and then Nystrom features of a Matern kernel.

    Those last are uncorrelated with all others, have a variance of one, and begin with the smoothest.

    Attributes:
        rates: one over each column's lengthscale.
        whitening: turns the `raw` features into these.
    """

    centre: Tensor
    scales: Tensor
    rates: Tensor
    centres: Tensor
    whitening: Tensor

    @classmethod
    def fit(
        cls, sample: AgentRows, actions: int, gamma: float, own_share: float
    ) -> "AgentFeatures":
        """Columns get detail in proportion to their effect on an agent's return."""
        even = cls.of(sample, own_share, torch.ones(sample.states.shape[1], device=CPU).double())
        if not np.ptp(sample.rewards) > 0 or even.columns == 1:
            return even
        return cls.of(sample, own_share, _relevance(even, sample, actions, gamma))

    @classmethod
    def of(cls, sample: AgentRows, own_share: float, relevance: Tensor) -> "AgentFeatures":
        """`own_share` is the share of the log's rows that can be one and the same agent's."""
        states = np.concatenate([sample.states[:_ROWS], sample.next_states[:_ROWS]]).astype(float)
        states = states[np.isfinite(states).all(axis=1)]
        deviations = without_remote(states).std(0)
        scales = torch.from_numpy(np.maximum(column_scales(states), deviations / 2))
        centre = torch.from_numpy(np.median(states, axis=0))
        standard = squash((torch.from_numpy(states) - centre) / scales)
        rates = relevance / (standard * relevance).var(0).sum().sqrt().clamp_min(1e-6)
        centres = _clustered(standard * rates, own_share)
        whitening = _whitening(standard, _matern(standard * rates, centres), centres)
        return cls(centre=centre, scales=scales, rates=rates, centres=centres, whitening=whitening)

    @staticmethod
    def most_width(columns: int) -> int:
        return 1 + columns + _MOST_CURVED

    @property
    def columns(self) -> int:
        return len(self.centre)

    @property
    def width(self) -> int:
        return self.whitening.shape[1]

    @property
    def blocks(self) -> Tensor:
        """Features that share a prior: the constant, each column, and then the rest by roughness."""
        places = torch.arange(self.width, device=self.centre.device)
        return places.clamp_max(self.columns) + torch.bucketize(
            places - self.columns, places.new_tensor(_CUTS)
        )

    @property
    def cuts(self) -> list[int]:
        """Where the columns begin, and where the Nystrom features do."""
        return [1, 1 + self.columns]

    @property
    def broad(self) -> slice:
        """The features whose means describe a population."""
        return self.smoothest(_BROAD)

    def smoothest(self, curved: int) -> slice:
        """The constant, the columns and so many more."""
        return slice(min(1 + self.columns + curved, self.width))

    def __call__(self, states: Tensor) -> Tensor:
        return self.raw(states) @ self.whitening

    def at_centres(self) -> Tensor:
        linear = torch.nn.functional.pad(self.centres / self.rates, (1, 0), value=1.0)
        return torch.cat([linear, _matern(self.centres, self.centres)], dim=1) @ self.whitening

    def standardised(self, states: Tensor) -> Tensor:
        return squash((states - self.centre) / self.scales)

    def raw(self, states: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """A constant, the squashed columns, and the kernel's values at the centres."""
        standard = self.standardised(states).to(dtype)
        bumps = _matern(standard * self.rates.to(dtype), self.centres.to(dtype))
        return torch.cat([torch.ones_like(standard[:, :1]), standard, bumps], dim=1)


def graded(effects: Tensor) -> Tensor:
    """The columns' relevance, from the sizes of their effects. Without any, all are alike."""
    relative = effects / effects.max().clamp_min(1e-300)
    return (relative**0.5 * (3 * relative).clamp_max(1)).clamp_min(_LEAST_RELEVANCE)


def _matern(points: Tensor, centres: Tensor) -> Tensor:
    squares = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2)
    distances = squares.add_(points.square().sum(1, keepdim=True)).relu_().sqrt_()
    return (distances * -LOG2_E).exp2_().mul_(distances.add_(1))


def _whitening(standard: Tensor, bumps: Tensor, centres: Tensor) -> Tensor:
    """Keeps the principal components of the Nystrom features, once the linear ones are taken out."""
    linear = torch.nn.functional.pad(standard, (1, 0), value=1.0)
    explained = least_squares(linear, bumps, ridge=1e-9)
    nystrom = inverse_factor(jittered_cholesky(_matern(centres, centres)))
    variances, axes = torch.linalg.eigh(second_moments((bumps - linear @ explained) @ nystrom))
    variances, axes = variances.flip(0)[:_MOST_CURVED], axes.flip(1)[:, :_MOST_CURVED]
    is_kept = variances > _RESOLUTION * variances[0].clamp_min(0.01)
    curved = nystrom @ axes[:, is_kept] * variances[is_kept].rsqrt()
    whitening, width = torch.block_diag(identity(linear), curved), linear.shape[1]
    whitening[:width, width:] = -explained @ curved
    whitening[0, 1:width] = -standard.mean(0)
    whitening[:, 1:width] /= standard.std(0).where(standard.std(0) > 1e-6, 1)
    return whitening


def _clustered(points: Tensor, own_share: float) -> Tensor:
    """Centres by k-means. One that stands for too few agents moves to the mean of its neighbours."""
    centres = points[farthest_points(points, _CENTRES, spacing=0.01)]
    for _ in range(_LLOYD_STEPS):
        nearest = torch.cdist(points, centres).argmin(1)
        counts = nearest.bincount(minlength=len(centres))[:, None]
        centres = (1e-9 * centres).index_add(0, nearest, points) / (counts + 1e-9)
    distinct, firsts = np.unique(points.numpy(), axis=0, return_index=True)
    # An agent who never changes has many equal rows, and at least its state and its next state.
    agents = counts[:, 0] / max(own_share * len(points), 2)
    agents = agents.maximum(nearest[firsts].bincount(minlength=len(centres)))
    distances = torch.cdist(centres, rows := torch.from_numpy(distinct))
    means = rows[distances.topk(min(_FEWEST_AGENTS, len(rows)), largest=False).indices].mean(1)
    return centres.where(agents[:, None] >= _FEWEST_AGENTS, means)


def _relevance(features: AgentFeatures, sample: AgentRows, actions: int, gamma: float) -> Tensor:
    """How much shuffling each column changes the Q of the logged rule, by least-squares TD."""
    stays = sample.stays
    states, reached = to_floats(sample.states[stays]), to_floats(sample.next_states[stays])
    before, after = features(states), features(reached)
    rewards = to_floats(sample.rewards[stays] - sample.rewards.mean()).double()
    taken = torch.nn.functional.one_hot(torch.from_numpy(sample.actions[stays]), actions).double()

    def q_of(rows: np.ndarray) -> Tensor:
        own, later, earned = before[rows], after[rows], rewards[rows]
        system = own.T @ (own - gamma * later) / len(own) + 1e-3 * identity(own)
        values = later @ torch.linalg.solve(system, own.T @ earned / len(own))
        return least_squares(by_action(own, taken[rows]), earned + gamma * values, 1e-3)

    # The product of two halves' changes leaves out their noise, which is large for a rare action.
    # They are split by time, so that they seldom share an agent, whom any column could identify.
    in_time = np.argsort(sample.steps[stays], kind="stable")
    halves = torch.stack([q_of(rows) for rows in np.array_split(in_time, 2)])
    q, probes, squares = halves.view(2, actions, -1).mT, states[: _ROWS // 4], []
    for column in range(features.columns):
        shuffled = probes.clone()
        shuffled[:, column] = probes[:, column].roll(1)
        squares.append(((features(shuffled) - before[: len(probes)]) @ q).prod(0).mean())
    return graded(torch.stack(squares).relu().sqrt())
