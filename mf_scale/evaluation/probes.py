"""Logged populations in latent coordinates, at which any policy's choices are known."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from mf_scale.dynamics.observed import SAMPLE
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Table
from mf_scale.ridge.algebra import cubature, identity, whitening
from mf_scale.runtime.sampling import pick_rows

_MOST_STARTS = 1024
_LEAST_NOISE, _MOST_UNEXPLAINED = 1e-4, 0.5


class Probes:
    """Some of the starts, and then some next states. `rows` are distinct and in random order.

    Attributes:
        starts: how many are starts.
        numbers: of their populations, and then of the states of the sampled `rows`.
    """

    def __init__(self, data: EvaluationData, rows: np.ndarray) -> None:
        steps, self.rows = data.steps, rows[SAMPLE]
        self._starts = data.starts[pick_rows(len(data.starts), _MOST_STARTS, data.seed)]
        self._later, self.starts = self.rows[~steps.terminal[self.rows]], len(self._starts)
        own = steps.state[self._starts], steps.next_state[self._later]
        self.numbers = np.concatenate([*own, steps.state[self.rows]])

    def of(self, tables: list[Tensor]) -> Tensor:
        """Their entries, from all rows' before and after the step."""
        return torch.cat([tables[0][self._starts], tables[1][self._later]])


class Sight:
    """The log as a policy sees it: all rows' `points` before and after the step, with this `noise`.

    Attributes:
        seen: for each table of queries, (m, any) numbers of populations that noise could turn them into.
    """

    def __init__(
        self, probes: Probes, points: list[Tensor], noise: Tensor, queries: list[Tensor]
    ) -> None:
        self._before, self._states = points[0][probes.rows], probes.numbers[-len(probes.rows) :]
        # Distances are in units of the noise, so that it never blurs an exact column such as a clock.
        metric = whitening(noise + _LEAST_NOISE * identity(noise))
        tree = KDTree((torch.cat([probes.of(points), self._before]) @ metric).numpy())
        errors = torch.cat([cubature(noise), cubature(noise) / 2]).unique(dim=0)
        blurred = ((each[:, None] + errors) @ metric for each in queries)
        self.seen = [probes.numbers[tree.query(each.numpy())[1]] for each in blurred]

    def explains(self, table: Table, regions: np.ndarray) -> bool:
        """Whether the region of a policy's choices depends mostly on the points."""
        chances = table[self._states] @ regions
        nearby = chances[nearest(self._before, self._before, 2)[:, 1]]
        unexplained = np.square(chances - nearby).sum(1).mean() / 2
        return bool(unexplained <= _MOST_UNEXPLAINED * chances.var(0).sum() + 1e-12)


def nearest(points: Tensor, among: Tensor, count: int = 1) -> np.ndarray:
    """(m, count) the numbers of the nearest."""
    return KDTree(among.numpy()).query(points.numpy(), count)[1].reshape(len(points), count)
