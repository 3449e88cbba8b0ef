"""What the agents' actions may cost, and the price that keeps that limit."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

_BARRED = 1000.0  # A logit this far below the others has no chance at all.


@dataclass(frozen=True, eq=False)
class Cap:
    """For N agents, a limit on the mean of their expected costs. It is kept by one price on the logits.

    Attributes:
        costs: (A, N), or (A, 1) if they are the same for all.
        barred: (A, N) flags for what an agent is not eligible for.
    """

    costs: Tensor
    budget: float
    barred: Tensor | None = None

    def exactly(self, logits: Tensor, shares: Tensor, steps: int) -> Tensor:
        """(m, A, N) logits that keep the limit, for (m, N) weights that add up to one."""
        logits = self._allowed(logits)
        return self._charged(logits, self._prices(logits, shares, steps))

    def differentiably(self, logits: Tensor, shares: Tensor, steps: int) -> Tensor:
        """The same, with prices that respond too: to favour one agent is to displace another."""
        logits = self._allowed(logits)
        prices = self._prices(logits.detach(), shares.detach(), steps)
        if not prices.any():
            return logits
        charged = self._charged(logits, prices)
        fixed, extras = charged.detach().softmax(1), self._extras
        variances = (fixed * extras.square()).sum(1) - (fixed * extras).sum(1).square()
        scale = float(extras.max())
        slopes = (variances * shares.detach()).sum(1) + 1e-6 * scale**2
        step = (self.spent(charged, shares) - self.budget) / slopes
        # One of Newton's steps. Its length is limited, but not its derivative.
        step = step + (step.clamp(-0.5 / scale, 0.5 / scale) - step).detach()
        return self._charged(logits, prices + step.where(prices > 0, 0))

    def spent(self, logits: Tensor, shares: Tensor) -> Tensor:
        return ((self.costs * logits.softmax(1)).sum(1) * shares).sum(1)

    @cached_property
    def _extras(self) -> Tensor:
        """Over each agent's cheapest action. No price may favour a barred one, so that is the dearest."""
        costs = self.costs
        if self.barred is not None:
            costs = costs.amax(0).where(self.barred, costs)
        return costs - costs.amin(0)

    def _allowed(self, logits: Tensor) -> Tensor:
        if self.barred is None:
            return logits
        return (logits.detach().amin(1, keepdim=True) - _BARRED).where(self.barred, logits)

    def _charged(self, logits: Tensor, prices: Tensor) -> Tensor:
        return logits - prices[:, None, None] * self._extras

    def _prices(self, logits: Tensor, shares: Tensor, steps: int) -> Tensor:
        """The least that keep the budget, by bisection. It errs on the side of keeping it."""
        low, extras = logits.new_zeros(len(logits)), self._extras
        if not (extras.any() and (is_over := self.spent(logits, shares) > self.budget).any()):
            return low
        # Costs that nearly tie need a huge price, so the bisection is on a logarithmic scale.
        least, dearest = extras[extras > 0].aminmax()
        most = ((logits.amax(1) - logits.amin(1)).amax(1) + 40) * dearest / least
        high = is_over * most.log1p()
        for _ in range(steps):
            middle = (low + high) / 2
            charged = logits - (middle.expm1() / dearest)[:, None, None] * extras
            is_over = self.spent(charged, shares) > self.budget
            low, high = middle.where(is_over, low), high.where(is_over, middle)
        return high.expm1() / dearest
