"""What the operator's choices say about the best action."""

from dataclasses import dataclass

from torch import Tensor

from mf_scale.dynamics.features import Features
from mf_scale.dynamics.observed import Observed
from mf_scale.ridge.evidence import BlockRidge, weights_of

_LEAST_EXPLAINED = 0.03
_LEAST_SHARE = 0.1  # Of an even chance.


@dataclass(frozen=True, eq=False)
class Operator:
    """The logging policy. The raw features times `weights` give each region's chance."""

    weights: Tensor

    @classmethod
    def fit(cls, sample: Observed, features: Features) -> "Operator | None":
        """None if the actions do not depend on the population."""
        shares = sample.region.mean(0)
        fit = BlockRidge.fit(features.shared(sample.before), sample.region - shares)
        if fit.left_out_variances.sum() > (1 - _LEAST_EXPLAINED) * sample.region.var(0).sum():
            return None
        weights = features.whitening @ weights_of(fit.posteriors)
        weights[0] += shares
        return cls(weights)

    def chances(self, raw: Tensor) -> Tensor:
        chances = (raw @ self.weights).clamp(_LEAST_SHARE / self.weights.shape[1], 1)
        return chances / chances.sum(1, keepdim=True)

    def scores(self, rows: Observed, features: Features, raw: Tensor) -> Tensor:
        """(m, k) the gradient of each logged action's log chance."""
        slopes = features.gradient(rows.before, raw, rows.region @ self.weights.T)
        return slopes / (self.chances(raw) * rows.region).sum(1, keepdim=True)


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
