"""Improves a rule by following whole populations through the fitted model, and differentiating.

The derivative of the return by one agent's action is its own gain plus its effect on everyone else.
A population is its embedding. To apply a rule to it, logged agents are weighted so that they have that
embedding.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.behaviour import Variation
from mf_scale.control.model import FlowModel
from mf_scale.control.particles import Particles
from mf_scale.control.rule import Cap, Outline
from mf_scale.ridge.pivoting import farthest_points
from mf_scale.runtime.progress import Advance
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.records import stored

# Costs are in deviations of the reward. That of a nat of departure from the logging rule falls in
# stages, so that no choice becomes certain too soon.
_DEPARTURES, _EVALUATIONS = (0.1, 0.02, 0.003), 40
EVALUATIONS = len(_DEPARTURES) * _EVALUATIONS
# The cost of each squared deviation by which a strong index leaves the logged range.
_BEYOND, _STRONG = 0.03, 10
_RUNS, _LENGTHS, _SWEEPS, _BISECTIONS = 24, (12, 80), 3, 9


@stored()
@dataclass(frozen=True, eq=False)
class Planner:
    """A rule is given by its weights. `Outline.applied` says what they mean.

    Attributes:
        logged: the weights of the usual logging rule.
        noise: the deviation of a feature's mean, as the rule will see it.
    """

    model: FlowModel
    outline: Outline
    logged: Tensor
    gamma: float
    cap: Cap | None
    noise: float

    def improve(self, starts: Tensor, particles: Particles, seed: int, advance: Advance) -> Tensor:
        """The weights of the best rule found, by L-BFGS on runs from usual and unusual `starts`."""
        usual = pick_rows(len(starts), _RUNS // 2, seed)
        unusual = farthest_points(starts, _RUNS // 2, 0)
        runs, weights = torch.cat([starts[usual], starts[unusual]]), self.logged.clone()

        def cost(departure: float) -> Tensor:
            rng = np.random.default_rng([seed, 21])
            tried = weights.detach().requires_grad_()
            value = -self.values(tried, runs, particles, departure, rng).mean()
            weights.grad = torch.autograd.grad(value, tried)[0].contiguous()
            advance(1)
            return value.detach()

        # SciPy's L-BFGS would wake its own BLAS threads, which then spin against torch's.
        for departure in _DEPARTURES:
            lbfgs = torch.optim.LBFGS(
                [weights],
                max_iter=_EVALUATIONS,
                max_eval=_EVALUATIONS,
                line_search_fn="strong_wolfe",
            )
            lbfgs.step(partial(cost, departure))
        return weights.detach()

    def gain(self, weights: Tensor, starts: Tensor, particles: Particles) -> float:
        """Over the logging rule."""
        logged = self.values(self.logged, starts, particles)
        return float((self.values(weights, starts, particles) - logged).mean())

    def values(
        self,
        weights: Tensor,
        means: Tensor,
        particles: Particles,
        departure: float = 0,
        rng: np.random.Generator | None = None,
    ) -> Tensor:
        """The model's own estimate of the return from each start.

        With `rng` it is for planning, and so has noise and penalties.
        """
        steps = int(np.clip(math.ceil(2.5 / (1 - self.gamma)), *_LENGTHS)) if self.gamma else 1
        masses, total = particles.shares.expand(len(means), -1), means.new_zeros(len(means))
        agents = particles.agents
        # The standard error of each agent's outcomes counts as a cost.
        doubts = (agents @ self.model.doubts * agents).sum(2).relu().sqrt()
        for step in range(steps):
            masses = particles.masses(means, masses, _SWEEPS if step else 4 * _SWEEPS)
            seen = masses @ agents
            if rng is not None:
                seen = seen + self.noise * means.new_tensor(rng.normal(size=means.shape))
            logits = self.outline.applied(weights, seen) @ agents.T
            if self.cap:
                logits = self.cap.differentiably(logits, masses, _BISECTIONS)
            logs = logits.log_softmax(1)
            shares = logs.clamp_min(-40).exp() * masses[:, None]  # Subnormal numbers would be slow.
            joint = shares @ agents
            rewards, means = self.model(joint)
            if rng is not None:
                logged = self.outline.applied(self.logged, seen.detach()) @ agents.T
                costs = shares * (departure * (logs - logged.log_softmax(1)) + doubts)
                rewards = rewards - costs.sum((1, 2))
                for index in self.model.indices:
                    caution = _BEYOND * min(float(index.strength) / _STRONG, 1)
                    rewards = rewards - caution * index.beyond(joint).square()
            # In an estimate, the last step stands for all that follow it.
            later = 1 - self.gamma if step == steps - 1 and rng is None else 1
            total = total + self.gamma**step / later * rewards
        return total


@stored()
class Planned(NamedTuple):
    """`gains` are over the logging rule: in the fitted model, and in those of each half of the log."""

    planner: Planner
    weights: Tensor
    variation: Variation
    gains: tuple[float, ...]
