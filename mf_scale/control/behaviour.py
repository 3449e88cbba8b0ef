"""The logging rule, and how much it varied between steps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.control.model import FEWEST_STEPS
from mf_scale.control.sums import StepSums
from mf_scale.coverage.softmax import Softmax
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.ridge.algebra import identity, largest_ratios, least_squares, second_moments
from mf_scale.storage.records import stored

_FOLDS, _RULE_ROWS = 5, 2**14
LEAST_LOGGED = 100  # Rows for each action.
_LEAST_SHARES, _LEAST_TARGETING = 2.5, 1.5
_MOST_AGENTS = 10_000  # Shares that vary less than they would among so many are of no use.


def logging_rule(
    sample: AgentRows, features: AgentFeatures, outlines: Tensor, actions: int
) -> Tensor:
    """Its weights for `Outline.applied`. The population shifts all its agents' logits alike."""
    rows, width = slice(_RULE_ROWS), features.width
    design = torch.cat([features(to_floats(sample.states[rows])), outlines[rows, 1:]], dim=1)
    taken = torch.nn.functional.one_hot(torch.from_numpy(sample.actions[rows]), actions).double()
    # A rule has no separate chance of exploring, so its logits must include that.
    found = least_squares(design, Softmax.fit(design, taken)(design).log())
    weights = found.new_zeros(outlines.shape[1] + 1, actions, width)
    weights[0], weights[1:-1, :, 0] = found[:width].T, found[width:]
    return weights


@stored()
class Variation(NamedTuple):
    """How much the logged actions varied between steps, over what chance and the populations explain.

    Both are ratios of variances, and are about 1 under a fixed rule.

    Attributes:
        shares: for the share of agents that got each action, in the direction that varied least.
        targeting: for which agents got them, on average over the columns and actions.
    """

    shares: float
    targeting: float

    @property
    def has_shares(self) -> bool:
        return self.shares >= _LEAST_SHARES

    @property
    def has_targeting(self) -> bool:
        return self.targeting >= _LEAST_TARGETING

    @classmethod
    def of(
        cls, sums: StepSums, features: AgentFeatures, episodes: np.ndarray | None
    ) -> "Variation":
        has_agents = sums.counts > 0
        if has_agents.sum() < FEWEST_STEPS:
            return UNVARIED
        folds = _folds(episodes, len(has_agents))[has_agents.numpy()]
        sums, linear = sums.take(has_agents), features.smoothest(0)
        surprises, noise = _surprises(sums)
        everyone = sums.grams.sum(1)
        means, shares = everyone[:, 0], surprises[:, :, 0]
        causes = means[:, features.broad]
        independent = shares @ largest_ratios(second_moments(shares), noise)[1]
        least = float(_unexplained(causes, independent, folds).min())

        spreads = (everyone.diagonal(dim1=1, dim2=2) - means.square()).mean(0)[linear]
        varies = spreads > 1e-3  # Context is the same for all agents, so it cannot be aimed at.
        if not varies.any():
            return cls(least, least)
        # Those who got an action against those who did not, within each step.
        aims = (surprises - shares[:, :, None] * means[:, None])[:, :, linear][:, :, varies]
        aims /= (noise.diagonal()[:, None] * spreads[varies]).sqrt()
        causes = torch.cat([causes, independent], dim=1)
        return cls(least, float(_unexplained(causes, aims.flatten(1), folds).mean()))


UNVARIED = Variation(1.0, 1.0)


def _surprises(sums: StepSums) -> tuple[Tensor, Tensor]:
    """The joint embeddings less what one fixed rule would give, and their shares' covariance by chance.

    The commonest action is left out, as it takes what the others leave. So is a rare one, which gets
    its own warning.
    """
    everyone, joint = sums.grams.sum(1), sums.grams[:, :, 0]
    gram, taken = torch.tensordot(sums.counts, everyone, 1), torch.tensordot(sums.counts, joint, 1)
    rule = torch.linalg.solve(gram + 1e-3 * identity(gram), taken.T)
    common = max(int((taken[:, 0] >= LEAST_LOGGED).sum()), 2)
    tested = taken[:, 0].argsort(descending=True)[1:common]
    chance = ((taken[:, 0].diag() - taken @ rule) / sums.counts.sum())[tested][:, tested]
    noise = chance * (1 / sums.counts.median() + 1 / _MOST_AGENTS) + 1e-9 * identity(chance)
    return (joint - (everyone @ rule).mT)[:, tested], noise


def _folds(episodes: np.ndarray | None, steps: int) -> np.ndarray:
    """The steps of an episode may share their rule. If episodes are few, so may a stretch of the log."""
    if episodes is None or len(np.unique(episodes)) < _FOLDS:
        return np.arange(steps) * _FOLDS // steps
    return np.unique(episodes, return_inverse=True)[1] % _FOLDS


def _unexplained(given: Tensor, wanted: Tensor, folds: np.ndarray) -> np.ndarray:
    """Each target's variance around the better of a linear fit and a forest, which finds thresholds.

    It comes from a quantile, because a few steps always fall on the wrong side of a threshold.
    """
    from sklearn.ensemble import RandomForestRegressor  # Slow to load.
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    causes, targets = given.numpy(), wanted.squeeze(1).numpy()
    forest = RandomForestRegressor(10, min_samples_leaf=2, random_state=0)
    errors = [
        cross_val_predict(model, causes, targets, cv=PredefinedSplit(folds)) - targets
        for model in (RidgeCV(np.logspace(-4, 2, 7)), forest)
    ]
    return np.quantile(np.square(errors), 0.7, axis=1).min(axis=0) / 1.074  # Chi-square's at 70%.
