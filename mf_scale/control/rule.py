"""A rule that gives each agent its chances of each action, from its state and its population."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.storage.records import stored

_DIRECTIONS, _REACH = 6, 3.0


@stored()
@dataclass(frozen=True, eq=False)
class Outline:
    """A constant, and the few standardised directions in which logged populations differ most."""

    centre: Tensor
    directions: Tensor

    @classmethod
    def fit(cls, means: Tensor, smooth: slice) -> "Outline":
        centre = means.mean(0)
        _, strengths, axes = torch.linalg.svd((means - centre)[:, smooth], full_matrices=False)
        # The floor keeps a direction in which the log barely moved from being magnified.
        directions = (axes.T / (strengths / len(means) ** 0.5).clamp_min(0.1))[:, :_DIRECTIONS]
        rest = means.new_zeros(len(centre) - len(directions), directions.shape[1])
        return cls(centre, torch.cat([directions, rest]))

    def applied(self, weights: Tensor, means: Tensor) -> Tensor:
        """(m, A, D) weights on an agent's features, which give its logits in each population.

        Each direction scales one (A, D) slice of `weights`. The last slice weighs the population's own
        features instead, and shifts all its agents' logits alike, as a price would.
        """
        shifts = (means - self.centre) @ weights[-1].T
        own = torch.tensordot(self(means), weights[:-1], 1)
        return own + torch.nn.functional.pad(shifts[:, :, None], (0, own.shape[2] - 1))

    def __call__(self, means: Tensor) -> Tensor:
        along = ((means - self.centre) @ self.directions / _REACH).tanh()
        return torch.nn.functional.pad(along, (1, 0), value=1.0)


@stored()
@dataclass(frozen=True, eq=False)
class Cap:
    """A limit on the mean of each agent's expected cost. It is kept by one price on the logits."""

    costs: Tensor
    budget: float

    def spent(self, logits: Tensor, shares: Tensor) -> Tensor:
        """(m,) from (m, A, N) logits and (m, N) weights that add up to one."""
        return ((self.costs @ logits.softmax(1)) * shares).sum(1)

    def charged(self, logits: Tensor, prices: Tensor) -> Tensor:
        return logits - prices[:, None, None] * (self.costs - self.costs.min())[:, None]

    def prices(self, logits: Tensor, shares: Tensor, steps: int) -> Tensor:
        """The least that keep the budget, by bisection. It errs on the side of keeping it."""
        low, is_over = logits.new_zeros(len(logits)), self.spent(logits, shares) > self.budget
        if not is_over.any():
            return low
        # Costs that nearly tie need a huge price, so the bisection is on a logarithmic scale.
        gaps = (self.costs - self.costs.min()).unique()
        most = ((logits.amax(1) - logits.amin(1)).amax(1) + 40) * gaps[-1] / gaps[1]
        high = is_over * most.log1p()
        for _ in range(steps):
            middle = (low + high) / 2
            charged = self.charged(logits, middle.expm1() / gaps[-1])
            is_over = self.spent(charged, shares) > self.budget
            low, high = middle.where(is_over, low), high.where(is_over, middle)
        return high.expm1() / gaps[-1]

    def differentiably(self, logits: Tensor, shares: Tensor, steps: int) -> Tensor:
        """The logits at those prices, which respond too: to favour one agent is to displace another."""
        prices = self.prices(logits.detach(), shares.detach(), steps)
        charged = self.charged(logits, prices)
        fixed, scale = charged.detach().softmax(1), float(self.costs.max() - self.costs.min())
        variances = self.costs.square() @ fixed - (self.costs @ fixed).square()
        slopes = (variances * shares.detach()).sum(1) + 1e-6 * scale**2
        step = (self.spent(charged, shares) - self.budget) / slopes
        # One of Newton's steps. Its length is limited, but not its derivative.
        step = step + (step.clamp(-0.5 / scale, 0.5 / scale) - step).detach()
        return self.charged(logits, prices + step.where(prices > 0, 0))
