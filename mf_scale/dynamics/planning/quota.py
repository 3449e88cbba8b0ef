"""Keeps up, while the policy runs, the costly actions whose use the model may have missed.

A model that misses a slow benefit, or a harm that the operator always headed off, sees only an
action's cost. The log cannot tell it from the true model until the action is stopped. So a running
episode owes such actions as often as the operator took them, and a debt raises the action's value.
"""

from dataclasses import dataclass

from torch import Tensor

from mf_scale.dynamics.model.behaviour import LoggingPolicy
from mf_scale.storage.records import stored

_MOST_CREDIT, _GRACE, _MOST_DEBT = 1.0, 0.5, 2.0  # In actions.
_DUE = 0.75  # Such a debt usually makes its action the best.
NEGLIGIBLE = 0.02  # A share of the steps.


@stored()
@dataclass(frozen=True, eq=False)
class Quota:
    """Debts have a column for each of the R regions of actions.

    Attributes:
        of_all, of_meant: (R,) what is owed of all the operator's actions, and of those it meant.
        regions: (A, R) ones for each action's region.
        price: what a debt of one action adds to Q.
    """

    operator: LoggingPolicy
    of_all: Tensor
    of_meant: Tensor
    regions: Tensor
    price: float

    def owed(self, states: Tensor) -> Tensor:
        """(m, R) what each step adds to the debts."""
        chances = self.operator.chances(states)
        meant = chances - self.operator.softmax.exploration / chances.shape[1]
        return (self.of_all * chances).maximum(self.of_meant * meant)

    def binds(self, states: Tensor) -> bool:
        return bool(self.price and self.owed(states).mean(0).max() > NEGLIGIBLE)

    def debts(self, earlier: Tensor, taken: Tensor, states: Tensor) -> Tensor:
        """After the actions numbered `taken` have led here. An unknown one, -1, pays any that was due."""
        paid = self.regions[taken.clamp_min(0)].where(
            taken[:, None] >= 0, (earlier > _DUE).to(earlier)
        )
        return ((earlier - paid).clamp_min(-_MOST_CREDIT) + self.owed(states)).clamp_max(_MOST_DEBT)

    def bonuses(self, debts: Tensor) -> Tensor:
        """(m, A) what the debts add to Q."""
        return self.price * (debts - _GRACE).relu() @ self.regions.T
