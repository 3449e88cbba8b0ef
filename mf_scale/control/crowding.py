"""Finds rewards that depend on how many agents are nearby, as in congestion.

Such an effect runs through as many numbers as there are places, which is too many for a few factors.
But it has one form at every place: a scale, times a link of the density nearby.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.control.regression import JointDesign, StepRegression, normal_equations
from mf_scale.control.sums import StepSums
from mf_scale.ridge.algebra import identity, least_squares
from mf_scale.storage.records import stored

_WIDTHS = 0.14, 0.22, 0.35, 0.55, 0.9  # In deviations of a column.
_MOST_COLUMNS, _DIRECTIONS, _CURVED, _EVALUATIONS = 4, 6, 14, 40
_LEAST_SCORE = 4.0  # In standard errors, which are clustered by step.
_BY_ACTION = 0.8  # Of the credit. Actions hint at the density, and could get all of it.
_USUAL_RATE, _USUAL_LINK = 3.3, (0.0, -1.5)
# Of the kernel's rates, the link, and the scale by action and by state. To move one by its spread must
# explain more than noise would, and 0.4% on top, for the error in the densities.
_SPREADS, _PENALTY = (1.5, 1.0, 0.1, 0.2), 0.004


class SharedReward(ABC):
    """A reward whose weights on an agent's features depend on the joint embedding."""

    @property
    def is_curved(self) -> bool:
        return True

    @abstractmethod
    def own_weights(self, joint: Tensor) -> Tensor:
        """(m, A, D), like `joint`."""

    def removed(self, sums: StepSums) -> StepSums:
        """The sums for the rest of the agents' rewards."""
        own, outcomes = self.own_weights(sums.joint), sums.outcomes.clone()
        squares = sums.squares.clone()
        squares[:, 0] -= torch.einsum("nad,nado->no", own, outcomes)
        outcomes[..., 0] -= (sums.grams @ own[..., None])[..., 0]
        squares[:, :, 0] -= torch.einsum("nad,nado->no", own, outcomes)
        return sums._replace(outcomes=outcomes, squares=squares)


@stored(reward="quadratic")
@dataclass(frozen=True, eq=False)
class Quadratic(SharedReward):
    weights: Tensor
    matrix: Tensor

    @classmethod
    def none(cls, sums: StepSums) -> "Quadratic":
        return cls(zeros := torch.zeros_like(sums.joint[0]).flatten(), zeros.outer(zeros))

    @property
    def is_curved(self) -> bool:
        return bool(self.matrix.any())

    def own_weights(self, joint: Tensor) -> Tensor:
        return (self.weights + joint.flatten(1) @ self.matrix.T).view_as(joint)


@stored(reward="crowding")
@dataclass(frozen=True, eq=False)
class Crowding(SharedReward):
    """At each of K anchors, the (A, K) `scales` times the link of the density, less its `usual` value.

    Attributes:
        whom: (A or 1, A) the actions whose agents count, for an agent with each action.
        link: log p and log k of Hill's curve, k u^p / (1 + k u^p), for a density u that is typically 1.
            It can be a line, a power, nearly a logarithm, a share such as 1 / (u + c), or a threshold.
    """

    whom: Tensor
    kernel: Tensor
    link: Tensor
    scales: Tensor
    usual: Tensor
    spread: Tensor

    def own_weights(self, joint: Tensor) -> Tensor:
        return self.scales * (self.felt(joint) - self.usual) @ self.spread

    def felt(self, joint: Tensor) -> Tensor:
        # An estimate of a density can be negative.
        density = torch.nn.functional.softplus(self.whom @ joint @ self.kernel, 10) + 0.01
        return (self.link[0].exp() * density.log() + self.link[1]).sigmoid()


class _Anchors:
    """The features' centres. `spread` turns values there into weights on the features."""

    def __init__(self, features: AgentFeatures) -> None:
        self.features = features.at_centres()
        self.spread = least_squares(self.features, identity(self.features.T), 0.01).T.contiguous()
        places = self.features[:, 1 : 1 + features.columns]
        self._squares = (places[:, None] - places).square()

    def kernel(self, rates: Tensor) -> Tensor:
        """(D, K) from an embedding to its Gaussian density at each anchor."""
        return self.spread.T @ (-self._squares @ rates**2 / 2).clamp_min(-50).exp()


def fit_step_reward(sums: StepSums, features: AgentFeatures) -> Quadratic:
    """From whole steps' rewards. It is curved in a few directions, and by the kernels of crowding."""
    flat, design = sums.joint.flatten(1), JointDesign.of(sums.joint, features.blocks)
    centre, shares = flat.mean(0), identity(flat)[:, :: features.width]
    axes = torch.linalg.svd(flat - centre, full_matrices=False)[2][:_DIRECTIONS].T
    directions = torch.cat([shares, axes], dim=1)
    directions /= ((flat - centre) @ directions).std(0).clamp_min(1e-6)
    along, means = (flat - centre) @ directions, (sums.joint - sums.joint.mean(0)).sum(1)
    first, second = torch.triu_indices(along.shape[1], along.shape[1], device=flat.device)
    # Each square has its own prior, and the other products share one for each first direction.
    widths = (2 * first + (first != second)).bincount().tolist()
    products = (along[:, first] * along[:, second] / 3).split(widths, dim=1)
    anchors, ranked = _Anchors(features), features.rates.argsort(descending=True, stable=True)
    columns = identity(features.rates)[ranked[:_MOST_COLUMNS]]
    sets = product([*columns, *columns.cumsum(0)[1:]], _WIDTHS)
    plain = torch.stack([anchors.kernel(each / width) for each, width in sets])
    usual = (sums.joint.sum(1).mean(0) @ plain)[:, None]  # To divide by it suits a logarithm.
    kernels = torch.cat([plain, plain / usual.maximum(usual.mean(2, True) / 10)]) @ anchors.spread
    crowds = (means @ kernels * means).sum(2).T
    scales = 3 * crowds.std(0).clamp_min(1e-6)
    blocks = [*design.blocks, *products, *(crowds / scales).split(1, dim=1)]
    fit = StepRegression.fit(blocks, sums.rewards, torch.ones_like(sums.rewards))
    linear, curved, crowding = fit.weights.tensor_split([-len(first) - len(kernels), -len(kernels)])
    matrix = directions[:, first] * curved / 3 @ directions[:, second].T
    actions = sums.joint.shape[1]
    matrix += torch.tensordot(crowding / scales, kernels, 1).repeat(actions, actions)
    weights = design.on_joint(linear) - (matrix + matrix.T) @ centre
    return Quadratic(weights + (fit.intercept + centre @ matrix @ centre) * shares.sum(1), matrix)


def fit_crowding(sums: StepSums, features: AgentFeatures, rivals: Tensor) -> SharedReward:
    """By least squares. There is none, unless it explains rewards that (n, K) rival factors do not."""
    joint, mean, anchors = sums.joint, sums.joint.mean(0), _Anchors(features)
    smooth = anchors.features[:, features.smoothest(_CURVED)][:, 1:]

    def crowding(whom: Tensor, rates: Tensor, link: Tensor, who: Tensor, tilt: Tensor) -> Crowding:
        kernel, scales = anchors.kernel(rates), who[:, None] * (smooth @ tilt).exp()
        typical = (whom @ mean @ kernel @ anchors.spread * mean).sum().clamp_min(1e-4)
        found = Crowding(whom, kernel / typical, link, scales, scales, anchors.spread)
        return replace(found, usual=found.felt(mean))

    # All agents, or those with one action, feel everyone, those with their own action, or with one.
    whos = torch.cat([torch.ones_like(mean.T[:1]), same := identity(mean.T)])
    whoms, flat = [whos[:1], same, *same[:, None]], torch.zeros_like(smooth[0])
    rates, link = _USUAL_RATE * features.rates / features.rates.max(), mean.new_tensor(_USUAL_LINK)
    terms = [crowding(whom, rates, link, whos[0], flat).own_weights(joint) for whom in whoms]
    scores = _Regression(sums, rivals).products(terms, whos)[0]
    score = (scores.sum(0).abs() / (scores.std(0) * len(scores) ** 0.5 + 1e-6)).max()
    if score <= _LEAST_SCORE:
        return Quadratic.none(sums)
    regression = _Regression(sums, torch.ones_like(joint[:, :1, 0]))
    gains = regression.fit(terms, whos)[1]
    penalty = _PENALTY + sums.without_factors(slice(1))[1][0, 0] / gains.max()
    gains[1:] *= _BY_ACTION
    whom, who = divmod(int(gains.argmax()), len(whos))
    usual, spreads = (rates, link, whos[who], flat), list(map(mean.new_tensor, _SPREADS))
    # It starts wide, as a narrow kernel has no slope in a column of flags.
    steps = [-0.65 * rates / spreads[0], *map(torch.zeros_like, usual[1:])]

    def fitted(steps: list[Tensor]) -> tuple[Crowding, Tensor]:
        found = crowding(whoms[whom], *map(torch.addcmul, usual, spreads, steps))
        size, gain = regression.fit([found.own_weights(joint)], whos[:1])
        return replace(found, scales=size * found.scales), gain

    def cost() -> Tensor:
        tried = [each.detach().requires_grad_() for each in steps]
        # The scale's priors are Cauchy's, so it stays flat unless the log insists.
        normal, cauchy = torch.cat(tried[:2]).square(), 2 * torch.cat(tried[2:]).square().log1p()
        value = 10 * (penalty * (normal.sum() + cauchy.sum()) - fitted(tried)[1].log())
        for each, slope in zip(steps, torch.autograd.grad(value, tried), strict=True):
            each.grad = slope
        return value.detach()

    torch.optim.LBFGS(steps, max_iter=_EVALUATIONS, line_search_fn="strong_wolfe").step(cost)
    return fitted(steps)[0]


class _Regression:
    """Of the agents' rewards on their features times some (n, K) factors."""

    def __init__(self, sums: StepSums, factors: Tensor) -> None:
        self._grams, self._factors, self._counts = sums.grams, factors, sums.counts[:, None, None]
        weighted = factors * sums.counts[:, None].sqrt()
        system, _ = normal_equations(weighted, sums.grams, sums.grams[..., :1])
        self._inverse = torch.linalg.inv(system + identity(system))
        rewards = self._counts * sums.outcomes[..., 0]
        self._left = rewards - self._moments(self._explained(rewards))

    def fit(self, terms: list[Tensor], whos: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficient of each term alone, for each set of actions, and the squares that it explains."""
        scores, sizes = (each.sum(0) for each in self.products(terms, whos))
        return scores / (sizes + 1e-6), scores**2 / (sizes + 1e-6)

    def products(self, terms: list[Tensor], whos: Tensor) -> Tensor:
        """Each step's sums of what the terms add to the regression: times the residuals, and squared."""
        found = []
        for term in terms:
            moments = self._moments(changes := term - term.mean(0))
            added = changes - self._explained(moments)
            found.append((added * torch.stack([self._left, moments])).sum(3) @ whos.T)
        return torch.cat(found, dim=2)

    def _moments(self, weights: Tensor) -> Tensor:
        return self._counts * (weights[:, :, None] @ self._grams)[:, :, 0]

    def _explained(self, moments: Tensor) -> Tensor:
        """Each step's weights on the features, as the factors predict them."""
        sides = torch.einsum("nk,nad->akd", self._factors, moments)
        weights = (self._inverse @ sides.flatten(1)[..., None]).view_as(sides)
        return torch.einsum("nk,akd->nad", self._factors, weights)
