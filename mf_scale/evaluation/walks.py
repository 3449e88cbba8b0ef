"""Simulated runs of a policy, with the weight that each of their steps has in its value."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.model import Dynamics
from mf_scale.dynamics.simulation import simulate
from mf_scale.evaluation.data import EvaluationData

WALKS, MOST_STEPS = 128, 48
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
        choose: Callable[[Tensor], Tensor],
        most: int,
        data: EvaluationData,
        rng: np.random.Generator,
    ) -> "Walks":
        """They take at `most` so many steps."""
        rows, alive = [], starts.new_full((len(starts),), 1 / len(starts))
        steps = islice(simulate(dynamics, starts, choose, rng), most)
        for states, actions, (draws, _, continues) in steps:
            rows.append((states, actions, alive, draws.mean(0), continues))
            alive = data.gamma * alive * continues
            if alive.sum() < _FADED and not data.horizon:
                break
        states, actions, weights, reached, continues = map(torch.stack, zip(*rows, strict=True))
        if len(rows) != data.horizon:  # The later half stands for the steps that were not walked.
            later = slice(len(rows) // 2, None)
            lasts = (weights * continues)[later].sum() / weights[later].sum().clamp_min(1e-300)
            weights[later] += alive / (1 - data.endless_gamma * lasts) / len(weights[later])
        return cls(states, actions, weights, reached)
