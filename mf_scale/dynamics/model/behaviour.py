"""What the operator's choices say about the state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.coverage.softmax import CURVATURE, Softmax, quadratic_design
from mf_scale.dynamics.model.observed import SHIFT, Layout, Observed
from mf_scale.ridge.algebra import identity
from mf_scale.storage.records import stored


@stored()
@dataclass(frozen=True, eq=False)
class LoggingPolicy:
    """A softmax over the actions' regions.

    An operator may follow the true state or the logged agents, so it gets both: the `looks` are the
    coordinates that the agents showed at this step and at the last, and then any earlier actions
    that the state leaves out.
    """

    layout: Layout
    softmax: Softmax

    @classmethod
    def fit(
        cls, rows: Observed, looks: Tensor | None = None, start: "LoggingPolicy | None" = None
    ) -> "LoggingPolicy":
        design = _design(rows.layout, rows.before, looks)
        return cls(rows.layout, Softmax.fit(design, rows.region, start.softmax if start else None))

    def chances(self, states: Tensor, looks: Tensor | None = None) -> Tensor:
        return self.softmax(_design(self.layout, states, looks))

    def deliberation(self, rows: Observed) -> float:
        return self.softmax.deliberation(_design(self.layout, rows.before, None))

    def evidence(self, rows: Observed, looks: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of each logged action's log chance in the moving columns, and its information."""
        chances = self.chances(rows.before, looks)
        shifts = SHIFT * identity(rows.before)[: self.layout.moving]
        moved = torch.stack([self.chances(rows.before + each, looks) for each in shifts], dim=2)
        slopes = (moved / chances[:, :, None] - 1) / SHIFT
        return (slopes * rows.region[:, :, None]).sum(1), slopes.mT @ (chances[:, :, None] * slopes)


def _design(layout: Layout, states: Tensor, looks: Tensor | None) -> Tensor:
    design = quadratic_design(states, layout.present)
    if looks is None:
        return design
    shown, earlier = looks.tensor_split([2 * layout.seen], dim=1)
    own = states[:, : layout.seen].repeat(1, 2)
    return torch.cat([design, shown - own, CURVATURE * earlier], dim=1)
