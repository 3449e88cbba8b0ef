"""Policies that act on states which fitted dynamics make up, and their simulated runs."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.dynamics.model.simulation import simulate
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.embedding.noise import square_root
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Remembering
from mf_scale.ridge.algebra import least_squares

Choose = Callable[[Tensor], Tensor]  # From the states of some runs to the numbers of their actions.

WALKS, _MOST_STEPS = 128, 48
_FADED = 0.1


class Walks(NamedTuple):
    """By step and then by run. The `weights` add up to a run's mean discounted length."""

    states: Tensor
    actions: Tensor
    weights: Tensor
    reached: Tensor

    @classmethod
    def of(
        cls,
        dynamics: Dynamics,
        starts: Tensor,
        choose: Choose,
        data: EvaluationData,
        rng: np.random.Generator,
    ) -> "Walks":
        rows, alive = [], starts.new_full((len(starts),), 1 / len(starts))
        steps = islice(simulate(dynamics, starts, choose, rng), data.horizon or _MOST_STEPS)
        for states, actions, (draws, _, continues) in steps:
            rows.append((states, actions, alive, draws.mean(0), continues))
            alive = data.gamma * alive * continues
            if alive.sum() < _FADED and not data.horizon:
                break
        states, actions, weights, reached, continues = map(torch.stack, zip(*rows, strict=True))
        if not data.horizon:  # The later half stands for the steps that were not walked.
            later = slice(len(rows) // 2, None)
            lasts = (weights * continues)[later].sum() / weights[later].sum().clamp_min(1e-300)
            weights[later] += alive / (1 - data.gamma * lasts) / len(weights[later])
        return cls(states, actions, weights, reached)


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
        design = pad(logged, (1, 0), value=1.0)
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
        seen = as_seen(self._model, states, self._rng)
        misses = self._misses[self._rng.integers(len(self._misses), size=len(seen))]
        return self._weights[0] + seen @ self._weights[1:] + misses

    def _stage(self, count: int) -> np.ndarray | None:
        if (stages := self._memory.function.stages) is None or self._left is None:
            return None
        self._left -= 1
        return np.full(count, min(self._left, len(stages.intercepts) - 1))

    def _are_forbidden(self, states: Tensor) -> Tensor:
        """By the masks of logged populations near them."""
        allowed = self._problem.allowed
        if allowed.all():
            return self._is_same.new_zeros(1)
        anchors = self._problem.nearest(states)
        masks = allowed[anchors, self._rng.integers(allowed.shape[1], size=len(anchors))]
        return (~masks[:, None] & self._is_same).any(2)


def drawn(chances: Tensor, rng: np.random.Generator) -> Tensor:
    """A column for each row. The same random numbers give the same draws from like chances."""
    below = chances.cumsum(1)
    return (below < below[:, -1:] * torch.from_numpy(rng.random((len(below), 1)))).sum(1)


def as_seen(model: StateSpace, states: Tensor, rng: np.random.Generator) -> Tensor:
    layout = model.dynamics.layout
    return layout.visible(states) + pad(sampling_errors(model, states, rng), (0, layout.context))


def sampling_errors(model: StateSpace, states: Tensor, rng: np.random.Generator) -> Tensor:
    """Those in what a typical number of agents shows of the states."""
    noise, count = model.noise, len(states)
    scales = noise.deviations(states, states.new_full((count,), noise.agents))
    return normal(noise.covariance, count, rng) * scales


def normal(covariance: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal((count, len(covariance)))) @ square_root(covariance)
