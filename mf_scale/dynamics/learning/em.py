"""Rounds of expectation maximisation, for a state-space model of a given shape."""

from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.dynamics.learning.banded import ChainPosterior
from mf_scale.dynamics.learning.smoothing import smooth
from mf_scale.dynamics.learning.updates import Residuals, Sums, with_weights
from mf_scale.dynamics.learning.variances import start_of, with_noise
from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.features import Features
from mf_scale.dynamics.model.local_noise import LocalNoise
from mf_scale.dynamics.model.observed import Layout, Observed
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.ridge.algebra import capped, identity
from mf_scale.ridge.evidence import Posterior

# Fresh noise enters a step twice, so it is half of a step's variance at most. If it seems to be
# more, the same agents are being followed, and their errors cancel.
_MOST_NOISE, _NOISE_IN_STEP = 0.5, 1.5
_UNDECIDED = 1e-9  # A reward's share on the sample. One of zero is final.
_SETTLED, _COLLAPSE = 6e-4, 0.2  # Changes in log likelihood, per row and round.


class ChainFit(NamedTuple):
    """A model, and the states that it gives some chains.

    Attributes:
        evidence: the log of the marginal likelihood of the agents and the rewards, at its best.
        of_actions: the log likelihood of the logged actions.
        revealed: the posteriors of the weights, given that the states are not known.
    """

    chains: Chains
    model: StateSpace
    path: ChainPosterior
    evidence: float = -inf
    of_actions: float = 0.0
    revealed: tuple[Posterior, ...] = ()

    @classmethod
    def first(cls, chains: Chains, lags: int, noise: LocalNoise, hidden: Tensor) -> "ChainFit":
        """Plain regressions, on a guess at each node's `hidden` columns."""
        layout = chains.log.layout._replace(hidden=hidden.shape[1], lags=lags)
        k, means = layout.seen, torch.cat([chains.seen, hidden], dim=1)
        states = chains.states(layout, means)
        dynamics = Dynamics.rough(states, Features.fit(states, len(states), is_coarse=True))
        covariance = dynamics.variance.covariance.clone()
        fresh = capped(noise.covariance, _MOST_NOISE * covariance[:k, :k])
        covariance[:k, :k] -= _NOISE_IN_STEP * fresh
        covariance[k:, :k] = covariance[:k, k:] = 0
        dynamics = replace(dynamics, variance=replace(dynamics.variance, covariance=covariance))
        noise = replace(noise, covariance=fresh + 1e-8 * identity(fresh))
        none = means.new_zeros(len(means), layout.moving, layout.moving)
        path = ChainPosterior(means, none, none, 0.0)
        shares = means.new_full((2,), _UNDECIDED)
        model = StateSpace(dynamics, noise, start_of(chains, path), shares, not chains.are_short)
        return cls(chains, model, path)

    @property
    def layout(self) -> Layout:
        return self.model.dynamics.layout

    @property
    def is_independent(self) -> bool:
        """Whether each row stands alone, so that the last regressions take it as it was seen."""
        return self.chains.are_short and not self.layout.hidden

    def states(self, layout: Layout) -> Observed:
        states = self.chains.states(layout, self.path.means)
        return replace(states, noise=self.path.covariances.mean(0))

    def improved(self, rounds: int, goal: float = -inf, heed: float = 0.0) -> "ChainFit":
        """It stops early if the rounds gain little, or too little to bring the evidence to `goal`.

        The logged actions count in the evidence with the weight `heed`.
        """
        fit, history = self, list[float]()
        # The model is only linearised, so rounds can diverge. The last sound one then stands.
        with suppress(torch.linalg.LinAlgError):
            for left in reversed(range(rounds)):
                following, best = fit._next(heed), max(history, default=-inf)
                if not following.evidence > best - _COLLAPSE * len(self.chains):
                    break
                history.append(following.evidence)
                fit = following._replace(evidence=max(history))
                if len(history) > 2:
                    gain = (history[-1] - history[-3]) / 2
                    if (
                        abs(gain) < _SETTLED * len(self.chains)
                        or fit.evidence + gain * left / 3 < goal
                    ):
                        break
        return fit

    def _next(self, heed: float) -> "ChainFit":
        path, likelihood, of_actions, model = smooth(self.model, self.chains, self.path.means)
        found = Residuals.of(model, self.chains, path)
        sums = Sums.of(model, self.chains, found)
        revealed = tuple(sums.revealed(model))
        cost = sum(each.cost(model.dynamics.features.numbers) for each in revealed)
        model = with_weights(with_noise(model, self.chains, path, found), *sums.equations(model))
        return ChainFit(
            self.chains, model, path, likelihood + heed * of_actions - cost, of_actions, revealed
        )

    def with_features(self, layout: Layout, features: Features) -> "ChainFit":
        """The same functions in other features, as far as those can show them."""
        old, rows = self.model.dynamics, self.states(layout)
        values = old.surface(self.states(old.layout).before, rows.taken)
        design, noises = features(rows.before, rows.taken), old.variance.covariance.diagonal()
        gram, fits = design.T @ design, []
        for moment, noise, variance in zip(
            values.T @ design, noises, old.targets(rows).var(0), strict=True
        ):
            priors = (variance + noise).expand(int(features.numbers.max()) + 1)
            fit = Posterior.of(gram / noise, moment / noise, features.numbers, priors, variance)
            fits.append(fit._replace(priors=priors))  # What the old features missed may be large.
        dynamics = replace(old, layout=layout, features=features, posteriors=fits, sample=rows)
        operator = self.model.operator if layout == old.layout else None
        return self._replace(model=replace(self.model, dynamics=dynamics, operator=operator))
