"""Improves a rule by following whole populations through the fitted model, and differentiating.

The derivative of the return by one agent's action is its own gain plus its effect on everyone else.
A population is its embedding. To apply a rule to it, logged agents are weighted so that they have that
embedding.
"""

import math
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.model import FlowModel
from mf_scale.control.rule import Cap, Outline
from mf_scale.dynamics.algebra import identity
from mf_scale.ridge.pivoting import farthest_points
from mf_scale.runtime.progress import Advance
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.records import stored
from mf_scale.tuning.lbfgs import descend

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
        agents, shares: (M, D) features of logged agents, and the (M,) share of the log that each is.
        logged: the weights of the usual logging rule.
        noise: the deviation of a feature's mean, as the rule will see it.
    """

    model: FlowModel
    outline: Outline
    agents: Tensor
    shares: Tensor
    logged: Tensor
    gamma: float
    cap: Cap | None
    noise: float

    def improve(self, starts: Tensor, seed: int, advance: Advance) -> Tensor:
        """The weights of the best rule found, by L-BFGS on runs from usual and unusual `starts`."""
        usual = pick_rows(len(starts), _RUNS // 2, seed)
        unusual = farthest_points(starts, _RUNS // 2, 0)
        position, limits = self.logged.flatten().numpy(), np.full(self.logged.numel(), np.inf)
        runs, own = torch.cat([starts[usual], starts[unusual]]).float(), _in_float32(self)

        def cost(position: np.ndarray) -> tuple[float, np.ndarray]:
            tried = runs.new_tensor(position).view_as(own.logged).requires_grad_()
            value = -own._returns(tried, runs, departure, np.random.default_rng([seed, 21])).mean()
            advance(1)
            (gradient,) = torch.autograd.grad(value, tried)
            return float(value.detach()), gradient.flatten().double().numpy()

        for departure in _DEPARTURES:  # noqa: B007
            position = descend(cost, position, -limits, limits, _EVALUATIONS, 0)[0]
        return torch.from_numpy(position).view_as(self.logged)

    def values(self, weights: Tensor, starts: Tensor) -> Tensor:
        """The model's own estimate of the return from each start."""
        return _in_float32(self)._returns(weights.float(), starts.float()).double()

    def _returns(
        self,
        weights: Tensor,
        means: Tensor,
        departure: float = 0,
        rng: np.random.Generator | None = None,
    ) -> Tensor:
        """With `rng` they are for planning, and so have noise and penalties."""
        steps = int(np.clip(math.ceil(2.5 / (1 - self.gamma)), *_LENGTHS)) if self.gamma else 1
        masses, total = self.shares.expand(len(means), -1), means.new_zeros(len(means))
        caution = _BEYOND * (self.model.coupling.strengths / _STRONG).clamp_max(1)
        for step in range(steps):
            masses = self._masses(means, masses, _SWEEPS if step else 4 * _SWEEPS)
            noise = (
                0 if rng is None else self.noise * means.new_tensor(rng.normal(size=means.shape))
            )
            seen = masses @ self.agents + noise
            logits = self.outline.applied(weights, seen) @ self.agents.T
            if self.cap:
                logits = self.cap.differentiably(logits, masses, _BISECTIONS)
            logs = logits.log_softmax(1)
            shares = logs.clamp_min(-40).exp() * masses[:, None]  # Subnormal numbers would be slow.
            rewards, means, beyond = self.model(shares @ self.agents)
            if rng is not None:
                logged = self.outline.applied(self.logged, seen.detach()) @ self.agents.T
                costs = shares * (departure * (logs - logged.log_softmax(1)) + self._doubts)
                rewards = rewards - beyond.square() @ caution - costs.sum((1, 2))
            # In an estimate, the last step stands for all that follow it.
            later = 1 - self.gamma if step == steps - 1 and rng is None else 1
            total = total + self.gamma**step / later * rewards
        return total

    def _masses(self, means: Tensor, masses: Tensor, sweeps: int) -> Tensor:
        """Weights near `masses` that nearly give these embeddings. None is negative, so no run diverges."""
        for _ in range(sweeps):
            masses = torch.addmm(masses, means - masses @ self.agents, self._spread).relu()
        return masses / masses.sum(1, keepdim=True).clamp_min(1e-6)

    @cached_property
    def _spread(self) -> Tensor:
        """(D, M) the least change of the weights that moves each feature's mean by one."""
        weighted = (self.agents.T * self.shares).double()
        gram = weighted @ self.agents.double()
        return torch.linalg.solve(gram + 1e-4 * identity(gram), weighted).float()

    @cached_property
    def _doubts(self) -> Tensor:
        """(A, M) the standard error of each agent's outcomes, which counts as a cost."""
        return (self.agents @ self.model.doubts * self.agents).sum(2).relu().sqrt()


def _in_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float()
    if not is_dataclass(value) or isinstance(value, type):
        return value
    return replace(
        value, **{name: _in_float32(getattr(value, name)) for name in value.__dataclass_fields__}
    )
