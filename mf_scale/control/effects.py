"""What an action does to the agent itself, from comparisons of agents within a step.

This is the R-learner of Nie and Wager (2021). What is left of a return, once the state and the step
have explained theirs, is regressed on what is left of the action. The result is right if either the
model of the returns or that of the actions is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures, graded
from mf_scale.coverage.softmax import Softmax
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.ridge.algebra import by_action, identity
from mf_scale.ridge.evidence import LEAST_VARIANCE, Posterior
from mf_scale.runtime.blocks import spans, tile_entries
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

_RULE_ROWS, _ROWS_PER_FEATURE = 2**15, 20
_EVIDENCE_STEPS, _SCALINGS = 12, 3
_SCEPTICISM = 2.0  # The log odds that none of many tests has anything to find.
_CUTS = -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5  # In deviations of a column.
_LEAST_SPREAD = 0.3  # Of the usual one.
_FLOOR = (
    3000.0  # Over the variance of an average effect, it scales the prior that all columns keep.
)


@stored()
@dataclass(frozen=True, eq=False)
class OwnEffects:
    """Each action's effect against the `reference` action, as a Gaussian process.

    Attributes:
        weights: (A, D) on the `features`, whose kernel follows the columns that the effects depend on.
        covariances: (A, D, D) those of each action's weights.
        doubts: (A,) each action's standard error. It counts as a cost, so that luck wins no rare one.
        overlap: the share of the actions' variance that the states and steps leave to chance.
    """

    features: AgentFeatures
    reference: int
    weights: Tensor
    covariances: Tensor
    doubts: Tensor
    overlap: float

    @classmethod
    def fit(
        cls,
        rows: AgentRows,
        returns: Tensor,
        features: AgentFeatures,
        chances: Tensor,
        reference: int,
        features_for: Callable[[Tensor], AgentFeatures],
    ) -> "OwnEffects":
        """`chances` are the `logged_chances`. `features_for` makes features from columns' relevance."""
        states, taken, steps, weights = _tensors(rows, chances.shape[1], chances.device)
        # Logged chances reweight the rows, so that the fitted ones are exact.
        ratios = (chances * taken).sum(1) / send(rows.propensities, chances.device)
        weights = weights * ratios.nan_to_num(1)
        regression = _Regression(states, weights / weights.mean(), rows.clusters)

        own, usual = (torch.nn.functional.pad(each, (1, 0), value=1.0) for each in (taken, chances))
        outcomes = regression.fit(features, own, returns).mean.view(own.shape[1], -1)
        predicted = torch.cat([features(states[span]) @ outcomes.T for span in regression.spans])
        errors = returns - (predicted * own).sum(1)
        shocks = steps.bincount(weights * errors) / steps.bincount(weights).clamp_min(1e-300)
        rest, surprises = returns - (predicted * usual).sum(1) - shocks[steps], taken - chances

        regression = regression.precise(features, errors - shocks[steps])
        relevance = regression.relevance(features, surprises, rest)
        features = moved_to(features_for(relevance.cpu()), chances.device)
        posterior = regression.fit(features, surprises, rest)
        contrasts = identity(taken) - identity(taken)[reference]
        covariance = torch.cholesky_inverse(posterior.lower).reshape(
            (len(contrasts), features.width) * 2
        )
        return cls(
            features=features,
            reference=reference,
            weights=contrasts @ posterior.mean.view(len(contrasts), -1),
            covariances=torch.einsum(
                "ab,ac,bdce->ade", contrasts, contrasts, covariance
            ).contiguous(),
            doubts=rest.std() * taken.sum(0).clamp_min(1e-4).rsqrt(),
            overlap=float(surprises.var(0).sum() / taken.var(0).sum().clamp_min(1e-12)),
        )

    def __call__(self, states: Tensor) -> Tensor:
        """(N, A) effects."""
        return torch.cat(
            [self.features(part) @ self.weights.T for part in states.split(_at_once(states))]
        )

    def variances(self, states: Tensor) -> Tensor:
        parts = map(self.features, states.split(_at_once(states)))
        return torch.cat([(own @ self.covariances * own).sum(2).T for own in parts]).relu()


def _at_once(states: Tensor) -> int:
    return tile_entries(states.device) // 128


def _tensors(rows: AgentRows, actions: int, device: torch.device) -> list[Tensor]:
    """The states, the actions as flags, the steps numbered from zero, and the weights."""
    taken, steps = np.eye(actions)[rows.actions], np.unique(rows.steps, return_inverse=True)[1]
    tables = to_floats(rows.states), taken, steps, rows.weights.astype(np.float64)
    return [send(each, device) for each in tables]


def logged_chances(rows: AgentRows, features: AgentFeatures, actions: int) -> Tensor:
    """(n, A) the logging rule's, scaled to the shares of each step. The rows are in random order."""
    states, taken, steps, weights = _tensors(rows, actions, features.centre.device)
    first = slice(_RULE_ROWS)
    own, counts = features(states[first]), taken[first].sum(0)
    # Too many columns would explain even random actions. Those that bear most on them are kept.
    surprises = (taken[first] - counts / len(own)) * counts.clamp_min(1).rsqrt()
    bearing = (surprises.T @ own[:, 1 : 1 + features.columns]).square().sum(0)
    idle = bearing.argsort(descending=True)[2 * int(len(own) - counts.max()) // _ROWS_PER_FEATURE :]
    kept = torch.arange(
        features.smoothest(int(counts.min()) // _ROWS_PER_FEATURE).stop, device=own.device
    )
    kept = kept[~torch.isin(kept, 1 + idle)]
    rule = Softmax.fit(own[:, kept], taken[first])
    chances = torch.cat([rule(features(part)[:, kept]) for part in states.split(_at_once(states))])

    def totals(table: Tensor) -> Tensor:
        empty = table.new_full((int(steps.max()) + 1, table.shape[1]), 0.5)
        return empty.index_add(0, steps, table * weights[:, None])

    for _ in range(_SCALINGS):
        chances *= (totals(taken) / totals(chances))[steps]
        chances /= chances.sum(1, keepdim=True)
    return chances


@dataclass(frozen=True, eq=False)
class _Regression:
    """Weighted regressions on (n, k) factors times the agents' features."""

    states: Tensor
    weights: Tensor
    clusters: np.ndarray

    @property
    def spans(self) -> Iterator[slice]:
        return iter(spans(len(self.states), _at_once(self.states)))

    def fit(self, features: AgentFeatures, factors: Tensor, targets: Tensor) -> Posterior:
        """Each factor's average effect is free. The rest gets its likeliest prior, block by block."""
        size = factors.shape[1] * features.width
        products = targets.new_zeros(size + 1, size + 1)
        for span in self.spans:
            design = by_action(features(self.states[span]), factors[span])
            table = torch.column_stack([design, targets[span]]) * self.weights[span, None].sqrt()
            products += table.T @ table
        gram, moment, squares = products[:-1, :-1], products[-1, :-1], products[-1, -1]
        inflation, count = self._design_effect(factors, targets), int(features.blocks.max()) + 1
        blocks = torch.cat([features.blocks + k * count for k in range(factors.shape[1])])
        sizes, noise = blocks.bincount(), inflation * squares / len(targets) + LEAST_VARIANCE
        is_average = torch.arange(len(sizes), device=sizes.device) % count == 0
        information = gram.diagonal()[:: features.width].clamp_min(1).repeat_interleave(count)
        priors = (100 * noise).where(is_average, noise)
        for _ in range(_EVIDENCE_STEPS):
            floors = _FLOOR * noise / (information * count * sizes)
            fit = Posterior.of(gram / noise, moment / noise, blocks, priors, floors)
            left = (squares - fit.mean @ (2 * moment - gram @ fit.mean)).relu()
            noise = inflation * left / max(len(targets) - fit.freedom, 1) + LEAST_VARIANCE
            priors = priors.where(is_average, fit.priors)
        return fit

    def precise(self, features: AgentFeatures, errors: Tensor) -> "_Regression":
        """With less weight on the kinds of agents whose errors are large, as big spenders' are.

        It goes by their deviation and not their variance, because the effects are often large there too.
        """
        sizes = errors.abs()
        usual = self.fit(features, torch.ones_like(sizes)[:, None], sizes).mean
        spreads = torch.cat([features(self.states[span]) @ usual for span in self.spans]).relu()
        weights = self.weights / (spreads + _LEAST_SPREAD * sizes.mean() + 1e-12)
        return replace(self, weights=weights / weights.mean())

    def relevance(self, features: AgentFeatures, surprises: Tensor, targets: Tensor) -> Tensor:
        """How clearly the effects vary with each column: by a slope, a threshold or a product."""
        scores, columns = self._scores(surprises, targets), features.columns
        sums = scores.new_zeros(3, scores.shape[1], columns, 1 + len(_CUTS) + columns)
        for span in self.spans:
            plain = features(self.states[span])[:, 1 : 1 + columns]
            above = plain[:, :, None] > plain.new_tensor(_CUTS)
            alone, own = torch.cat([plain[:, :, None], above], dim=2), scores[span].T
            for total, weights, power in zip(sums, (own, own**2, own**2), (1, 1, 2), strict=True):
                products = (plain.T**power * weights[:, None]) @ plain**power
                total += torch.cat([torch.tensordot(weights, alone**power, 1), products], dim=2)
        spreads = sums[2] - sums[1].square() / (scores.square().sum(0)[:, None, None] + 1e-300)
        squares = sums[0].square() / (spreads + 1e-6 * sums[2] + 1e-300)
        # Each test counts by its odds against chance, which are worse the more tests are like it.
        alone, products = (
            (each * (each / 2 - np.log(each.numel()) - _SCEPTICISM).sigmoid()).amax((0, 2))
            for each in squares.tensor_split([1 + len(_CUTS)], dim=2)
        )
        return graded(alone + products)

    def _scores(self, factors: Tensor, targets: Tensor) -> Tensor:
        """(n, k) each row's pull on the average effects, once those are fitted."""
        weighted = factors * self.weights[:, None]
        averages = torch.linalg.solve(
            weighted.T @ factors + 1e-6 * identity(factors), targets @ weighted
        )
        return weighted * (targets - factors @ averages)[:, None]

    def _design_effect(self, factors: Tensor, targets: Tensor) -> Tensor:
        """By how much clusters and uneven weights raise the variance of the average effects."""
        scores = self._scores(factors, targets)
        codes = send(np.unique(self.clusters, return_inverse=True)[1], scores.device)
        clustered = torch.zeros_like(scores).index_add(0, codes, scores).square().sum(0)
        plain = (scores.square() / self.weights.clamp_min(1e-300)[:, None]).sum(0)
        return (clustered.sum() / plain.sum().clamp_min(1e-300)).clamp_min(1)
