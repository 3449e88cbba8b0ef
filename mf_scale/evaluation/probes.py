"""Logged populations in latent coordinates, at which any policy's choices are known."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from mf_scale.dynamics.algebra import cubature, identity, whitening
from mf_scale.dynamics.observed import SAMPLE
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Table
from mf_scale.runtime.sampling import pick_rows

_MOST_STARTS = 1024
_LEAST_NOISE, _MOST_UNEXPLAINED = 1e-4, 0.5


class Probes:
    """Some of the starts, and then some next states. `rows` are distinct and in random order.

    Attributes:
        starts: how many are starts.
        points: their coordinates.
    """

    def __init__(
        self, data: EvaluationData, points: list[Tensor], rows: np.ndarray, noise: Tensor
    ) -> None:
        steps, (before, after), rows = data.steps, points, rows[SAMPLE]
        starts = data.starts[pick_rows(len(data.starts), _MOST_STARTS, data.seed)]
        later = rows[~steps.terminal[rows]]
        self.starts, self.points = len(starts), torch.cat([before[starts], after[later]])
        self._before, self._states = before[rows], steps.state[rows]
        self._numbers = np.concatenate([steps.state[starts], steps.next_state[later], self._states])
        # Distances are in units of the noise, so that it never blurs an exact column such as a clock.
        self._metric = whitening(noise + _LEAST_NOISE * identity(noise))
        self._tree = KDTree((torch.cat([self.points, self._before]) @ self._metric).numpy())
        self._errors = torch.cat([cubature(noise), cubature(noise) / 2])

    def seen_as(self, points: Tensor) -> np.ndarray:
        """(m, any) the numbers of the populations that sampling noise could turn each point into."""
        seen = (points[:, None] + self._errors) @ self._metric
        return self._numbers[self._tree.query(seen.numpy())[1]]

    def explain(self, table: Table, regions: np.ndarray) -> bool:
        """Whether the region of a policy's choices depends mostly on the coordinates."""
        chances = table[self._states] @ regions
        nearby = chances[nearest(self._before, self._before, 2)[:, 1]]
        unexplained = np.square(chances - nearby).sum(1).mean() / 2
        return bool(unexplained <= _MOST_UNEXPLAINED * chances.var(0).sum() + 1e-12)


def nearest(points: Tensor, among: Tensor, count: int = 1) -> np.ndarray:
    """(m, count) the numbers of the nearest."""
    return KDTree(among.numpy()).query(points.numpy(), count)[1].reshape(len(points), count)
