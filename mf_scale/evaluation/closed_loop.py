"""A controller, acting on states that fitted dynamics make up."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.memory import Memory
from mf_scale.dynamics.state_space import StateSpace
from mf_scale.embedding.noise import square_root
from mf_scale.ridge.algebra import least_squares


class Remembering(NamedTuple):
    """A policy with memory, and how it sees a log.

    Attributes:
        seen: its own coordinates of each transition's state.
        is_same: (its actions, the log's) flags for which are which.
    """

    memory: Memory
    seen: Tensor
    is_same: np.ndarray


class SimulatedController:
    """It sees each state through sampling noise, in its own coordinates, and keeps its beliefs.

    Args:
        logged: each transition's state in the dynamics' coordinates, as its agents show it.
        steps: that are left at the start, if the policy has a deadline.
    """

    def __init__(
        self,
        policy: Remembering,
        model: StateSpace,
        problem: AnchorProblem,
        logged: Tensor,
        steps: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._memory, self._model, self._problem, self._rng = policy.memory, model, problem, rng
        self._is_same, self._left = torch.from_numpy(policy.is_same), steps
        design = torch.nn.functional.pad(logged, (1, 0), value=1.0)
        self._weights = least_squares(design, policy.seen)
        self._misses = policy.seen - design @ self._weights
        self._beliefs = logged.new_zeros(1, policy.memory.filter.width)
        self._taken = logged.new_full((1,), -1).long()

    def __call__(self, states: Tensor) -> Tensor:
        """The numbers of the log's actions. One that the log lacks counts as a random one."""
        count, tracker = len(states), self._memory.filter
        taken = self._taken.expand(count)
        sizes = states.new_full((count,), self._model.noise.agents)
        self._beliefs = tracker(self._beliefs.expand(count, -1), self._seen(states), sizes, taken)
        values = self._memory.values(self._beliefs, self._stage(count))
        self._taken = values.masked_fill(self._are_forbidden(states), -torch.inf).argmax(1)
        ties = torch.from_numpy(self._rng.random((count, self._is_same.shape[1])))
        return (self._is_same[self._taken] + ties).argmax(1)

    def _seen(self, states: Tensor) -> Tensor:
        noise, seen = self._model.noise, self._model.dynamics.layout.visible(states)
        normal = torch.from_numpy(self._rng.standard_normal((len(seen), len(noise.covariance))))
        scales = noise.deviations(states, states.new_full((len(seen),), noise.agents))
        seen[:, : normal.shape[1]] += normal @ square_root(noise.covariance) * scales
        misses = self._misses[self._rng.integers(len(self._misses), size=len(seen))]
        return self._weights[0] + seen @ self._weights[1:] + misses

    def _stage(self, count: int) -> np.ndarray | None:
        if (stages := self._memory.function.stages) is None or self._left is None:
            return None
        self._left -= 1
        return np.full(count, min(self._left, len(stages.intercepts) - 1))

    def _are_forbidden(self, states: Tensor) -> Tensor:
        """By the masks of logged populations near them."""
        problem = self._problem
        if problem.allowed.all():
            return self._is_same.new_zeros(1)
        anchor = problem.nearest(states)
        masks = problem.allowed[
            anchor, self._rng.integers(problem.allowed.shape[1], size=len(anchor))
        ]
        return (~masks[:, None] & self._is_same).any(2)
