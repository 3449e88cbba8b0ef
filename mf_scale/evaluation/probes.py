"""Logged populations in latent coordinates, at which any policy's choices are known."""

from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from mf_scale.dynamics.model.observed import SAMPLE
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Table
from mf_scale.ridge.algebra import cubature, identity, whitening
from mf_scale.runtime.sampling import pick_rows

_MOST_STARTS = 1024
_LEAST_NOISE, _MOST_UNEXPLAINED = 1e-4, 0.5


class Probes:
    """Some of the starts, and some rows' states and next states.

    Args:
        rows: the distinct ones, in random order.
        seen, states: all rows' coordinates before and after, as shown and as smoothed.
    """

    def __init__(
        self,
        data: EvaluationData,
        model: StateSpace,
        problem: AnchorProblem,
        rows: np.ndarray,
        seen: list[Tensor],
        states: list[Tensor],
    ) -> None:
        starts, rows = (
            data.starts[pick_rows(len(data.starts), _MOST_STARTS, data.seed)],
            rows[SAMPLE],
        )
        picks = (0, starts), (1, rows[~data.steps.terminal[rows]]), (0, rows)
        self._model, self._problem, self._sampled = model, problem, slice(-len(rows), None)
        self._numbers = np.concatenate([data.ends[end][own] for end, own in picks])
        self._seen = torch.cat([seen[end][own] for end, own in picks])
        self._states = torch.cat([states[end][own] for end, own in picks])

    def at_anchors(self, table: Table) -> Tensor:
        """(M, A) a policy's chances. An action that the log lacks counts as a random one."""
        numbers = self._nearest if table.has_memory else self._look_alikes
        chances = torch.from_numpy(table[numbers].mean(1, np.float64))
        return chances + (1 - chances.sum(1, keepdim=True)) / chances.shape[1]

    def explain(self, table: Table, regions: np.ndarray) -> bool:
        """Whether the region of a policy's choices depends mostly on the coordinates."""
        chances, seen = table[self._numbers[self._sampled]] @ regions, self._seen[self._sampled]
        unexplained = np.square(chances - chances[nearest(seen, seen, 2)[:, 1]]).sum(1).mean() / 2
        return bool(unexplained <= _MOST_UNEXPLAINED * chances.var(0).sum() + 1e-12)

    @cached_property
    def _nearest(self) -> np.ndarray:
        """To each anchor. A policy with memory acts on something like the whole state."""
        metric = self._problem.metric
        return self._numbers[nearest(metric(self._problem.anchors), metric(self._states))]

    @cached_property
    def _look_alikes(self) -> np.ndarray:
        """(M, any) the numbers of the populations that sampling noise could turn each anchor into."""
        layout, states = self._model.dynamics.layout, self._problem.anchors
        exact = states.new_zeros(layout.context, layout.context)
        noise = torch.block_diag(self._model.noise.covariance, exact)
        # Distances are in units of the noise, so that it never blurs an exact column such as a clock.
        metric = whitening(noise + _LEAST_NOISE * identity(noise))
        errors = torch.cat([cubature(noise), cubature(noise) / 2]).unique(dim=0)
        blurred = (layout.visible(states)[:, None] + errors).flatten(0, 1)
        return self._numbers[nearest(blurred @ metric, self._seen @ metric)].reshape(
            len(states), -1
        )


def nearest(points: Tensor, among: Tensor, count: int = 1) -> np.ndarray:
    """(m, count) the numbers of the nearest."""
    return KDTree(among.numpy()).query(points.numpy(), count)[1].reshape(len(points), count)
