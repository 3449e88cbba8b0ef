"""What the operator's choices say about the best action."""

import torch
from torch import Tensor

from mf_scale.dynamics.features import Features
from mf_scale.dynamics.observed import Observed
from mf_scale.ridge.evidence import BlockRidge, weights_of

_LEAST_EXPLAINED = 0.03
_LEAST_SHARE = 0.1  # Of an even chance.


def logging_policy(sample: Observed, features: Features, points: Tensor) -> Tensor | None:
    """(m, A) the chance of each action at `points`. None if it does not depend on the population."""
    shares = sample.taken.mean(0)
    fit = BlockRidge.fit(features.shared(sample.before), sample.taken - shares)
    if fit.left_out_variances.sum() > (1 - _LEAST_EXPLAINED) * sample.taken.var(0).sum():
        return None
    chances = shares + torch.cat(features.shared(points), dim=1) @ weights_of(fit.posteriors)
    chances = chances.clamp(_LEAST_SHARE / sample.actions, 1)
    return chances / chances.sum(1, keepdim=True)


def reliability(chances: Tensor, is_best: Tensor, weights: Tensor) -> float:
    """The likeliest share of populations at which the operator knows the best action.

    Args:
        chances: (m, A) the logging policy.
        is_best: (m, A) the chance, by the fitted dynamics alone, that each action is the best.
        weights: (m,) how much each population counts.
    """
    agreement = (chances * is_best).sum(1)
    shares = chances.new_tensor(range(101))[:, None] / 100
    likelihoods = (shares * agreement + (1 - shares) / chances.shape[1]).log() @ weights
    return int(likelihoods.argmax()) / 100


def leaning(chances: Tensor, trust: float) -> Tensor:
    """(m, A) each action's log odds of being best, against the operator's likeliest one."""
    mixed = trust * chances + (1 - trust) / chances.shape[1]
    return (mixed / mixed.amax(1, keepdim=True)).log()
