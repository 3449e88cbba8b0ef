"""Finds the few numbers, such as a price or a crowd's density, through which agents affect each other.

They are found one at a time. A regression gives a factor's effect on each agent's outcomes. That effect
scores how strong the factor was at each step, and the scores are regressed on the steps' embeddings.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.control.regression import JointDesign, StepRegression, fit_effects, normal_equations
from mf_scale.control.sums import StepSums
from mf_scale.ridge.algebra import identity, whitening
from mf_scale.storage.records import stored

_MOST_INDICES, _MOST_DIRECTIONS, _ROUNDS = 4, 24, 4
_CURVED_CAUSES, _CURVED_OUTCOMES = 14, 6
_LEAST_GAIN = 30  # In the squared errors of left-out steps, over their variance.
# The features' misfit also varies with the population. It would pass for an index as strong as this,
# plus so much for each agent of a step.
_LEAST_STRENGTH, _MISFIT = 4.0, 0.002
_BUMPS, _BUMP_WIDTH, _REACH = range(-5, 6), 0.5, 2.0  # In deviations of an index.


@stored()
@dataclass(frozen=True, eq=False)
class Index:
    """A linear function of the joint embedding, and a smooth link that turns it into a factor.

    Over the log, both the index and its factor have mean 0 and variance 1.

    Attributes:
        link: coefficients. Past the two `ends` of the logged range, it slowly levels off.
        strength: the variance that it explains in a step's outcomes, over that of their noise.
    """

    weights: Tensor
    shift: Tensor
    link: Tensor
    ends: Tensor
    strength: Tensor

    def __call__(self, joint: Tensor) -> Tensor:
        index = joint.flatten(1) @ self.weights + self.shift
        inside = index.clamp(*self.ends)
        values, slopes = _link(self.link, inside)
        return values + slopes * _REACH * ((index - inside) / _REACH).tanh()


def factors(indices: list[Index], joint: Tensor) -> Tensor:
    """(m, 1 + k) a constant, and then each index's factor."""
    return torch.column_stack([joint.new_ones(len(joint)), *(index(joint) for index in indices)])


def find_indices(
    sums: StepSums, features: AgentFeatures, has_rewards: bool, least_strength: float = 0
) -> list[Index]:
    search, found = _Search(sums, features, has_rewards), list[Index]()
    least_strength = max(least_strength, _LEAST_STRENGTH + _MISFIT * float(sums.counts.median()))
    while len(found) < _MOST_INDICES:
        index = search.next_index()
        if index is None or index.strength < least_strength:
            break
        found.append(index)
    return found


def _terms(x: Tensor) -> Tensor:
    """In a new last axis: 1, x, x^2 and x^3, and then Gaussian bumps."""
    x = x[..., None]
    bumps = (-(x / _BUMP_WIDTH - x.new_tensor(_BUMPS)).square() / 2).clamp_min(-50).exp()
    return torch.cat([torch.ones_like(x), x, x**2 / 3, x**3 / 10, bumps], dim=-1)


def _link(link: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Its values and slopes."""
    low, high = _terms(torch.stack([x - 0.02, x + 0.02])) @ link
    return (low + high) / 2, (high - low) / 0.04


class _Candidate(NamedTuple):
    """An index whose link is still in the scores' units.

    `values` are the logged steps', each from a fit that left it out. `gain` is the whole fit's.
    """

    unscaled: Index
    values: Tensor
    gain: float

    @classmethod
    def fit(
        cls, design: JointDesign, scores: Tensor, variances: Tensor, last: "_Candidate | None"
    ) -> "_Candidate":
        """One Gauss-Newton step from the `last` candidate, and then the link."""
        precisions = 1 / (variances + variances.median())  # The model's misfit is noise too.
        targets, slopes = scores, torch.ones_like(scores)
        if last is not None:
            fitted, slopes = _link(last.unscaled.link, last.values)
            slopes = slopes.abs().clamp_min(0.2 * slopes.abs().mean() + 1e-12).copysign(slopes)
            targets = last.values + (scores - fitted) / slopes
        linear = StepRegression.fit(design.blocks, targets, precisions * slopes**2)
        centre, spread = linear.left_out.mean(), linear.left_out.std().clamp_min(1e-12)
        values = (linear.left_out - centre) / spread
        powers_and_bumps = list(_terms(values)[:, 1:].tensor_split([1, 2, 3], dim=1))
        link = StepRegression.fit(powers_and_bumps, scores, precisions)
        index = Index(
            weights=design.on_joint(linear.weights) / spread,
            shift=(linear.intercept - centre) / spread,
            link=torch.cat([link.intercept[None], link.weights]),
            ends=values.quantile(values.new_tensor([0.005, 0.995])),
            strength=link.left_out.var() / variances.median(),
        )
        before = precisions @ (scores - precisions @ scores / precisions.sum()).square()
        after = precisions @ (scores - link.left_out).square()
        return cls(index, values, float(len(scores) * (1 - after / before)))

    def standardised(self) -> Index:
        link = self.unscaled.link.clone()
        fitted = _terms(self.values) @ link
        link[0] -= fitted.mean()
        return replace(self.unscaled, link=link / fitted.std())


class _Search:
    """Holds what is not yet explained, as sums of the agents' features times their whitened residuals."""

    def __init__(self, sums: StepSums, features: AgentFeatures, has_rewards: bool) -> None:
        causes = features.smoothest(_CURVED_CAUSES)
        first = 0 if has_rewards else 1
        outcomes = slice(first, features.smoothest(_CURVED_OUTCOMES).stop)
        usual, noise = sums.without_factors(outcomes)
        residuals = sums.outcomes[:, :, causes, outcomes] - sums.grams[:, :, causes] @ usual
        # Without the floor, the misfit of an outcome that is nearly certain would count for everything.
        white = whitening(noise + 0.01 * identity(noise))
        counts = sums.counts[:, None, None, None]
        self._grams = counts * sums.grams[:, :, causes, causes]
        self._moments = counts * residuals @ white
        self._blocks = features.blocks[causes]
        self._cuts = [cut - first for cut in features.cuts]
        # The steps vary in few directions, so any one block of curved features could fit them all.
        blocks = features.blocks.clamp_max(features.columns + 1)
        self._design, flat = JointDesign.of(sums.joint, blocks), sums.joint.flatten(1)
        axes, strengths, _ = torch.linalg.svd(flat - flat.mean(0), full_matrices=False)
        self._directions = len(flat) ** 0.5 * axes[:, strengths > 1e-6][:, :_MOST_DIRECTIONS]

    def next_index(self) -> Index | None:
        if not self._directions.numel():
            return None
        across = self._directions.T @ self._moments.flatten(1)
        factor = self._directions @ torch.linalg.svd(across, full_matrices=False)[0][:, 0]
        found = None
        for _ in range(_ROUNDS):
            with_constant = torch.column_stack([torch.ones_like(factor), factor])
            equations = normal_equations(with_constant, self._grams, self._moments)
            weights, freedom = fit_effects(*equations, self._blocks, self._cuts)
            usual, effect = weights.chunk(2, dim=1)
            moments, responses = self._moments - self._grams @ usual, self._grams @ effect
            information = (responses * effect).sum((1, 2, 3))
            information += 1e-3 * information.mean() + 1e-12
            scores = (moments * effect).sum((1, 2, 3)) / information
            found = _Candidate.fit(self._design, scores, 1 / information, found)
            # The effect was fitted to the same steps, so its parameters add some gain by chance.
            if not found.gain >= min(_LEAST_GAIN + freedom / 3, len(scores) / 2):
                return None
            factor = _link(found.unscaled.link, found.values)[0]
        assert found is not None
        self._moments = moments - responses * scores[:, None, None, None]
        return found.standardised()
