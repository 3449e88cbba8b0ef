"""The dynamics as a small decision problem on some states, the anchors."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.backends.products.products_torch import torch_product
from mf_scale.dynamics.model.observed import SAMPLE, Observed
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.dynamics.planning.geometry import Metric, anchors_and_metric
from mf_scale.kernels.stationary import Matern32
from mf_scale.ridge.algebra import identity
from mf_scale.storage.records import stored

_NEIGHBOURS_PER_COORDINATE, _MASKS = 3, 16
_RIDGE = 3e-4
_IN_CACHE = 128  # Rows of a table that has a column for each anchor.
_MOST_STEPS, _MOST_EVALUATION_STEPS = 3000, 100


class Interpolation:
    """Kernel ridge regression with an intercept, from values at the anchors to other points."""

    def __init__(self, anchors: Tensor, metric: Metric) -> None:
        self._metric, self._product = metric, torch_product(Matern32(), metric(anchors))
        among = self._kernel(anchors)
        among.diagonal().add_(_RIDGE)
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(among))

    def __call__(self, values: Tensor, points: Tensor) -> Tensor:
        """(m, c) from (anchors, c)."""
        mean = values.mean(0)
        coefficients = self._inverse @ (values - mean)
        return mean + coefficients.sum(0) + self._product(self._metric(points), coefficients)

    def left_out_errors(self, values: Tensor) -> Tensor:
        """At each anchor, its value less the one that the others give it."""
        return self._inverse @ (values - values.mean(0)) / self._inverse.diagonal()[:, None]

    def weights(self, draws: Tensor) -> Tensor:
        """(m, anchors) that give the mean over (s, m, k) draws."""
        sums = [reduce(torch.add, map(self._kernel, rows)) for rows in draws.split(_IN_CACHE, 1)]
        weights = torch.cat(sums) @ self._inverse
        return weights / weights.sum(1, keepdim=True)

    def _kernel(self, points: Tensor) -> Tensor:
        return self._product.matrix(self._metric(points)).add_(1)


@stored()
@dataclass(frozen=True, eq=False)
class AnchorProblem:
    """Every action at each of M anchors. Where a table has M A rows, the action varies fastest.

    Attributes:
        rewards, continues: (M, A).
        transitions: (M A, M) weights that give the mean of a value at the next state.
        neighbours: (M A, any) the anchors that lie around that state.
        allowed: (M, any, A) the masks of the logged populations around each anchor.
    """

    anchors: Tensor
    metric: Metric
    rewards: Tensor
    continues: Tensor
    transitions: Tensor
    neighbours: Tensor
    allowed: Tensor
    gamma: float

    @classmethod
    def of(
        cls, log: Observed, dynamics: Dynamics, gamma: float, is_narrow: bool = False
    ) -> "AnchorProblem":
        sample = log.take(SAMPLE)
        anchors, metric = anchors_and_metric(sample, dynamics, is_narrow)
        draws, rewards, continues = dynamics(*log.design.at_each(anchors))
        count, points = _NEIGHBOURS_PER_COORDINATE * metric.width, metric(anchors)
        nearest = [_nearest(metric(each), points, 2) for each in draws]
        neighbours = torch.cat([_nearest(metric(draws.mean(0)), points, count), *nearest], dim=1)
        masks = 1 if sample.allowed.all() else _MASKS
        around = _nearest(points, metric(sample.after), masks)
        return cls(
            anchors,
            metric,
            rewards.clamp(*log.rewards.aminmax()).view(len(anchors), -1),
            continues.view(len(anchors), -1),
            Interpolation(anchors, metric).weights(draws),
            neighbours,
            sample.allowed[around],
            gamma,
        )

    @cached_property
    def interpolation(self) -> Interpolation:
        return Interpolation(self.anchors, self.metric)

    @cached_property
    def _by_neighbour(self) -> Tensor:
        return self.neighbours.T.flatten()

    def greedy(self, q: Tensor) -> Tensor:
        """(M, A) the chance that each action is the best allowed one."""
        return identity(q)[self._masked(q).argmax(2)].mean(1)

    def best(self, q: Tensor) -> Tensor:
        """(M,) the value of that policy."""
        return self._masked(q).amax(2).mean(1)

    def expected(self, values: Tensor) -> Tensor:
        """(M A, c) the mean of (M, c) values at the next state.

        Some weights are negative, so without the limits a value could feed on itself at an edge.
        """
        around = values.T.contiguous().gather(1, self._by_neighbour.expand(values.shape[1], -1))
        around = around.unflatten(1, (self.neighbours.shape[1], -1))
        return self._means(values).clamp(around.amin(1).T, around.amax(1).T)

    def moves(self, values: Tensor, policy: Tensor) -> Tensor:
        """(M, M) the discounted weights that a backup gives to these (M, 1) values, with its limits."""
        limited, shares = self.expected(values), self.gamma * self.continues * policy
        is_free = (limited == self._means(values)).view_as(shares)
        place = (values[self.neighbours, 0] - limited).abs().argmin(1, keepdim=True)
        free = (shares * is_free)[:, None] @ self.transitions.view(*shares.shape, -1)
        at_limit = self.neighbours.gather(1, place).view_as(shares)
        return free[:, 0].scatter_add(1, at_limit, shares * ~is_free)

    def optimal_q(self, rewards: Tensor, guess: Tensor | None = None) -> Tensor:
        """For (M, A) rewards, up to a common shift. A `guess` at it saves steps."""
        values = rewards.new_zeros(len(rewards)) if guess is None else self.best(guess)
        for _ in range(min(round(10 / (1 - self.gamma)), _MOST_STEPS)):
            q = rewards + self.later(values[:, None])[:, :, 0]
            change = self.best(q) - values
            values += change
            if change.max() - change.min() < 1e-3 * (1 - self.gamma) * values.std():
                break
        return q

    def policy_q(self, policy: Tensor, rewards: Tensor, steps: int | None = None) -> Tensor:
        """For (M, A) probabilities and (M, A, c) rewards, by default over the steps that matter most."""
        # Until the last step, only the pairs that the policy takes are needed.
        rows = policy.flatten().nonzero()[:, 0]
        taken = replace(self, transitions=self.transitions[rows], neighbours=self.neighbours[rows])
        shares = (self.gamma * self.continues * policy).reshape(-1, 1)[rows]
        anchor = rows // policy.shape[1]
        values = now = (policy[:, :, None] * rewards).sum(1)
        for _ in range(1, steps or min(round(3 / (1 - self.gamma)), _MOST_EVALUATION_STEPS)):
            values = now.index_add(0, anchor, shares * taken.expected(values))
        return rewards + self.later(values)

    def totals(self, policy: Tensor, rewards: Tensor, starts: Tensor) -> Tensor:
        """(c,) the policy's discounted sums of (M, A, c) rewards, from (M,) shares of the anchors."""
        return starts @ (policy[:, :, None] * self.policy_q(policy, rewards)).sum(1)

    def slopes(self, values: Tensor, reached: Tensor, moving: int) -> list[Tensor]:
        """(M A, c) how a backup of `values` changes with each step, the reward and the ending."""

        def later(shift: Tensor | float) -> Tensor:
            return self.gamma * self.interpolation(values, reached + shift)

        continues, here = self.continues.view(-1, 1), later(0.0)
        shifts = 0.2 * identity(reached)[:moving]
        slopes = [continues * (later(each) - later(-each)) / 0.4 for each in shifts]
        return [*slopes, torch.ones_like(here), -here]

    def nearest(self, points: Tensor) -> Tensor:
        """The number of the anchor that is nearest to each."""
        return torch.cdist(self.metric(points), self.metric(self.anchors)).argmin(1)

    def shares(self, points: Tensor) -> Tensor:
        """(M,) the share of `points` that each anchor is nearest to."""
        return self.nearest(points).bincount(minlength=len(self.anchors)).to(points) / len(points)

    def later(self, values: Tensor) -> Tensor:
        """(M, A, c) what (M, c) values at the next state add to Q."""
        expected = self.expected(values).view(*self.rewards.shape, -1)
        return self.gamma * self.continues[:, :, None] * expected

    def _means(self, values: Tensor) -> Tensor:
        return (values.T @ self.transitions.T).T  # Faster this way round, for a few columns.

    def _masked(self, q: Tensor) -> Tensor:
        return torch.where(self.allowed, q[:, None], -torch.inf)


def _nearest(points: Tensor, among: Tensor, count: int) -> Tensor:
    # The squared distances, less each point's own square, have the same order.
    squares, count = among.square().sum(1), min(count, len(among))
    tables = (squares.addmm(rows, among.T, alpha=-2) for rows in points.split(_IN_CACHE))
    return torch.cat([each.topk(count, largest=False).indices for each in tables])


class Backups(NamedTuple):
    """The logged transitions' Bellman `targets`, and their `errors` against the model's.

    `curvature` is the part of each error that is not linear in the step's or the reward's residual.
    """

    targets: Tensor
    errors: Tensor
    curvature: Tensor
    reward_errors: Tensor

    @classmethod
    def of(cls, log: Observed, dynamics: Dynamics, problem: AnchorProblem, q: Tensor) -> "Backups":
        interpolation, best = problem.interpolation, problem.best(q)[:, None]

        def values(points: Tensor) -> Tensor:
            return problem.gamma * interpolation(best, points)[:, 0]

        draws, rewards, continues = dynamics(log.before, log.taken)
        expected, mean = torch.stack(list(map(values, draws))).mean(0), draws.mean(0)
        reached = interpolation(q, log.after).masked_fill(~log.allowed, -torch.inf).amax(1)
        targets = log.rewards + problem.gamma * log.continues * reached
        shift = (log.after - mean) / 10
        linear = 5 * (values(mean + shift) - values(mean - shift))
        curvature = log.continues * (values(log.after) - expected - linear)
        errors = targets - rewards - continues * expected
        return cls(targets, errors, curvature, log.rewards - rewards)
