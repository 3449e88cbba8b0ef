"""Finds the columns that have anything to do with the actions or the outcomes.

Among many columns, those that merely drift are the clearest, and they would crowd out the rest.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.model.observed import Observed
from mf_scale.embedding.views.polynomials import squashed
from mf_scale.ridge.algebra import by_action, contrasts, residuals

_MARGIN = 0.5  # In standard errors, above the largest score that chance would give.
_MOST_ROUNDS, _MOST_CONTRASTS, _MOST_LEADING = 12, 3, 8


class Surroundings(NamedTuple):
    """For each of n sampled rows.

    Attributes:
        actions: (n, any) the numbers of its action and of some earlier ones.
        rewards: (n, any) its reward and some later ones.
        stretches: (n,) rows with the same number are close in time, so they count as one.
        populations: (n, any) the numbers of those that met the earlier actions, or -1 if unknown.
    """

    actions: Tensor
    rewards: Tensor
    stretches: Tensor
    populations: np.ndarray


def relevant_columns(log: Observed, context: Tensor, around: Surroundings) -> Tensor:
    """Flags. `log` has the means and then the spreads of the agents' columns."""
    centre, scale = log.before.mean(0), log.before.std(0) + 1e-9
    before, after = (squashed((each - centre) / scale) for each in (log.before, log.after))
    mixing = contrasts(log.taken)[:, :_MOST_CONTRASTS]
    actions = (log.design.effects @ mixing)[around.actions].flatten(1)
    fixed = torch.column_stack([torch.ones_like(log.rewards), squashed(context), actions])
    surprises = after - before * (before * after).mean(0) / (before.square().mean(0) + 1e-12)
    surprises = (surprises - surprises.mean(0)) * log.continues[:, None]
    outcomes = torch.column_stack([around.rewards, log.continues, log.varying_masks])
    effects = by_action(
        before, actions[:, : mixing.shape[1]] - actions[:, : mixing.shape[1]].mean(0)
    )
    causes = torch.cat([before, before.square(), effects], dim=1)

    def scores(candidates: Tensor, targets: Tensor) -> Tensor:
        """For each column, by how many standard errors its clearest link exceeds chance."""
        largest = candidates.new_zeros(candidates.shape[1])
        for target in targets.T:
            sums = candidates.new_zeros(int(around.stretches.max()) + 1, len(largest))
            sums.index_add_(0, around.stretches, candidates * target[:, None])
            largest = largest.maximum(sums.sum(0).abs() / (sums.norm(dim=0) + 1e-6))
        chance = (2 * math.log(2 * len(largest) * max(targets.shape[1], 1))) ** 0.5
        return largest.view(-1, log.width // 2).amax(0) - chance - _MARGIN

    kept = scores(surprises, actions - actions.mean(0)) > 0
    for _ in range(_MOST_ROUNDS):
        own, count = kept.repeat(2), int(kept.sum())
        leading = _leading(before[:, own])
        known, steps = before[:, own] @ leading, surprises[:, own] @ leading
        kept |= scores(surprises, steps) > 0
        # Lasting columns agree by chance, so only the clearest is taken before looking again.
        controls = torch.column_stack([fixed, known, known.square()])
        targets = residuals(controls, torch.column_stack([outcomes, steps]))
        found = scores(residuals(controls, causes), targets).masked_fill(kept, -math.inf)
        kept[found.argmax()] |= bool(found.max() > 0 or not count)
        if kept.sum() == count:
            break
    return kept


def _leading(table: Tensor) -> Tensor:
    """Its first principal directions."""
    return torch.linalg.eigh(table.T @ table)[1][:, -_MOST_LEADING:]
