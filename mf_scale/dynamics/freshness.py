"""Tells samples of a large population from a small system that is seen whole."""

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import least_squares, residuals
from mf_scale.dynamics.observed import Observed
from mf_scale.embedding.views.polynomials import polynomial

_PRIOR_LOG_ODDS, _MOST_AGAINST = 2.0, 6.0
_FEWEST_PAIRS, _SAME = 100, 1e-3


def chance_of_sampling(first: Observed, second: Observed) -> float:
    """The chance that the coordinates have sampling noise. A row of `second` may follow `first`'s.

    A sampling error enters one step with a plus and the next with a minus. In a whole system, the
    luck of the agents is the state itself, and successive surprises are uncorrelated.
    """
    is_linked = ((first.after - second.before).abs() < _SAME).all(1)
    is_linked &= first.continues * second.continues > 0
    if is_linked.sum() < max(len(first) / 2, _FEWEST_PAIRS):
        return 1.0
    first, second = first.take(is_linked), second.take(is_linked)
    earlier, later = _surprises(first), _surprises(second)
    before, after = (residuals(second.taken, each) for each in (second.before, second.after))
    slopes, variances = least_squares(before, after).diagonal(), later.var(0)
    lasting = (1 - variances / before.var(0)).clamp_min(0)
    expected = -first.noise.diagonal().minimum(variances / 2) * slopes * lasting
    products = earlier * later
    evidence = (products - expected / 2).sum(0) * expected / (products.var(0) + 1e-12)
    # A poor fit makes surprises last, which looks like the absence of noise. Nothing mimics noise.
    return float(torch.sigmoid(_PRIOR_LOG_ODDS + evidence.clamp_min(-_MOST_AGAINST).sum()))


def _surprises(log: Observed) -> Tensor:
    return residuals(torch.cat([polynomial(log.before), log.taken], dim=1), log.after)
