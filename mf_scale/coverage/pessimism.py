"""Penalties on the actions and the places that the log says unusually little about."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from mf_scale.coverage.habit import Habit
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.runtime.sampling import pick_evenly, pick_rows
from mf_scale.storage.records import stored

_USUAL_QUANTILE = 0.75
_ROWS = 4096  # The quantiles are taken over this many rows.
_RARE_ACTION_SHARE = 1 / 3
_REFERENCES, _NEIGHBOURS, _LEAST_DISTANCE = 2048, 5, 0.05
_FEW_COLUMNS = 8  # With more, a tree is slower than a table of all distances.


@stored()
@dataclass(frozen=True, eq=False)
class Pessimism:
    """`strength` times the amount by which the predictive deviation exceeds its usual level.

    Attributes:
        usual: the deviation that three in four logged pairs stay under.
        usual_by_action: (A,) the same among each action's pairs, and no less than `usual`.
        habit: a deliberate operator's. An action also pays `usual` times its log odds against that.
    """

    strength: float
    uncertainty: Uncertainty
    usual: float
    usual_by_action: Tensor
    habit: Habit | None = None

    @classmethod
    def fit(
        cls,
        strength: float,
        uncertainty: Uncertainty,
        pairs: Pairs,
        seed: int,
    ) -> "Pessimism":
        actions = pairs.classes.numpy(force=True)
        typical, even = pick_rows(len(actions), _ROWS, seed), pick_evenly(actions, _ROWS, seed)
        rows, logged = np.union1d(typical, even), np.zeros(len(actions))
        sample = pairs.take(torch.as_tensor(rows, device=pairs.points.device))
        logged[rows] = uncertainty.at(sample).numpy(force=True)
        usual = float(np.quantile(logged[typical], _USUAL_QUANTILE))
        by_action = pairs.points.new_full((uncertainty.kernel.classes,), usual)
        for action in np.unique(actions[even]):
            own = logged[even[actions[even] == action]]
            by_action[action] = max(np.quantile(own, _USUAL_QUANTILE), usual)
        return cls(strength, uncertainty, usual, by_action)

    def __call__(self, points: Tensor) -> Tensor:
        """(m, A) penalties."""
        deviations = self.uncertainty.for_each_class(points)
        unusual = (deviations - self.usual).clamp_min(0)
        for_its_action = (deviations - self.usual_by_action).clamp_min(0)
        # A rare action is uncertain everywhere, so it pays only part of its excess over the other
        # actions. The full penalty would rule it out even where it is needed.
        excess = torch.lerp(for_its_action, unusual, _RARE_ACTION_SHARE)
        if self.habit:
            excess = excess + self.usual * self.habit(points)
        # A penalty that all actions share changes no decision here, and would only lower the
        # values of earlier states.
        return self.strength * (excess - excess.amin(1, keepdim=True))


def remoteness(points: Tensor, logged: Tensor, quantile: float, seed: int) -> Tensor:
    """0 for points as near to the log as that `quantile` of its own, rising to 1 at twice as far."""
    references = logged[pick_rows(len(logged), _REFERENCES, seed)]

    def distances(queries: Tensor, neighbours: int) -> Tensor:
        count = min(neighbours, len(references))
        if queries.is_cpu and queries.shape[1] <= _FEW_COLUMNS:
            tree = KDTree(references.numpy())
            return queries.new_tensor(tree.query(queries.numpy(), [count])[0][:, 0])
        tables = (torch.cdist(rows, references) for rows in queries.split(512))
        return torch.cat([each.topk(count, largest=False).values[:, -1] for each in tables])

    usual = distances(references, _NEIGHBOURS + 1).quantile(quantile).clamp_min(_LEAST_DISTANCE)
    return (distances(points, _NEIGHBOURS) / usual - 1).clamp(0, 1)
