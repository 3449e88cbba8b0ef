"""A policy's values and visits at the anchors of fitted dynamics."""

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.probes import nearest
from mf_scale.evaluation.walks import Walks
from mf_scale.ridge.algebra import identity

_LEFT_OUT = 1e-4


class Run(NamedTuple):
    """The last axis has an entry for each stage. Without a horizon, one stage follows itself.

    Attributes:
        chances, q: (M, A, stages), in the dynamics' units.
        values, aheads: (M, stages) those of each stage, and of the one that follows it.
        visits: (M, stages) the discounted time at each anchor.
        sources: (M,) the part of the first stage's that is due to the starts.
        parts: (n,) they add up to the value.
        walks: the policy's own, if it had to be simulated.
    """

    chances: Tensor
    q: Tensor
    values: Tensor
    aheads: Tensor
    visits: Tensor
    sources: Tensor
    parts: np.ndarray
    walks: Walks | None = None

    @classmethod
    def of(
        cls,
        problem: AnchorProblem,
        data: EvaluationData,
        states: list[Tensor],
        chances: list[Tensor],
        counted: np.ndarray | float = 0.0,
    ) -> "Run":
        """`states` are all rows' before and after the step, and `chances` are each stage's.

        `counted` are the weights of the logged rewards. Values make up for the rest.
        """
        q, values = list[Tensor](), [_last_values(problem, chances[0], data.horizon)]
        for each in reversed(chances):
            q.insert(0, problem.rewards + problem.later(values[0])[:, :, 0])
            values.insert(0, (each * q[0]).sum(1, keepdim=True))

        parts, sources = counted * data.rewards / data.units.scale, torch.zeros_like(q[0][:, 0])
        ends = data.start_weights - counted, counted * data.discounts
        for weights, points in zip(ends, states, strict=True):
            if len(rows := np.flatnonzero(weights)):
                own, points = torch.from_numpy(weights[rows]), points[rows]
                parts[rows] += (own * problem.interpolation(values[0], points)[:, 0]).numpy()
                sources.index_add_(0, torch.from_numpy(cells(problem, points)), own)

        moves = map(problem.moves, values[1:], chances)
        if data.horizon:
            visits = torch.column_stack([*accumulate(moves, torch.matmul, initial=sources)][:-1])
        else:
            visits = torch.linalg.solve((identity(sources) - next(moves)).T, sources)[:, None]
        return cls(
            chances=torch.stack(chances, 2),
            q=torch.stack(q, 2),
            values=torch.cat(values[:-1], 1),
            aheads=torch.cat(values[1:], 1),
            visits=visits,
            sources=sources,
            parts=parts,
        )

    @property
    def pairs(self) -> Tensor:
        """(M, A, stages) the discounted time with each action."""
        return self.visits[:, None] * self.chances


def _last_values(problem: AnchorProblem, chances: Tensor, horizon: int | None) -> Tensor:
    """(M, 1) those that follow the last stage."""
    if horizon:
        return torch.zeros_like(chances[:, :1])
    steps = math.ceil(math.log(_LEFT_OUT) / math.log(problem.gamma))
    return (
        chances[:, :, None] * problem.policy_q(chances, problem.rewards[:, :, None], steps)
    ).sum(1)


def cells(problem: AnchorProblem, states: Tensor) -> np.ndarray:
    """Each state's nearest anchor. Unlike `problem.nearest`, it suits any number of them."""
    return nearest(problem.metric(states), problem.metric(problem.anchors))[:, 0]
