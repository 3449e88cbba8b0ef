"""The search for the best rule in a fitted model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.budget import Cap
from mf_scale.control.particles import Particles
from mf_scale.control.planning import Planner
from mf_scale.ridge.algebra import identity, second_moments, whitening
from mf_scale.ridge.pivoting import farthest_points
from mf_scale.runtime.progress import Advance
from mf_scale.runtime.sampling import pick_rows

# The cost of a nat of departure from the logging rule, over the usual size of an action's effect.
# It falls in stages, so that no choice becomes certain too soon.
_DEPARTURES, _EVALUATIONS = (0.2, 0.04, 0.008, 0.002), 14
EVALUATIONS = len(_DEPARTURES) * _EVALUATIONS
_RUNS, _DAMPING = 24, 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Search:
    """L-BFGS on runs from usual and unusual `starts`, in the metric of the natural gradient.

    That makes its steps the same for rare actions and weak effects as for any others.
    """

    planner: Planner
    starts: Tensor
    particles: Particles
    cap: Cap | None
    seed: int
    advance: Advance

    def best(self) -> Tensor:
        logged = weights = self.planner.logged
        last = _DEPARTURES[0]
        for departure in _DEPARTURES:
            # A ranking grows sharper as departing gets cheaper, and a mix against crowding does not.
            tries = weights, logged + (weights - logged) * last / departure
            weights = min(tries, key=lambda each: float(self._cost(each, departure)))
            weights, last = self._improved(weights, departure), departure
        return weights

    @property
    def sharpnesses(self) -> list[float]:
        """The logits for each unit of an action's effect, from one for the usual effect upward."""
        return [1 / (departure * self._unit) for departure in (1, *_DEPARTURES)]

    @cached_property
    def _runs(self) -> Tensor:
        usual = pick_rows(len(self.starts), _RUNS // 2, self.seed)
        unusual = farthest_points(self.starts, _RUNS // 2, 0)
        return torch.cat([self.starts[usual], self.starts[unusual]])

    @cached_property
    def _unit(self) -> float:
        """The usual size of an action's effects, on the agent and on the others."""
        agents, shares = self.particles.agents, self.particles.shares
        slopes = self.planner.slopes(self._runs, self.particles)
        squares = sum(float(((k.actions @ agents.T).var(1) @ shares).mean()) for k in slopes)
        return max(squares**0.5, 1e-9)

    def _cost(self, weights: Tensor, departure: float) -> Tensor:
        """Per step, in nats."""
        planner, agents, price = self.planner, self.particles.agents, departure * self._unit
        rng, costs = np.random.default_rng([self.seed, 21]), []
        for step in planner.run(weights, self._runs, self.particles, self.cap, rng):
            logged = planner.outline.applied(planner.logged, step.seen.detach()) @ agents.T
            departures = (step.shares * (step.logs - logged.log_softmax(1))).sum((1, 2))
            costs.append(departures - step.rewards / price)
        return (1 - planner.gamma) * planner.discounted(costs).mean()

    def _improved(self, start: Tensor, departure: float) -> Tensor:
        across, within, shifts = self._metric(start)
        moves = torch.zeros_like(start)

        def weights_after(moves: Tensor) -> Tensor:
            slices = (across @ moves[:-1].flatten(1) @ within).view_as(moves[:-1])
            return start + torch.cat([slices, shifts * moves[-1:]])

        def cost() -> Tensor:
            tried = moves.detach().requires_grad_()
            value = self._cost(weights_after(tried), departure)
            moves.grad = torch.autograd.grad(value, tried)[0].contiguous()
            self.advance(1)
            return value.detach()

        # SciPy's L-BFGS would wake its own BLAS threads, which then spin against torch's.
        lbfgs = torch.optim.LBFGS(
            [moves], max_iter=_EVALUATIONS, max_eval=_EVALUATIONS, line_search_fn="strong_wolfe"
        )
        lbfgs.step(cost)
        return weights_after(moves)

    def _metric(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Inverse roots of Fisher's information: for the outline, an agent's features, and the shifts."""
        planner, agents = self.planner, self.particles.agents
        steps = list(planner.run(weights, self._runs, self.particles, self.cap))
        discounts = agents.new_tensor(planner.gamma ** np.arange(len(steps)))
        discounts /= discounts.sum() * len(self._runs)
        shares = torch.cat([k * step.shares for k, step in zip(discounts, steps, strict=True)])
        chances = torch.cat([step.logs for step in steps]).exp()
        spreads = shares.sum(0).T.diag_embed() - torch.einsum("rap,rbp->pab", shares, chances)
        fisher = torch.einsum("pab,pd,pe->adbe", spreads, agents, agents).flatten(2).flatten(0, 1)
        typical = fisher.diagonal().mean() + 1e-6
        outlines = second_moments(planner.outline(self._runs))
        return (
            whitening(outlines + _DAMPING * identity(outlines)),
            whitening(fisher / typical + _DAMPING * identity(fisher)) * typical.rsqrt(),
            typical.rsqrt(),
        )
