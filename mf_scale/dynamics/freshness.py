"""What successive steps reveal about the sampling noise in the population between them."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import least_squares, residuals
from mf_scale.dynamics.behaviour import Operator
from mf_scale.dynamics.features import Features
from mf_scale.dynamics.local_noise import local_noise
from mf_scale.dynamics.observed import Observed
from mf_scale.embedding.views.polynomials import polynomial

_PRIOR_LOG_ODDS, _MOST_AGAINST = 2.0, 6.0
_FEWEST_PAIRS, _SAME = 100, 1e-3
_REVEALED = 0.5  # A first-order formula overstates what an action reveals by up to a factor of two.


class Successions(NamedTuple):
    """Each row of `second` begins with the population that the same row of `first` ends with."""

    first: Observed
    second: Observed

    @classmethod
    def of(cls, first: Observed, second: Observed) -> "Successions | None":
        """Those of the rows that are linked, if that is most of them."""
        is_linked = ((first.after - second.before).abs() < _SAME).all(1)
        is_linked &= first.continues * second.continues > 0
        if is_linked.sum() < max(len(first) / 2, _FEWEST_PAIRS):
            return None
        return cls(first.take(is_linked), second.take(is_linked))

    def chance_of_sampling(self) -> float:
        """The chance that the populations are samples, and not a small system that is seen whole.

        A sampling error enters one step with a plus and the next with a minus. In a whole system, the
        luck of the agents is the state itself, and successive surprises are uncorrelated.
        """
        first, second = self
        earlier, later = _surprises(first), _surprises(second)
        before, after = (residuals(second.taken, each) for each in (second.before, second.after))
        slopes, variances = least_squares(before, after).diagonal(), later.var(0)
        lasting = (1 - variances / before.var(0)).clamp_min(0)
        expected = -first.noise.diagonal().minimum(variances / 2) * slopes * lasting
        products = earlier * later
        evidence = (products - expected / 2).sum(0) * expected / (products.var(0) + 1e-12)
        # A poor fit makes surprises last, which looks like the absence of noise. Nothing mimics noise.
        return float(torch.sigmoid(_PRIOR_LOG_ODDS + evidence.clamp_min(-_MOST_AGAINST).sum()))

    def chance_of_knowing(
        self, operator: Operator, features: Features, noise_weights: Tensor
    ) -> float:
        """The chance that the operator knew the true state, and did not act on the logged sample.

        Only then does the action reveal the sampling error, which is part of the last surprise.
        """
        first, second = self
        raw, surprises = features.raw(second.before), _surprises(first)
        scores = operator.scores(second, features, raw)
        errors = -(local_noise(second.before, noise_weights) * scores[:, None]).sum(2)
        lasting = (1 - surprises.var(0) / second.before.var(0)).clamp_min(0)
        both = torch.cat([surprises, _REVEALED * lasting * errors], dim=1)
        found, expected = residuals(raw @ features.whitening, both).chunk(2, dim=1)
        weighted = expected / (found.var(0) + 1e-12)
        products, information = (weighted * found).sum(1), (weighted * expected).sum()
        # The ratio is 1 if the surprises have the same variance everywhere.
        ratio = information / (products.square().sum() + 1e-12)
        return float(torch.sigmoid(_PRIOR_LOG_ODDS + ratio * (products.sum() - information / 2)))


def _surprises(log: Observed) -> Tensor:
    return residuals(torch.cat([polynomial(log.before), log.taken], dim=1), log.after)
