"""Finds the few numbers, such as a price or a crowd's density, through which agents affect each other.

They are found one at a time. A regression gives a factor's effect on each agent's outcomes. That effect
scores how strong the factor was at each step, and the scores are regressed on the steps' embeddings.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.control.regression import JointDesign, fit_effects, fit_sparse, normal_equations
from mf_scale.control.sums import StepSums
from mf_scale.ridge.algebra import identity, least_squares, whitening
from mf_scale.storage.records import stored

_MOST_INDICES, _MOST_DIRECTIONS, _ROUNDS = 4, 24, 4
_CURVED_CAUSES, _CURVED_OUTCOMES = 14, 6
_LEAST_GAIN = 30  # In the squared errors of left-out steps, over their variance.
_LEAST_STRENGTH = 0.1
_BUMPS, _BUMP_WIDTH, _REACH = range(-5, 6), 0.5, 2.0  # In deviations of an index.


@stored()
@dataclass(frozen=True, eq=False)
class Coupling:
    """Each of k indices is linear in the joint embedding. Two smooth links turn it into two factors.

    Attributes:
        weights, shifts: (k, A D) and (k,). Over the log, an index has mean 0 and variance 1.
        links: (k, 2, any) coefficients. Past the `ends` of the logged range, a link slowly levels off.
        strengths: (k,) the variance that each explains in a step's outcomes, over that of their noise.
    """

    weights: Tensor
    shifts: Tensor
    links: Tensor
    ends: Tensor
    strengths: Tensor

    def __call__(self, joint: Tensor) -> tuple[Tensor, Tensor]:
        """(m, 1 + 2 k) a constant and the factors, and (m, k) how far each index is beyond the log."""
        indices = joint.flatten(1) @ self.weights.T + self.shifts
        inside = indices.clamp(*self.ends.T)
        values, slopes = _link(self.links, inside[:, :, None])
        factors = values + slopes * _REACH * ((indices - inside)[:, :, None] / _REACH).tanh()
        return torch.nn.functional.pad(factors.flatten(1), (1, 0), value=1.0), indices - inside

    def joined(self, other: "Coupling") -> "Coupling":
        return Coupling(
            *map(torch.cat, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @classmethod
    def fit(
        cls, sums: StepSums, features: AgentFeatures, has_rewards: bool, least: float = 0
    ) -> "Coupling":
        """An index must have the `least` strength."""
        search, found = _Search(sums, features, has_rewards), list[tuple[Tensor, ...]]()
        while (
            len(found) < _MOST_INDICES
            and (index := search.next_index())
            and index.strength >= max(least, _LEAST_STRENGTH)
        ):
            found.append(index.stored())
        if found:
            return cls(*map(torch.stack, zip(*found, strict=True)))
        none = sums.counts[:0].view(0, 2)
        return cls(sums.joint[:0].flatten(1), none[:, 0], _terms(none), none, none[:, 0])


def _terms(x: Tensor) -> Tensor:
    """In a new last axis: 1, x, x^2 and x^3, and then Gaussian bumps."""
    x = x[..., None]
    bumps = (-(x / _BUMP_WIDTH - x.new_tensor(_BUMPS)).square() / 2).clamp_min(-50).exp()
    return torch.cat([torch.ones_like(x), x, x**2 / 3, x**3 / 10, bumps], dim=-1)


def _link(links: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Its values and slopes."""
    low, high = (_terms(torch.stack([x - 0.02, x + 0.02])) * links).sum(-1)
    return (low + high) / 2, (high - low) / 0.04


class _Index(NamedTuple):
    """`values` are the logged steps', each from a fit that left it out. `gain` is the whole fit's."""

    weights: Tensor
    shift: Tensor
    values: Tensor
    link: Tensor
    gain: float
    strength: Tensor

    @classmethod
    def fit(
        cls, design: JointDesign, scores: Tensor, variances: Tensor, last: "_Index | None"
    ) -> "_Index":
        """One Gauss-Newton step from the `last` index, and then the link."""
        targets, scales = scores, torch.ones_like(scores)
        if last is not None:
            values, slopes = _link(last.link, last.values)
            unit = slopes.abs().mean().clamp_min(1e-12)
            slopes = slopes.abs().clamp_min(0.2 * unit).copysign(slopes)
            targets, scales = unit * (last.values + (scores - values) / slopes), slopes / unit
        fit = fit_sparse(design.table, design.blocks, targets, variances, scales)
        centre, spread = fit.left_out.mean(), fit.left_out.std().clamp_min(1e-12)
        terms = _terms(values := (fit.left_out - centre) / spread)[:, 1:]
        link = fit_sparse(
            terms, design.blocks.new_tensor(range(terms.shape[1])).clamp_max(3), scores, variances
        )
        usual = (scores / link.noise).sum() / (1 / link.noise).sum()
        before, after = (
            ((scores - each).square() / link.noise).sum() for each in (usual, link.left_out)
        )
        weights = design.on_joint(fit.weights).flatten() / spread
        shift = (fit.intercept - centre) / spread
        coefficients = torch.cat([link.intercept[None], link.weights])
        return cls(
            weights,
            shift,
            values,
            coefficients,
            float(len(scores) * (1 - after / before)),
            link.left_out.var() / variances.median(),
        )

    def stored(self) -> tuple[Tensor, ...]:
        """Its part of `Coupling`. The second factor lets an outcome be curved in the first."""
        terms, first = _terms(self.values), self.link.clone()
        first[0] -= (terms @ first).mean()
        first /= (terms @ first).std()
        own = torch.column_stack([terms[:, 0], terms @ first])
        squares = own[:, 1].square()
        second = least_squares(terms, squares - own @ least_squares(own, squares), 1e-3)
        ends = self.values.quantile(terms.new_tensor([0.005, 0.995]))
        return self.weights, self.shift, torch.stack([first, second / 2]), ends, self.strength


class _Search:
    """Holds what is not yet explained, as sums of the agents' features times their whitened residuals."""

    def __init__(self, sums: StepSums, features: AgentFeatures, has_rewards: bool) -> None:
        causes = features.smoothest(_CURVED_CAUSES)
        outcomes = slice(int(not has_rewards), features.smoothest(_CURVED_OUTCOMES).stop)
        self._grams, self._moments = _residual_sums(sums, causes, outcomes)
        self._blocks = features.blocks[causes]
        self._cuts = [int(has_rewards), has_rewards + features.columns]
        self._design, flat = JointDesign.of(sums.joint, features.blocks), sums.joint.flatten(1)
        axes, strengths, _ = torch.linalg.svd(flat - flat.mean(0), full_matrices=False)
        self._directions = len(flat) ** 0.5 * axes[:, strengths > 1e-6][:, :_MOST_DIRECTIONS]

    def next_index(self) -> _Index | None:
        if not self._directions.numel():
            return None
        white = torch.stack([whitening(each + identity(each)) for each in self._grams.mean(0)])
        across = self._directions.T @ (white @ self._moments).flatten(1)
        values = self._directions @ torch.linalg.svd(across, full_matrices=False)[0][:, 0]
        index = None
        for _ in range(_ROUNDS):
            (usual, own), freedom = self._effects(values)
            moments, responses = self._moments - self._grams @ usual, self._grams @ own
            information = (responses * own).sum((1, 2, 3))
            information += 1e-3 * information.mean() + 1e-12
            scores = (moments * own).sum((1, 2, 3)) / information
            index = _Index.fit(self._design, scores, 1 / information, index)
            # The effect was fitted to the same steps, so its parameters add some gain by chance.
            if index.gain < min(_LEAST_GAIN + freedom / 3, len(scores) / 2):
                return None
            values = _link(index.link, index.values)[0]
        self._moments = moments - responses * scores[:, None, None, None]
        squares = (values - values.mean()).square()
        effects = self._effects(
            squares := (squares - squares.mean()) / squares.std().clamp_min(1e-6)
        )[0]
        self._moments -= self._grams @ (effects[0] + squares[:, None, None, None] * effects[1])
        return index

    def _effects(self, values: Tensor) -> tuple[Tensor, float]:
        """(2, A, causes, outcomes) those of a constant and of a factor, and the latter's freedom."""
        factors = torch.nn.functional.pad(values[:, None], (1, 0), value=1.0)
        system, sides = normal_equations(factors, self._grams, self._moments)
        weights, freedom = fit_effects(system, sides, self._blocks, self._cuts)
        return weights.unflatten(1, (2, -1)).transpose(0, 1), freedom


def _residual_sums(sums: StepSums, causes: slice, effects: slice) -> tuple[Tensor, Tensor]:
    """Sums over agents, of causes times causes and times whitened residuals of a fit without factors."""
    counts = sums.counts[:, None, None, None]
    gram, moment = (
        torch.tensordot(sums.counts, each, 1) for each in (sums.grams, sums.outcomes[..., effects])
    )
    usual = torch.linalg.solve(gram + 1e-3 * identity(gram), moment)
    total = torch.tensordot(sums.counts, sums.squares, 1)[effects, effects]
    left = (total - (moment.mT @ usual).sum(0)) / sums.counts.sum()
    residuals = sums.outcomes[:, :, causes, effects] - sums.grams[:, :, causes] @ usual
    # Without the floor, the misfit of an outcome that is nearly certain would count for everything.
    white = whitening(left + 0.01 * identity(left))
    return counts * sums.grams[:, :, causes, causes], counts * residuals @ white
